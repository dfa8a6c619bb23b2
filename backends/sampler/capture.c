#include "backends/sampler/capture.h"

#include "backends/sampler/attach.h"
#include "backends/sampler/reader.h"
#include "base/clock.h"
#include "base/quantity.h"
#include "budget/memory_budget.h"
#include <errno.h>
#include <poll.h>

enum {
  // Covers a lost wake-up, and gives a slow target's samples to the client in good time.
  DRAIN_INTERVAL_MS = 250,
  // A new stack is looked at soon, and then ever later, in case it needs stack_touch.
  FIRST_DRAIN_MS = 4,
  UNHURRIED_DRAIN_MS = 1500, // where nobody is waiting, or a budget is tight
  TARGET_CHECK_MS = 2000,
  SWEEP_MS = 60000,
  // About what the tables and caches of a capture come to.
  TABLES_BYTES = 2 * MIB,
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
  enum capture_state state;
  struct sonde_job *job;
  uint64_t duration_ns, end_ns;
  uint64_t unhurried_ring_bytes; // 0 if a client is waiting
  uint64_t hurried_ns;           // when the sink last asked for everything
  uint64_t checked_ns, swept_ns;
  uint32_t cpu_budget_ppm;
  struct pace pace;
  uint64_t *last_losses; // for each CPU, if it was stopped during a rest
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
  pace_free(&capture->pace);
  free(capture->last_losses);
  free(capture->reader.told_losses);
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
    uint64_t now_ns = clock_now_ns();
    profile_stream_slowed(capture->reader.stream, pace_held_ns(&capture->pace, now_ns), 0);
    if (capture->reader.told_losses && capture->pace.rest_until_ns > capture->reader.complete_ns)
      capture->last_losses = calloc(capture->rings.cpu_count, sizeof *capture->last_losses);
    profile_stream_stop(capture->reader.stream, reason);
    if (capture->reader.wall)
      wall_stop(capture->reader.wall);
    capture->state = CAPTURE_DISABLING;
  }
  capture_wake(capture);
}

void capture_cancel(struct capture *capture) {
  capture_stop(capture, "stopped");
}

void capture_hurry(struct capture *capture) {
  capture->hurried_ns = clock_now_ns();
  capture_wake(capture);
}

void capture_charge(struct capture *capture, uint64_t cost_ns) {
  capture->pace.pending_cost_ns += cost_ns;
}

uint32_t capture_current_hz(const struct capture *capture) {
  return pace_hz(&capture->pace);
}

static bool is_unhurried(const struct capture *capture) {
  return capture->unhurried_ring_bytes || capture->pace.slowdown > 1;
}

static void capture_cancelled(void *context) {
  capture_cancel(context);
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

static uint64_t history_pause_end_ns(const struct capture *capture) {
  return MAX(clock_now_ns() + capture->pace.pause_ms * NS_PER_MS, capture->pace.rest_until_ns);
}

static void ring_signalled(void *context) {
  struct ring_watch *watch = context;
  const struct sonde_host *host = watch->capture->host;
  capture_wake(watch->capture);
  if (!watch->ring->is_history)
    return;
  watch->is_pausing = !watch->is_pausing;
  if (watch->is_pausing)
    host->job_at(watch->job, history_pause_end_ns(watch->capture));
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
  if (result < 0)
    return result;
  if (capture->unhurried_ring_bytes &&
      capture->unhurried_ring_bytes < rings_least_bytes(&target->usable_cpus))
    return ERROR(&capture->error, -ENOSPC,
                 "the memory budget is too small: the buffers for this machine's CPUs take %.1f "
                 "MiB, and may have at most half of it",
                 (double)rings_least_bytes(&target->usable_cpus) / MIB);
  uint64_t least_bytes = rings_least_bytes(&target->usable_cpus) + TABLES_BYTES;
  // History fills whatever room there is, and would keep a recorder whose target restarts out for
  // good.
  if (capture->unhurried_ring_bytes)
    memory_budget_make_room(least_bytes);
  if ((result = memory_budget_admit(least_bytes, &capture->error)) < 0)
    return result;
  uint64_t room = memory_budget_room();
  struct ring_wishes wishes = {capture->event.expected_hz, attach_can_afford_history(target),
                               is_unhurried(capture), room - MIN(room, TABLES_BYTES)};
  if (capture->unhurried_ring_bytes)
    wishes.most_bytes = MIN(wishes.most_bytes, capture->unhurried_ring_bytes);
  return rings_init(&capture->rings, &target->usable_cpus, &wishes) < 0 ? out_of_memory(capture)
                                                                        : 0;
}

static int step_map(struct capture *capture) {
  int result = rings_map_next(&capture->rings, &capture->event, &capture->error);
  if (result < 0)
    return result;
  const struct target *target = capture->reader.target;
  if (pace_init(&capture->pace, capture->cpu_budget_ppm, &capture->event, capture->rings.cpu_count,
                target->kind == TARGET_TASKS && target->inherit) < 0)
    return out_of_memory(capture);
  if (capture->pace.lanes && !capture->reader.wall &&
      !(capture->reader.told_losses = calloc(capture->rings.cpu_count, sizeof(uint64_t))))
    return out_of_memory(capture);
  capture->attachment.must_reach_children = capture->unhurried_ring_bytes &&
                                            rings_have_history(&capture->rings) &&
                                            pace_allow_short_periods(&capture->pace);
  const struct perf_event_attr *attributes = &capture->event.attributes;
  capture->reader.fixed_period =
      attributes->sample_type & PERF_SAMPLE_PERIOD ? 0 : attributes->sample_period;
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
  pace_attached(&capture->pace, capture->attachment.event_count);
  profile_stream_open(capture->reader.stream, &capture->event.description,
                      rings_size(&capture->rings));
  if (capture->reader.wall)
    wall_start(capture->reader.wall);
  uint64_t now_ns = clock_now_ns();
  capture->reader.new_stack_ns = capture->checked_ns = capture->swept_ns = now_ns;
  capture->end_ns =
      capture->duration_ns ? now_ns + MIN(capture->duration_ns, UINT64_MAX - now_ns) : UINT64_MAX;
  return 0;
}

static int step_disable(struct capture *capture) {
  if (!capture->last_losses)
    reader_drain(&capture->reader, capture->host);
  // The switch records must go on until the last stack has been read, to vouch for it.
  if ((capture->reader.wall && wall_read_next(capture->reader.wall)) ||
      attachment_disable_next(&capture->attachment))
    return -EAGAIN;
  if (capture->last_losses &&
      attachment_count_losses_next(&capture->attachment, capture->last_losses))
    return -EAGAIN;
  if (capture->last_losses)
    reader_make_up_last_losses(&capture->reader, capture->last_losses);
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
  profile_stream_trouble(capture->reader.stream, "cpus_not_sampled",
                         target_count_missed_cpus(capture->reader.target));
  profile_stream_trouble(capture->reader.stream, "mappings_dropped",
                         tracker_dropped_mappings(capture->reader.tracker));
  return 0;
}

// True if there is more to do.
static bool capture_tidy(struct capture *capture, uint64_t now_ns) {
  const struct target *target = capture->reader.target;
  if (now_ns - capture->checked_ns >= TARGET_CHECK_MS * NS_PER_MS) {
    capture->checked_ns = now_ns;
    // A recorder starts again, on the CPUs that there are now.
    if (capture->unhurried_ring_bytes && target_has_changed(target))
      capture_stop(capture, "exit");
  }
  if (now_ns - capture->swept_ns >= SWEEP_MS * NS_PER_MS) {
    capture->swept_ns = now_ns;
    tracker_begin_sweep(capture->reader.tracker);
  }
  if (!capture->attachment.new_period)
    capture->attachment.new_period = pace_take_kernel_period(&capture->pace, now_ns);
  while (attachment_retime_next(&capture->attachment) ||
         tracker_sweep_next(capture->reader.tracker))
    if (capture->host->should_yield())
      return true;
  return false;
}

// Returns when it should next run.
static uint64_t capture_sample(struct capture *capture) {
  struct reader *reader = &capture->reader;
  // Finishing an earlier pass says nothing of the wake-ups that came during it.
  bool was_in_pass = reader->is_in_pass, was_hurried = capture->hurried_ns > reader->complete_ns;
  bool has_more = reader_drain(reader, capture->host) < 0 || was_in_pass;
  uint64_t look_ns = UINT64_MAX;
  if (reader->wall && !reader->is_in_pass)
    look_ns = wall_look(reader->wall, reader->pass_ns);
  profile_stream_flush_through(reader->stream, reader->complete_ns, was_hurried);
  uint64_t now_ns = clock_now_ns();
  if ((!reader->is_in_pass && capture_tidy(capture, now_ns)) || has_more)
    return 0;
  uint64_t interval_ns = MIN(MAX(now_ns - reader->new_stack_ns, FIRST_DRAIN_MS * NS_PER_MS),
                             DRAIN_INTERVAL_MS * NS_PER_MS);
  return MIN(look_ns,
             now_ns + (is_unhurried(capture) ? UNHURRIED_DRAIN_MS * NS_PER_MS : interval_ns));
}

// Samples are weighed as if a new period had reached all events at once.
static uint64_t rest_until_ns(const struct capture *capture) {
  return capture->hurried_ns > capture->reader.complete_ns || capture->attachment.new_period
             ? 0
             : capture->pace.rest_until_ns;
}

static void capture_take_turn(struct capture *capture) {
  struct pace *pace = &capture->pace;
  uint64_t next_ns = 0;
  // A wake-up that finds the capture resting has its cost too.
  pace_begin_turn(pace);
  if (clock_now_ns() >= rest_until_ns(capture)) {
    next_ns = capture_sample(capture);
    uint32_t hz = pace->slowdown > 1 ? pace_hz(pace) : 0;
    struct pace_turn turn = pace_end_turn(pace, clock_now_ns());
    profile_stream_slowed(capture->reader.stream, turn.held_ns, hz);
    profile_stream_spent(capture->reader.stream, turn.cost_ns);
  }
  if (clock_now_ns() >= capture->end_ns)
    capture_stop(capture, "duration");
  if (capture->state == CAPTURE_RUNNING)
    capture->host->job_at(capture->job, MIN(MAX(next_ns, rest_until_ns(capture)), capture->end_ns));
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
    profile_stream_fail(capture->reader.stream, capture->failure, capture->error.message);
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
    uint64_t cpu_ns = capture->unhurried_ring_bytes ? clock_cpu_ns() : 0;
    int result = steps[capture->state](capture);
    if (capture->unhurried_ring_bytes)
      profile_stream_spent(capture->reader.stream, clock_cpu_ns() - cpu_ns);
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
    capture_take_turn(capture);
  else
    capture_end(capture);
}

static int capture_prepare(struct capture *capture, const sonde_ProfileRequest *request) {
  struct reader *reader = &capture->reader;
  if (profile_stream_count() > LIMIT_CAPTURES)
    return ERROR(&capture->error, -EBUSY, "the agent is already running %u captures, its limit",
                 LIMIT_CAPTURES);
  if (request->cpu_budget_ppm && request->cpu_budget_ppm < LIMIT_CPU_BUDGET_MIN_PPM)
    return ERROR(&capture->error, -EINVAL, "a CPU budget must be at least %g%% of a core",
                 (double)LIMIT_CPU_BUDGET_MIN_PPM / PPM_PER_PERCENT);
  capture->job = capture->host->job_new(capture_run, capture);
  reader->rings = &capture->rings;
  reader->pace = &capture->pace;
  reader->tracker = tracker_new();
  reader->walker = walker_ref();
  if (!capture->job || !reader->tracker || !reader->walker)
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

// Takes `stream`, which may be NULL for want of memory.
static int capture_new(const struct sonde_host *host, const sonde_ProfileRequest *request,
                       struct profile_stream *stream, struct capture **made, struct error *error) {
  struct capture *capture = stream ? calloc(1, sizeof *capture) : NULL;
  if (!capture) {
    profile_stream_free(stream);
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  }
  capture->host = host;
  capture->reader.stream = stream;
  capture->duration_ns = request->duration_ns;
  capture->cpu_budget_ppm = request->cpu_budget_ppm;
  int result = capture_prepare(capture, request);
  attachment_init(&capture->attachment, &capture->event, &capture->rings, capture->reader.target,
                  capture->reader.tracker);
  capture->attachment.wall = capture->reader.wall;
  if (result < 0) {
    *error = capture->error;
    capture_free(capture);
    return result;
  }
  capture_wake(capture);
  *made = capture;
  return 0;
}

void capture_start(const struct sonde_host *host, struct sonde_call *call,
                   const sonde_ProfileRequest *request) {
  static const struct sonde_call_observer observer = {capture_cancelled, capture_writable};
  struct capture *capture;
  struct error error;
  int result = capture_new(host, request, profile_stream_new(host, call), &capture, &error);
  if (result < 0)
    host->fail(call, result, "%s", error.message);
  else
    host->observe(call, &observer, capture);
}

int capture_start_unhurried(const struct sonde_host *host, const sonde_ProfileRequest *request,
                            uint64_t ring_bytes, struct profile_sink *sink,
                            struct capture **started, struct error *error) {
  int result = capture_new(host, request, profile_stream_new_into(sink), started, error);
  if (result == 0)
    (*started)->unhurried_ring_bytes = ring_bytes;
  return result;
}
