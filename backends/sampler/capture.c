#include "backends/sampler/capture.h"

#include "backends/sampler/attach.h"
#include "backends/sampler/reader.h"
#include "base/clock.h"
#include <errno.h>
#include <poll.h>

enum {
  // Covers a lost wake-up, and gives a slow target's samples to the client in good time.
  DRAIN_INTERVAL_MS = 250,
  // A new stack is looked at soon, and then ever later, in case it needs stack_touch.
  FIRST_DRAIN_MS = 4,
  // A target that maps code all the time must not wake the agent all the time.
  HISTORY_PAUSE_MS = 2,
};

// In order. A failure or an early cancel skips to CAPTURE_CLOSING.
enum capture_state {
  CAPTURE_SEARCHING,
  CAPTURE_MAPPING,
  CAPTURE_ATTACHING,
  CAPTURE_RUNNING,
  CAPTURE_DISABLING,
  CAPTURE_DRAINING,
  CAPTURE_CLOSING,
  CAPTURE_ENDING,
};

struct ring_watch {
  struct capture *capture;
  const struct ring *ring;
  struct sonde_job *job;
  bool is_pausing;
};

struct capture {
  const struct sonde_host *host;
  struct sonde_call *call;
  enum capture_state state;
  struct sonde_job *job;
  uint64_t duration_ns, end_ns;
  struct event event;
  struct rings rings;
  struct ring_watch *watches;
  size_t watch_count;
  struct attachment attachment;
  struct reader reader; // the capture owns what this points to
  int failure;
  struct error error;
};

static void capture_wake(void *context) {
  struct capture *capture = context;
  capture->host->job_at(capture->job, 0);
}

static void capture_unwatch(struct capture *capture) {
  while (capture->watch_count)
    capture->host->job_free(capture->watches[--capture->watch_count].job);
}

static void capture_free(struct capture *capture) {
  capture_unwatch(capture);
  free(capture->watches);
  capture->host->job_free(capture->job);
  attachment_free(&capture->attachment);
  rings_free(&capture->rings);
  wall_free(capture->reader.wall);
  target_free(capture->reader.target);
  tracker_free(capture->reader.tracker);
  profile_stream_free(capture->reader.stream);
  walker_unref(capture->reader.walker);
  free(capture);
}

static void capture_fail(struct capture *capture, int failure) {
  capture->failure = failure;
  capture->state = CAPTURE_CLOSING;
}

static void capture_stop(struct capture *capture, const char *reason) {
  if (capture->state < CAPTURE_RUNNING) {
    capture_fail(capture,
                 ERROR(&capture->error, -ECANCELED, "the capture was stopped before it began"));
  } else if (capture->state == CAPTURE_RUNNING) {
    profile_stream_stop(capture->reader.stream, reason);
    if (capture->reader.wall)
      wall_stop(capture->reader.wall);
    capture->state = CAPTURE_DISABLING;
  }
  capture_wake(capture);
}

static void capture_cancelled(void *context) {
  capture_stop(context, "stopped");
}

static void capture_target_exited(void *context) {
  capture_stop(context, "exit");
}

static void capture_writable(void *context) {
  struct capture *capture = context;
  if (capture->state == CAPTURE_ENDING)
    capture_wake(capture);
  else if (capture->state == CAPTURE_RUNNING)
    profile_stream_flush(capture->reader.stream);
}

static void ring_signalled(void *context) {
  struct ring_watch *watch = context;
  const struct sonde_host *host = watch->capture->host;
  capture_wake(watch->capture);
  if (!watch->ring->is_history)
    return;
  watch->is_pausing = !watch->is_pausing;
  if (watch->is_pausing)
    host->job_at(watch->job, clock_now_ns() + HISTORY_PAUSE_MS * NS_PER_MS);
  else // should this fail, the timer still drains
    host->job_watch(watch->job, watch->ring->fd, POLLIN, false);
}

// Before any event is opened: a wake-up that races with the arming of a poll is lost.
static int capture_watch_rings(struct capture *capture) {
  capture->watches = calloc(capture->rings.count, sizeof *capture->watches);
  while (capture->watches && capture->watch_count < capture->rings.count) {
    const struct ring *ring = &capture->rings.all[capture->watch_count];
    struct ring_watch *watch = &capture->watches[capture->watch_count++];
    *watch = (struct ring_watch){capture, ring, capture->host->job_new(ring_signalled, watch)};
    if (!watch->job ||
        capture->host->job_watch(watch->job, ring->fd, POLLIN, !ring->is_history) < 0)
      return -ENOMEM;
  }
  return capture->watches ? 0 : -ENOMEM;
}

static int out_of_memory(struct capture *capture) {
  return ERROR(&capture->error, -ENOMEM, "the agent ran out of memory");
}

// Each step returns 0 to move on to the next state, -EAGAIN to be repeated, or a failure.

static int step_search(struct capture *capture) {
  struct target *target = capture->reader.target;
  int result = target_search(target, &capture->error);
  if (result == 0 && rings_init(&capture->rings, &target->usable_cpus, capture->event.expected_hz,
                                attach_can_afford_history(target)) < 0)
    return out_of_memory(capture);
  return result;
}

static int step_map(struct capture *capture) {
  int result = rings_map_next(&capture->rings, &capture->event, &capture->error);
  if (result < 0)
    return result;
  const struct perf_event_attr *attributes = &capture->event.attributes;
  capture->reader.fixed_period = attributes->freq ? 0 : attributes->sample_period;
  return capture_watch_rings(capture) < 0 ? out_of_memory(capture) : 0;
}

static int step_attach(struct capture *capture) {
  int result = attachment_open_next(&capture->attachment, &capture->error);
  if (result == 0 && capture->reader.wall)
    result = wall_list_threads(capture->reader.wall);
  capture->reader.may_see_twice = capture->attachment.may_see_twice;
  if (result == -EAGAIN)
    reader_drain(&capture->reader, capture->host);
  if (result < 0)
    return result;
  if (target_watch(capture->reader.target, capture_target_exited, capture) < 0)
    return out_of_memory(capture);
  profile_stream_open(capture->reader.stream, &capture->event.description,
                      rings_size(&capture->rings));
  if (capture->reader.wall)
    wall_start(capture->reader.wall);
  uint64_t now_ns = clock_now_ns();
  capture->reader.new_stack_ns = now_ns;
  capture->end_ns =
      capture->duration_ns ? now_ns + MIN(capture->duration_ns, UINT64_MAX - now_ns) : UINT64_MAX;
  return 0;
}

static int step_disable(struct capture *capture) {
  reader_drain(&capture->reader, capture->host);
  // The switch records must go on until the last stack has been read, to vouch for it.
  if ((capture->reader.wall && wall_read_next(capture->reader.wall)) ||
      attachment_disable_next(&capture->attachment))
    return -EAGAIN;
  // A pass that began earlier would miss the last samples.
  capture->reader.is_in_pass = false;
  return 0;
}

static int step_drain(struct capture *capture) {
  int result = reader_drain(&capture->reader, capture->host);
  return result == 0 && capture->reader.wall && wall_settle_next(capture->reader.wall) ? -EAGAIN
                                                                                       : result;
}

static int step_close(struct capture *capture) {
  struct attachment *attachment = &capture->attachment;
  capture_unwatch(capture);
  if (attachment_close_next(attachment) || rings_unmap_next(&capture->rings))
    return -EAGAIN;
  reader_settle_losses(&capture->reader, attachment->lost_samples, attachment->lost_history);
  profile_stream_trouble(capture->reader.stream, "mappings_dropped",
                         tracker_dropped_mappings(capture->reader.tracker));
  return 0;
}

static void capture_sample(struct capture *capture) {
  // Finishing an earlier pass says nothing of the wake-ups that came during it.
  bool was_in_pass = capture->reader.is_in_pass;
  bool has_more = reader_drain(&capture->reader, capture->host) < 0 || was_in_pass;
  uint64_t look_ns = UINT64_MAX;
  if (capture->reader.wall && !capture->reader.is_in_pass)
    look_ns = wall_look(capture->reader.wall, capture->reader.pass_ns);
  profile_stream_flush(capture->reader.stream);
  uint64_t now_ns = clock_now_ns();
  if (now_ns >= capture->end_ns)
    capture_stop(capture, "duration");
  uint64_t interval_ns = MIN(MAX(now_ns - capture->reader.new_stack_ns, FIRST_DRAIN_MS * NS_PER_MS),
                             DRAIN_INTERVAL_MS * NS_PER_MS);
  if (has_more || capture->state != CAPTURE_RUNNING)
    capture_wake(capture);
  else
    capture->host->job_at(capture->job, MIN(MIN(capture->end_ns, look_ns), now_ns + interval_ns));
}

// A thread with two sets of events has its time counted by both.
static uint64_t target_cpu_ns(const struct capture *capture) {
  const struct reader *reader = &capture->reader;
  double doubled = (double)reader->second_sightings /
                   (double)MAX(reader->samples + reader->second_sightings, 1U);
  return (uint64_t)((double)capture->attachment.running_ns * (1 - doubled));
}

static void capture_end(struct capture *capture) {
  if (capture->failure)
    capture->host->fail(capture->call, capture->failure, "%s", capture->error.message);
  else if (!profile_stream_end(capture->reader.stream, target_cpu_ns(capture)))
    return;
  capture_free(capture);
}

static void capture_run(void *context) {
  static int (*const steps[])(struct capture * capture) = {
      [CAPTURE_SEARCHING] = step_search, [CAPTURE_MAPPING] = step_map,
      [CAPTURE_ATTACHING] = step_attach, [CAPTURE_DISABLING] = step_disable,
      [CAPTURE_DRAINING] = step_drain,   [CAPTURE_CLOSING] = step_close,
  };
  struct capture *capture = context;
  while (capture->state != CAPTURE_RUNNING && capture->state != CAPTURE_ENDING) {
    int result = steps[capture->state](capture);
    if (result == 0)
      capture->state++;
    else if (result != -EAGAIN)
      capture_fail(capture, result);
    if (capture->host->should_yield()) {
      capture_wake(capture);
      return;
    }
  }
  if (capture->state == CAPTURE_RUNNING)
    capture_sample(capture);
  else
    capture_end(capture);
}

static int capture_prepare(struct capture *capture, const sonde_ProfileRequest *request) {
  struct reader *reader = &capture->reader;
  if (profile_stream_count() >= LIMIT_CAPTURES)
    return ERROR(&capture->error, -EBUSY, "the agent is already running %u captures, its limit",
                 LIMIT_CAPTURES);
  capture->job = capture->host->job_new(capture_run, capture);
  reader->rings = &capture->rings;
  reader->stream = profile_stream_new(capture->host, capture->call);
  reader->tracker = tracker_new();
  reader->walker = walker_ref();
  if (!capture->job || !reader->stream || !reader->tracker || !reader->walker)
    return out_of_memory(capture);
  int result = target_new(&request->target, &reader->target, &capture->error);
  if (result == 0)
    result = event_choose(request, &capture->event, &capture->error);
  if (result < 0 || !request->wall_clock)
    return result;
  reader->wall = wall_new(reader->target, reader->tracker, reader->walker, reader->stream,
                          &capture->event.description);
  return reader->wall ? 0 : out_of_memory(capture);
}

void capture_start(const struct sonde_host *host, struct sonde_call *call,
                   const sonde_ProfileRequest *request) {
  static const struct sonde_call_observer observer = {capture_cancelled, capture_writable};
  struct capture *capture = calloc(1, sizeof *capture);
  if (!capture) {
    host->fail(call, -ENOMEM, "the agent ran out of memory");
    return;
  }
  capture->host = host;
  capture->call = call;
  capture->duration_ns = request->duration_ns;
  capture->failure = capture_prepare(capture, request);
  attachment_init(&capture->attachment, &capture->event, &capture->rings, capture->reader.target,
                  capture->reader.tracker);
  capture->attachment.wall = capture->reader.wall;
  if (capture->failure) {
    capture_end(capture);
    return;
  }
  host->observe(call, &observer, capture);
  capture_wake(capture);
}
