#include "profile/capture.h"

#include "base/clock.h"
#include "base/quantity.h"
#include "base/text.h"
#include "budget/memory_budget.h"
#include "loop/loop.h"
#include "profile/coverage.h"
#include "profile/pipeline.h"

// Limit: a sample's wait for a helper. Past it: it is sent marked `timed_out`.
#define LIMIT_PARKED_MS 3000U
// Limit: the wait for helpers at a capture's end. Past it: the same.
#define LIMIT_CAPTURE_END_MS 1000U
// Limit: the wait at a capture's start until the frames of its runtimes can be read. Past it: the
// first stacks have only native frames.
#define LIMIT_CAPTURE_RUNTIMES_MS 2000U

enum {
  // Covers a lost wake-up, and gives a slow target's samples to the client in good time.
  READ_INTERVAL_MS = 250,
  BACKGROUND_READ_MS = 1500, // where nobody is waiting, or a budget is tight
  // A runtime frees and reuses its code, so while it is being asked things, reads come sooner.
  RUNTIME_READ_MS = 20,
  BACKGROUND_RUNTIME_READ_MS = 150,
  RUNTIME_ACTIVE_MS = 1000,
  BACKGROUND_RUNTIME_ACTIVE_MS = 3000,
  LEAST_READ_MS = 10,
  RUNTIME_SEARCH_MS = 100,
  CHOSEN_SEARCH_MS = 500,
  TARGET_CHECK_MS = 2000,
  SWEEP_MS = 60000,
  // The kernel's account is read at intervals that double from the first to the second.
  FIRST_ACCOUNT_MS = 1000,
  LAST_ACCOUNT_MS = 16000,
  // About what the tables and caches of a capture come to.
  TABLES_BYTES = 2 * MIB,
};

// In order. A failure or an early cancel skips to CAPTURE_CLOSING.
enum capture_state {
  CAPTURE_SEARCHING,
  CAPTURE_OPENING,
  CAPTURE_FINDING_RUNTIMES,
  CAPTURE_LISTING,
  CAPTURE_STARTING,
  CAPTURE_RUNNING,
  CAPTURE_READING_WAITS,
  CAPTURE_STOPPING,
  CAPTURE_ACCOUNTING,
  CAPTURE_DRAINING,
  CAPTURE_SETTLING,
  CAPTURE_CLOSING,
  CAPTURE_ENDING,
};

struct capture {
  enum capture_state state;
  struct sonde_job *job;
  struct sonde_call *call;
  sonde_ProfileRequest request;
  struct capture_plan plan;
  size_t tried_sources;
  char source_reason[pb_membersize(sonde_ProfileStarted, source_reason)];
  uint64_t background_bytes; // the most for its buffers; 0 if a client is waiting

  struct target *target;
  struct tracker *tracker;
  struct sample_source *source;
  bool is_source_open; // or opening
  struct throttle throttle;
  struct pipeline pipeline;
  struct coverage *coverage; // NULL where samples do not stand for all of the CPU time
  struct coverage_figures covered;

  uint64_t start_ns, end_ns;
  uint64_t hurried_ns; // when the sink last asked for everything
  uint64_t checked_ns, swept_ns, account_ns;
  int failure;
  bool is_failure_final; // another source would not help
  struct error error;
};

static void capture_wake(struct capture *capture) {
  job_at(capture->job, 0);
}

static void capture_drop_source(struct capture *capture) {
  wall_free(capture->pipeline.wall);
  capture->pipeline.wall = NULL;
  throttle_free(&capture->throttle);
  capture->throttle = (struct throttle){0};
  free(capture->source);
  capture->source = NULL;
}

static void capture_free(struct capture *capture) {
  capture_drop_source(capture);
  parked_free(&capture->pipeline.parked);
  job_free(capture->job);
  coverage_free(capture->coverage);
  target_free(capture->target);
  tracker_free(capture->tracker);
  profile_stream_free(capture->pipeline.stream);
  walker_unref(capture->pipeline.walker);
  free(capture);
}

static int out_of_memory(struct capture *capture) {
  return ERROR(&capture->error, -ENOMEM, "the agent ran out of memory");
}

static bool has_another_source(const struct capture *capture) {
  return capture->tried_sources < ARRAY_SIZE(capture->plan.sources) &&
         capture->plan.sources[capture->tried_sources];
}

// Goes on to the next source that accepts the request.
static int capture_choose_source(struct capture *capture) {
  int result;
  do {
    if (capture->tried_sources)
      TEXT_COPY(capture->source_reason, capture->error.message);
    const struct source_type *type = capture->plan.sources[capture->tried_sources++];
    struct sample_source *source = calloc(1, type->size);
    if (!source)
      return out_of_memory(capture);
    capture_drop_source(capture);
    capture->source = source;
    *source = (struct sample_source){.type = type,
                                     .request = &capture->request,
                                     .call = capture->call,
                                     .options = capture->plan.options,
                                     .target = capture->target,
                                     .tracker = capture->tracker,
                                     .throttle = &capture->throttle,
                                     .pipeline = &capture->pipeline,
                                     .job = capture->job,
                                     .is_background = capture->background_bytes};
    result = type->init(source, &capture->error);
    source->options = capture->plan.options = NULL;
  } while (result < 0 && has_another_source(capture));
  return result;
}

static void capture_stop(struct capture *capture, const char *reason) {
  if (capture->state < CAPTURE_RUNNING || capture->failure) {
    capture->failure =
        ERROR(&capture->error, -ECANCELED, "the capture was stopped before it began");
    capture->state = CAPTURE_CLOSING;
  } else if (capture->state == CAPTURE_RUNNING) {
    uint64_t now_ns = clock_now_ns();
    profile_stream_slowed(capture->pipeline.stream, throttle_held_ns(&capture->throttle, now_ns),
                          0);
    profile_stream_stop(capture->pipeline.stream, reason);
    if (capture->pipeline.wall)
      wall_stop(capture->pipeline.wall);
    capture->end_ns = now_ns + LIMIT_CAPTURE_END_MS * NS_PER_MS;
    capture->state++;
  }
  capture_wake(capture);
}

void capture_cancel(struct capture *capture) {
  capture_stop(capture, "stopped");
}

void capture_hurry(struct capture *capture) {
  capture->hurried_ns = clock_now_ns();
  if (capture->pipeline.wall)
    wall_hurry(capture->pipeline.wall);
  capture_wake(capture);
}

void capture_charge(struct capture *capture, uint64_t cost_ns) {
  capture->throttle.pending_cost_ns += cost_ns;
}

uint32_t capture_current_hz(const struct capture *capture) {
  return throttle_hz(&capture->throttle);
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
    profile_stream_flush(capture->pipeline.stream);
}

static int capture_admit_buffers(struct capture *capture) {
  struct sample_source *source = capture->source;
  if (source->is_background && capture->background_bytes < source->least_buffer_bytes)
    return ERROR(&capture->error, -ENOSPC,
                 "the memory budget is too small: the buffers for this machine's CPUs take %.1f "
                 "MiB, and may have at most half of it",
                 (double)source->least_buffer_bytes / MIB);
  uint64_t least_bytes = source->least_buffer_bytes + TABLES_BYTES;
  // History fills whatever room there is, and would keep a recorder whose target restarts out for
  // good.
  if (source->is_background)
    memory_budget_make_room(least_bytes);
  int result = memory_budget_admit(least_bytes, &capture->error);
  capture->is_failure_final = result < 0;
  uint64_t room = memory_budget_room();
  source->most_buffer_bytes = room - MIN(room, TABLES_BYTES);
  if (source->is_background)
    source->most_buffer_bytes = MIN(source->most_buffer_bytes, capture->background_bytes);
  return result;
}

static void capture_take_account(struct capture *capture) {
  struct coverage_figures added =
      coverage_take(capture->coverage, capture->pipeline.sampled_ns, capture->pipeline.orphans_ns);
  capture->covered.account.cpu_ns += added.account.cpu_ns;
  capture->covered.sampled_ns += added.sampled_ns;
  profile_stream_cover(capture->pipeline.stream, added.account.cpu_ns, added.account.kernel_ns,
                       added.sampled_ns);
}

// Each step returns 0 to move on to the next state, a failure, or as a source's hooks do.

static int step_search(struct capture *capture) {
  struct sample_source *source = capture->source;
  int result = target_search(capture->target, &capture->error);
  capture->is_failure_final = result < 0;
  if (result < 0 || (result = capture_admit_buffers(capture)) < 0)
    return result;
  throttle_init(&capture->throttle, capture->request.cpu_budget_ppm, &source->description,
                !source->keeps_every_sample);
  if (capture->request.wall_clock &&
      !(capture->pipeline.wall =
            wall_new(source, capture->pipeline.walker, capture->pipeline.stream)))
    return out_of_memory(capture);
  return 0;
}

static int set_runtime_plan(void *context, uint32_t pid, const struct runtime_plan *plan) {
  struct capture *capture = context;
  struct sample_source *source = capture->source;
  return source && capture->is_source_open && source->type->set_runtime_plan
             ? source->type->set_runtime_plan(source, pid, plan)
             : -ENOTSUP;
}

// Until a source can read a runtime's frames, its samples are left out, and the capture has not
// begun.
static int step_find_runtimes(struct capture *capture) {
  struct runtime_options *options = tracker_runtime_options(capture->tracker);
  uint64_t now_ns = clock_now_ns();
  capture->start_ns = capture->start_ns ? capture->start_ns : now_ns;
  uint64_t waited_ms = (now_ns - capture->start_ns) / NS_PER_MS;
  bool is_loading = !runtime_options_are_ready(options) && waited_ms < LIMIT_CAPTURE_RUNTIMES_MS;
  uint64_t search_ms = capture->target->kind == TARGET_TASKS ? CHOSEN_SEARCH_MS : RUNTIME_SEARCH_MS;
  if (is_loading || (options->search_count && waited_ms < search_ms)) {
    job_at(capture->job, now_ns + NS_PER_MS);
    if (is_loading) {
      capture->pipeline.first_ns = UINT64_MAX;
      capture->source->type->read(capture->source);
    }
    return -EINPROGRESS;
  }
  if (capture->pipeline.first_ns || options->has_given_plan)
    capture->pipeline.first_ns = now_ns;
  return 0;
}

static int step_open(struct capture *capture) {
  capture->is_source_open = true;
  return capture->source->type->open(capture->source, &capture->error);
}

static int step_list(struct capture *capture) {
  const sonde_ProfileStarted *description = &capture->source->description;
  int result = capture->pipeline.wall ? wall_list_threads(capture->pipeline.wall) : 0;
  if (result < 0 || !description->weight_is_time || capture->target->has_chosen_cpus ||
      capture->source->probe || strchr(capture->request.event, ':'))
    return result;
  return (capture->coverage = coverage_new(capture->target)) ? 0 : out_of_memory(capture);
}

static int step_account(struct capture *capture) {
  return capture->coverage && coverage_read_next(capture->coverage) ? -EAGAIN : 0;
}

static int step_start(struct capture *capture) {
  struct sample_source *source = capture->source;
  if (step_account(capture) < 0)
    return -EAGAIN;
  if (capture->coverage)
    capture_take_account(capture);
  if (target_watch(capture->target, capture_target_exited, capture) < 0)
    return out_of_memory(capture);
  TEXT_COPY(source->description.source, source->type->name);
  TEXT_COPY(source->description.source_reason, capture->source_reason);
  profile_stream_open(capture->pipeline.stream, &source->description, source->buffer_bytes);
  if (capture->pipeline.wall)
    wall_start(capture->pipeline.wall);
  uint64_t now_ns = clock_now_ns(), duration_ns = capture->request.duration_ns;
  capture->start_ns = capture->checked_ns = capture->swept_ns = now_ns;
  capture->account_ns = now_ns + FIRST_ACCOUNT_MS * NS_PER_MS;
  capture->end_ns = duration_ns ? now_ns + MIN(duration_ns, UINT64_MAX - now_ns) : UINT64_MAX;
  return 0;
}

// The switch records must go on until the last stack has been read, to vouch for it.
static int step_read_waits(struct capture *capture) {
  struct wall *wall = capture->pipeline.wall;
  if (!wall || clock_now_ns() >= capture->end_ns)
    return 0;
  if (wall_take_readings(wall) == -EAGAIN)
    return -EAGAIN;
  capture->source->type->read(capture->source);
  return wall_read_rest(wall);
}

static int step_stop(struct capture *capture) {
  struct sample_source *source = capture->source;
  return source->type->stop ? source->type->stop(source) : 0;
}

static int step_drain(struct capture *capture) {
  return capture->source->type->read(capture->source);
}

static int step_settle(struct capture *capture) {
  int result = pipeline_resume(capture->source, clock_now_ns() >= capture->end_ns ? UINT64_MAX : 0);
  if (result < 0)
    return result;
  if (capture->pipeline.wall && wall_settle_next(capture->pipeline.wall))
    return -EAGAIN;
  if (capture->coverage)
    capture_take_account(capture);
  profile_stream_warn(capture->pipeline.stream, "mappings_dropped",
                      tracker_dropped_mappings(capture->tracker));
  return 0;
}

static int step_close(struct capture *capture) {
  struct sample_source *source = capture->source;
  int result = capture->is_source_open ? source->type->close(source) : 0;
  if (result < 0)
    return result;
  // The account of a target that was reaped at once is gone. The source's own count stands in.
  uint64_t uncovered_ns = capture->pipeline.sampled_ns - capture->covered.sampled_ns;
  if (capture->coverage && !capture->covered.account.cpu_ns && source->target_cpu_ns)
    profile_stream_cover(capture->pipeline.stream, source->target_cpu_ns, 0, uncovered_ns);
  if (!source->target_cpu_ns && source->description.weight_is_time)
    source->target_cpu_ns = capture->covered.account.cpu_ns + uncovered_ns;
  capture->is_source_open = false;
  return 0;
}

// True if there is more to do.
static bool capture_tidy(struct capture *capture, uint64_t now_ns) {
  if (now_ns - capture->checked_ns >= TARGET_CHECK_MS * NS_PER_MS) {
    capture->checked_ns = now_ns;
    // A recorder waits for it to come back.
    if (capture->background_bytes && target_is_removed(capture->target))
      capture_stop(capture, "exit");
  }
  if (now_ns - capture->swept_ns >= SWEEP_MS * NS_PER_MS) {
    capture->swept_ns = now_ns;
    tracker_begin_sweep(capture->tracker);
  }
  if (capture->coverage && now_ns >= capture->account_ns) {
    while (coverage_read_next(capture->coverage))
      if (loop_should_yield())
        return true;
    capture_take_account(capture);
    capture->account_ns = now_ns + MIN(now_ns - capture->start_ns, LAST_ACCOUNT_MS * NS_PER_MS);
  }
  for (const struct thread *gone; tracker_sweep_next(capture->tracker, &gone);) {
    if (gone)
      source_yield_sideband(capture->source, &(struct sideband){SIDEBAND_EXIT, gone->process->pid,
                                                                gone->tid, now_ns});
    if (loop_should_yield())
      return true;
  }
  return false;
}

// Every sample from before this time has reached the stream.
static uint64_t complete_ns(const struct capture *capture) {
  const struct wall *wall = capture->pipeline.wall;
  uint64_t time_ns = MIN(capture->source->complete_ns, parked_oldest_ns(&capture->pipeline.parked));
  return wall ? MIN(time_ns, wall_complete_ns(wall)) : time_ns;
}

// Returns when it should next run.
static uint64_t capture_sample(struct capture *capture) {
  struct sample_source *source = capture->source;
  struct wall *wall = capture->pipeline.wall;
  bool was_hurried = capture->hurried_ns > complete_ns(capture);
  uint64_t now_ns = clock_now_ns(), look_ns = UINT64_MAX;
  if (pipeline_resume(source, now_ns - MIN(now_ns, LIMIT_PARKED_MS * NS_PER_MS)) == -EAGAIN ||
      (wall && wall_take_readings(wall) == -EAGAIN))
    look_ns = 0;
  source->next_read_ns = 0;
  bool has_more = source->type->read(source) == -EAGAIN;
  if (wall && !has_more && look_ns)
    look_ns = wall_look(wall, source->complete_ns);
  profile_stream_flush_through(capture->pipeline.stream, complete_ns(capture), was_hurried);
  now_ns = clock_now_ns();
  if (has_more || capture_tidy(capture, now_ns))
    return 0;
  bool is_slow = source->is_background || capture->throttle.slowdown > 1;
  uint64_t active_ns = (is_slow ? BACKGROUND_RUNTIME_ACTIVE_MS : RUNTIME_ACTIVE_MS) * NS_PER_MS;
  uint64_t interval_ms = now_ns < tracker_runtime_options(capture->tracker)->active_ns + active_ns
                             ? (is_slow ? BACKGROUND_RUNTIME_READ_MS : RUNTIME_READ_MS)
                             : (is_slow ? BACKGROUND_READ_MS : READ_INTERVAL_MS);
  // Names are taken at a file's first sample, and a program can be overwritten once it has exited.
  uint64_t age_ms = (now_ns - MAX(capture->start_ns, module_latest_overwritable_ns())) / NS_PER_MS;
  if (capture->throttle.slowdown <= 1)
    interval_ms = MIN(interval_ms, MAX(age_ms, (uint64_t)LEAST_READ_MS));
  uint64_t read_ns = now_ns + interval_ms * NS_PER_MS;
  return MIN(look_ns, source->next_read_ns ? MIN(source->next_read_ns, read_ns) : read_ns);
}

static uint64_t rest_until_ns(const struct capture *capture) {
  return capture->hurried_ns > complete_ns(capture) ? 0 : capture->throttle.rest_until_ns;
}

static void capture_take_turn(struct capture *capture) {
  struct throttle *throttle = &capture->throttle;
  struct sample_source *source = capture->source;
  uint64_t next_ns = 0;
  // A wake-up that finds the capture resting has its cost too.
  throttle_begin_turn(throttle);
  if (clock_now_ns() >= rest_until_ns(capture)) {
    next_ns = capture_sample(capture);
    throttle->pending_cost_ns += source->extra_cost_ns;
    source->extra_cost_ns = 0;
    uint32_t hz = throttle->slowdown > 1 ? throttle_hz(throttle) : 0;
    struct throttle_turn turn = throttle_end_turn(throttle, clock_now_ns());
    profile_stream_slowed(capture->pipeline.stream, turn.held_ns, hz);
    profile_stream_spent(capture->pipeline.stream, turn.cost_ns);
  }
  if (source->has_finished)
    capture_stop(capture, "exit");
  if (clock_now_ns() >= capture->end_ns)
    capture_stop(capture, "duration");
  if (capture->state == CAPTURE_RUNNING)
    job_at(capture->job, MIN(MAX(next_ns, rest_until_ns(capture)), capture->end_ns));
}

static void capture_end(struct capture *capture) {
  struct profile_stream *stream = capture->pipeline.stream;
  if (capture->failure && capture->failure != -ECANCELED && !capture->is_failure_final &&
      has_another_source(capture) && (capture->failure = capture_choose_source(capture)) == 0) {
    capture->state = CAPTURE_SEARCHING;
    capture_wake(capture);
  } else if (capture->failure) {
    profile_stream_fail(stream, capture->failure, capture->error.message);
    capture_free(capture);
  } else if (profile_stream_end(stream, capture->source->target_cpu_ns)) {
    capture_free(capture);
  }
}

// False if the step waits to be woken.
static bool capture_step(struct capture *capture) {
  static int (*const steps[])(struct capture * capture) = {
      [CAPTURE_SEARCHING] = step_search,
      [CAPTURE_OPENING] = step_open,
      [CAPTURE_FINDING_RUNTIMES] = step_find_runtimes,
      [CAPTURE_LISTING] = step_list,
      [CAPTURE_STARTING] = step_start,
      [CAPTURE_READING_WAITS] = step_read_waits,
      [CAPTURE_STOPPING] = step_stop,
      [CAPTURE_ACCOUNTING] = step_account,
      [CAPTURE_DRAINING] = step_drain,
      [CAPTURE_SETTLING] = step_settle,
      [CAPTURE_CLOSING] = step_close,
  };
  enum capture_state state = capture->state;
  int result = steps[state](capture);
  if (result == -EINPROGRESS && (state == CAPTURE_READING_WAITS || state == CAPTURE_SETTLING))
    job_at(capture->job, capture->end_ns);
  if (result == -EINPROGRESS || result == -EAGAIN || capture->state != state)
    return result != -EINPROGRESS || capture->state != state;
  capture->state = result < 0 && state < CAPTURE_RUNNING ? CAPTURE_CLOSING : state + 1;
  if (result < 0 && state < CAPTURE_RUNNING) {
    capture->failure = result;
    // No other source could do better with a target that is not there, or once one has opened.
    if (state > CAPTURE_OPENING || result == -ESRCH)
      capture->tried_sources = ARRAY_SIZE(capture->plan.sources);
  }
  return true;
}

static void capture_run(void *context) {
  struct capture *capture = context;
  uint64_t cpu_ns =
      capture->background_bytes && capture->state != CAPTURE_RUNNING ? clock_cpu_ns() : 0;
  bool goes_on = true;
  while (goes_on && capture->state != CAPTURE_RUNNING && capture->state != CAPTURE_ENDING) {
    goes_on = capture_step(capture);
    if (goes_on && loop_should_yield()) {
      capture_wake(capture);
      goes_on = false;
    }
  }
  if (cpu_ns)
    profile_stream_spent(capture->pipeline.stream, clock_cpu_ns() - cpu_ns);
  if (goes_on && capture->state == CAPTURE_RUNNING)
    capture_take_turn(capture);
  else if (goes_on)
    capture_end(capture);
}

static int capture_prepare(struct capture *capture) {
  const sonde_ProfileRequest *request = &capture->request;
  if (profile_stream_count() > LIMIT_CAPTURES)
    return ERROR(&capture->error, -EBUSY, "the agent is already running %u captures, its limit",
                 LIMIT_CAPTURES);
  if (request->cpu_budget_ppm && request->cpu_budget_ppm < LIMIT_CPU_BUDGET_MIN_PPM)
    return ERROR(&capture->error, -EINVAL, "a CPU budget must be at least %g%% of a core",
                 (double)LIMIT_CPU_BUDGET_MIN_PPM / PPM_PER_PERCENT);
  capture->job = job_new(capture_run, capture);
  capture->tracker = tracker_new();
  capture->pipeline.walker = walker_ref();
  if (!capture->job || !capture->tracker || !capture->pipeline.walker)
    return out_of_memory(capture);
  *tracker_runtime_options(capture->tracker) =
      (struct runtime_options){request->runtime_frames, set_runtime_plan, capture};
  if (request->target.at_exec)
    runtime_options_expect(tracker_runtime_options(capture->tracker), request->target.pids[0],
                           request->interpreter);
  int result = target_new(&request->target, &capture->target, &capture->error);
  return result < 0 ? result : capture_choose_source(capture);
}

// Takes `stream`, which may be NULL for want of memory.
static int capture_new(const struct capture_plan *plan, struct profile_stream *stream,
                       struct sonde_call *call, uint64_t background_bytes, struct capture **made,
                       struct error *error) {
  struct capture *capture = stream ? calloc(1, sizeof *capture) : NULL;
  if (!capture) {
    profile_stream_free(stream);
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  }
  capture->call = call;
  capture->plan = *plan;
  capture->request = *plan->request;
  capture->plan.request = &capture->request;
  capture->background_bytes = background_bytes;
  capture->pipeline.stream = stream;
  parked_init(&capture->pipeline.parked);
  int result = capture_prepare(capture);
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
                   const struct capture_plan *plan) {
  static const struct sonde_call_observer observer = {capture_cancelled, capture_writable};
  struct capture *capture;
  struct error error;
  int result = capture_new(plan, profile_stream_new(host, call), call, 0, &capture, &error);
  if (result < 0)
    host->fail(call, result, "%s", error.message);
  else
    host->observe(call, &observer, capture);
}

int capture_start_background(const struct capture_plan *plan, uint64_t buffer_bytes,
                             struct profile_sink *sink, struct capture **started,
                             struct error *error) {
  return capture_new(plan, profile_stream_new_into(sink), NULL, buffer_bytes, started, error);
}
