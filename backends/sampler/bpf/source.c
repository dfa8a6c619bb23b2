#include "backends/sampler/bpf/source.h"

#include "backends/sampler/bpf/decoder.h"
#include "backends/sampler/bpf/events.h"
#include "backends/sampler/bpf/loader.h"
#include "backends/sampler/bpf/members.h"
#include "backends/sampler/bpf/ring.h"
#include "backends/sampler/bpf/sizing.h"
#include "backends/sampler/bpf/system.h"
#include "base/clock.h"
#include "base/log.h"
#include "budget/memory_budget.h"
#include "loop/loop.h"
#include "profile/pipeline.h"
#include "runtimes/plan.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <poll.h>
#include <sched.h>

// Limit: loading BPF programs. Past it: the perf source is used, or a runtime has native frames.
#define LIMIT_BPF_LOAD_MS 20000U

enum {
  // Some of a runtime's names are read from the target, where they may not last.
  RUNTIME_READ_MS = 20,
};

// In order.
enum phase {
  PHASE_NEW,
  PHASE_LOADING,
  PHASE_LOADED,
  PHASE_FOLLOWING,
  PHASE_OPENING_EVENTS,
  PHASE_SAMPLING,
};

struct bpf_source {
  struct sample_source base;
  enum phase phase;
  struct event event;
  struct bpf_load_request load;
  struct helper_call call;
  int failure;
  struct error error;

  struct helper_fds fds;
  struct control *control, counted; // the second has the losses that have been passed on
  struct bpf_ring ring;
  struct sonde_job *ring_job;
  struct bpf_members members;
  struct bpf_events events;
  struct bpf_decoder decoder;

  bool is_in_pass, awaits_sideband;
  uint64_t last_ns; // of the latest record
  uint64_t pass_ns, sideband_pause_end_ns;
  uint64_t unsettled_losses; // which the next samples may make up for
  uint32_t wanted_runtimes, tried_runtimes, failed_runtimes; // a bit for each kind
  uint32_t loading_runtime;
  uint64_t runtime_seen_ns; // when a sample last had a runtime's frames, or was about to
};

static struct bpf_source *of_base(struct sample_source *base) {
  return CONTAINER_OF(base, struct bpf_source, base);
}

static struct bpf_sizes sizes_for(const struct bpf_source *source, uint64_t most_bytes) {
  struct bpf_wishes wishes = {0, source->event.expected_hz, source->base.is_background, most_bytes};
  for (size_t i = 0; i < ARRAY_SIZE(source->base.target->cpus.words); i++)
    wishes.cpu_count += (uint32_t)__builtin_popcountll(source->base.target->cpus.words[i]);
  return bpf_sizes_choose(&wishes);
}

static int source_init(struct sample_source *base, struct error *error) {
  struct bpf_source *source = of_base(base);
  struct settings *settings = &source->load.settings;
  int result = event_choose(base->request, &source->event, error);
  if (result < 0)
    return result;
  if ((result = bpf_system_check(error)) < 0 ||
      (result = bpf_members_describe(base->target, settings, error)) < 0)
    return ERROR(error, result, "the BPF source cannot run: %s", error->message);
  if ((result = event_check_cpu(&source->event, (unsigned)MAX(sched_getcpu(), 0), error)) < 0)
    return result;
  bpf_events_describe(&source->event, settings);
  settings->is_wall_clock = base->request->wall_clock;
  settings->page_bytes = (uint64_t)getpagesize();
  source->load.wants_verifier_log = base->request->source[0];
  struct bpf_sizes least = sizes_for(source, 0);
  base->least_buffer_bytes = least.ring_bytes + least.map_bytes;
  base->description = source->event.description;
  base->reports_wakeups = true;
  return 0;
}

static const char *failure_text(int result, struct helper_data *answer) {
  return answer->bytes.size ? buffer_text(&answer->bytes) : strerror(-result);
}

static void sampler_loaded(struct helper_call *call, int result, struct helper_data *answer) {
  struct bpf_source *source = CONTAINER_OF(call, struct bpf_source, call);
  if (result < 0)
    source->failure = ERROR(&source->error, -EOPNOTSUPP, "the BPF source cannot run: %s",
                            failure_text(result, answer));
  source->fds = answer->fds;
  answer->fds.count = 0;
  source->phase = PHASE_LOADED;
  source_wake(&source->base);
}

static int start_loading(struct bpf_source *source, struct error *error) {
  struct bpf_sizes sizes = sizes_for(source, source->base.most_buffer_bytes);
  source->load.settings.ring_bytes = sizes.ring_bytes;
  source->load.settings.workspace_count = sizes.workspace_count;
  // The ring is resident in the agent, and counts there.
  memory_budget_reserve(source->base.buffer_bytes = sizes.map_bytes);
  struct helper_request request = {bpf_load_sampler, &source->load, sizeof source->load,
                                   helper_key(HELPER_KEY_KERNEL, BPF_PROG_LOAD),
                                   .deadline_ms = LIMIT_BPF_LOAD_MS};
  int result = helper_call_start(&source->call, &request, sampler_loaded);
  return result < 0
             ? ERROR(error, result, "the BPF source cannot start its helper: %s", strerror(-result))
             : 0;
}

static void ring_signalled(void *source) {
  source_wake(source);
}

static int map_memory(struct bpf_source *source, struct error *error) {
  if (source->failure) {
    *error = source->error;
    return source->failure;
  }
  int ring_fd = source->fds.all[BPF_FD_RING];
  source->control =
      bpf_system_map(source->fds.all[BPF_FD_CONTROL], 0, sizeof *source->control, true);
  if (!source->control ||
      bpf_ring_open(&source->ring, ring_fd, source->load.settings.ring_bytes) < 0 ||
      !(source->ring_job = job_new(ring_signalled, &source->base)) ||
      job_watch(source->ring_job, ring_fd, POLLIN, true) < 0)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  source->decoder.clock_offset_ns = proc_monotonic_offset_ns();
  return 0;
}

// Before the first event is opened, this gives them their period.
static void follow_throttle(struct bpf_source *source) {
  if (!source->event.description.weight_is_time)
    return;
  uint64_t period_ns =
      MAX(throttle_period_ns(source->base.throttle, NS_PER_S), (uint64_t)SHORTEST_CLOCK_NS);
  source->control->clock_period_ns = period_ns;
  bpf_events_set_period(&source->events, period_ns);
}

static uint64_t take_count(const uint64_t *shared, uint64_t *counted) {
  uint64_t earlier = *counted;
  return (*counted = __atomic_load_n(shared, __ATOMIC_RELAXED)) - earlier;
}

static void begin_pass(struct bpf_source *source) {
  struct sample_source *base = &source->base;
  struct control *control = source->control;
  struct control *counted = &source->counted;
  source->is_in_pass = true;
  source->pass_ns = clock_now_ns();
  source->unsettled_losses += take_count(&control->lost_samples, &counted->lost_samples);
  source_lose(base, "too_many_processes",
              take_count(&control->unfollowed_samples, &counted->unfollowed_samples));
  // A wake-up for each new file would be too many in a build, so after one there is a pause.
  if (source->awaits_sideband && !control->wakes_for_sideband)
    source->sideband_pause_end_ns = source->pass_ns + base->throttle->pause_ms * NS_PER_MS;
  source->awaits_sideband = source->pass_ns >= source->sideband_pause_end_ns;
  __atomic_store_n(&control->wakes_for_sideband, source->awaits_sideband, __ATOMIC_SEQ_CST);
  bpf_ring_begin_pass(&source->ring);
}

// By wall clock, what is lost is counted by its time.
static void count_lost_samples(struct bpf_source *source, uint64_t count) {
  if (source->load.settings.is_wall_clock)
    source_warn(&source->base, "records_lost", count);
  else
    source_lose(&source->base, "ring_full", count);
  source->unsettled_losses = 0;
}

// Records are lost when the ring is full, which is after all that was in it.
static void report_lost_sideband(struct bpf_source *source) {
  uint64_t last_ns = source->last_ns;
  struct sample_source *base = &source->base;
  uint64_t maps = take_count(&source->control->lost_sideband, &source->counted.lost_sideband);
  uint64_t switches = take_count(&source->control->lost_switches, &source->counted.lost_switches);
  source_warn(base, "history_records_lost", maps);
  source_warn(base, "records_lost", switches);
  if (maps)
    source_yield_sideband(base, &(struct sideband){SIDEBAND_MAPS_LOST, .time_ns = last_ns});
  if (switches)
    source_yield_sideband(base,
                          &(struct sideband){SIDEBAND_SWITCHES_LOST, .time_ns = clock_now_ns(),
                                             .lost_since_ns = last_ns});
}

static void end_pass(struct bpf_source *source) {
  struct sample_source *base = &source->base;
  source->is_in_pass = false;
  base->complete_ns = source->pass_ns;
  count_lost_samples(source, source->unsettled_losses);
  report_lost_sideband(source);
  source->control->wake_bytes = source->ring.size / 4;
  if (!source->awaits_sideband)
    base->next_read_ns = source->sideband_pause_end_ns;
  else if (!base->is_background && source->pass_ns - source->runtime_seen_ns < NS_PER_S)
    base->next_read_ns = source->pass_ns + RUNTIME_READ_MS * NS_PER_MS;
}

// A thread that the tracker has not met may be gone by now, and its name with it.
static int yield_sample(struct bpf_source *source, struct raw_sample *sample, const char *comm) {
  struct sample_source *base = &source->base;
  const struct sample_header *header = &sample->header;
  const struct thread *thread = tracker_find_thread(base->tracker, header->tid);
  if (UNLIKELY(!thread || strcmp(thread->comm, comm) != 0) && header->tid &&
      source_yield_sideband(base, &(struct sideband){SIDEBAND_RENAME, header->pid, header->tid,
                                                     header->time_ns, .comm = comm}) < 0)
    return -EAGAIN;
  if (sample->runtime_size)
    source->runtime_seen_ns = source->pass_ns;
  int result = source_yield(base, sample);
  if (UNLIKELY(source->unsettled_losses) && result == 0 && header->kind == SAMPLE_RUNNING)
    count_lost_samples(source, throttle_make_up(base->throttle, header->cpu,
                                                source->unsettled_losses, source->pass_ns));
  return result;
}

static int yield_record(struct bpf_source *source, struct cursor record) {
  struct raw_sample sample;
  struct sideband sideband;
  switch (bpf_decode(&source->decoder, record, &sample, &sideband)) {
  case BPF_DECODED_SAMPLE:
    source->last_ns = sample.header.time_ns;
    return yield_sample(source, &sample, source->decoder.comm);
  case BPF_DECODED_SIDEBAND:
    source->last_ns = sideband.time_ns;
    return source_yield_sideband(&source->base, &sideband);
  case BPF_DECODED_MALFORMED:
    source_warn(&source->base, "records_lost", 1);
    return 0;
  default:
    return 0;
  }
}

static int read_ring(struct bpf_source *source) {
  if (!source->is_in_pass)
    begin_pass(source);
  struct cursor record;
  for (int found; (found = bpf_ring_peek(&source->ring, &record));) {
    if (found < 0 || yield_record(source, record) < 0)
      return -EAGAIN;
    bpf_ring_pop(&source->ring);
    if (loop_should_yield())
      return -EAGAIN;
  }
  end_pass(source);
  return 0;
}

static int source_open(struct sample_source *base, struct error *error) {
  struct bpf_source *source = of_base(base);
  const int *fds = source->fds.all;
  int result = 0;
  switch (source->phase) {
  case PHASE_NEW:
    result = start_loading(source, error);
    break;
  case PHASE_LOADING:
    return -EINPROGRESS;
  case PHASE_LOADED:
    result = map_memory(source, error);
    break;
  case PHASE_FOLLOWING:
    if ((result = bpf_members_add_next(&source->members, base, fds[BPF_FD_PROCESSES],
                                       fds[BPF_FD_THREADS], error)) == -EAGAIN)
      read_ring(source);
    break;
  case PHASE_OPENING_EVENTS:
    follow_throttle(source);
    result = bpf_events_open_next(&source->events, &source->event, &base->target->cpus,
                                  fds[BPF_FD_PROGRAM], error);
    break;
  case PHASE_SAMPLING:
    bpf_members_free(&source->members);
    return 0;
  }
  source->phase += result == 0;
  return result < 0 ? result : -EAGAIN;
}

static int source_read(struct sample_source *base) {
  struct bpf_source *source = of_base(base);
  int result = read_ring(source);
  if (result == 0 && source->events.count)
    follow_throttle(source);
  while (result == 0 && bpf_events_retime_next(&source->events))
    result = loop_should_yield() ? -EAGAIN : 0;
  return result;
}

static int source_stop(struct sample_source *base) {
  struct bpf_source *source = of_base(base);
  source->is_in_pass = false; // a pass that began earlier would miss the last samples
  return bpf_events_close_next(&source->events) ? -EAGAIN : 0;
}

static int source_close(struct sample_source *base) {
  struct bpf_source *source = of_base(base);
  helper_call_cancel(&source->call);
  job_free(source->ring_job);
  source->ring_job = NULL;
  if (bpf_events_close_next(&source->events))
    return -EAGAIN;
  if (source->fds.count) {
    fd_close(&source->fds.all[--source->fds.count]);
    return -EAGAIN;
  }
  bpf_ring_close(&source->ring);
  bpf_system_unmap(source->control, sizeof *source->control);
  bpf_members_free(&source->members);
  bpf_decoder_free(&source->decoder);
  memory_budget_release(base->buffer_bytes);
  return 0;
}

static void runtime_loaded(struct helper_call *call, int result, struct helper_data *answer);

static uint32_t next_runtime(const struct bpf_source *source) {
  return (uint32_t)__builtin_ctz(source->wanted_runtimes & ~source->tried_runtimes);
}

static void load_next_runtime(struct bpf_source *source) {
  while (!helper_call_is_pending(&source->call) &&
         source->wanted_runtimes & ~source->tried_runtimes) {
    uint32_t kind = source->loading_runtime = next_runtime(source);
    struct helper_request request = {bpf_load_runtimes, &kind, sizeof kind,
                                     helper_key(HELPER_KEY_KERNEL, BPF_PROG_LOAD),
                                     .deadline_ms = LIMIT_BPF_LOAD_MS};
    for (size_t i = 0; i < BPF_RUNTIME_FDS; i++)
      helper_fds_add(&request.fds, fcntl(source->fds.all[i], F_DUPFD_CLOEXEC, 0));
    source->tried_runtimes |= 1U << kind;
    if (helper_call_start(&source->call, &request, runtime_loaded) < 0)
      source->failed_runtimes |= 1U << kind;
  }
}

static void runtime_loaded(struct helper_call *call, int result, struct helper_data *answer) {
  struct bpf_source *source = CONTAINER_OF(call, struct bpf_source, call);
  if (result < 0)
    log_info("a runtime gets only native frames: %s", failure_text(result, answer));
  if (result < 0 || helper_fds_add(&source->fds, helper_fds_take(&answer->fds, 0)) < 0)
    source->failed_runtimes |= 1U << source->loading_runtime;
  load_next_runtime(source);
  source_wake(&source->base);
}

static int source_set_runtime_plan(struct sample_source *base, uint32_t pid,
                                   const struct runtime_plan *plan) {
  struct bpf_source *source = of_base(base);
  if (source->phase < PHASE_FOLLOWING || source->fds.count <= BPF_FD_PLANS)
    return -ENODEV;
  int fd = source->fds.all[BPF_FD_PLANS];
  if (!plan) {
    bpf_system_delete(fd, pid);
    return 0;
  }
  uint32_t bit = 1U << plan->kind;
  source->runtime_seen_ns = source->pass_ns;
  source->wanted_runtimes |= bit;
  load_next_runtime(source);
  int result =
      source->failed_runtimes & bit ? -EOPNOTSUPP : bpf_system_update(fd, pid, plan, BPF_ANY);
  bool is_loading = !(source->tried_runtimes & bit) || (helper_call_is_pending(&source->call) &&
                                                        source->loading_runtime == plan->kind);
  return result == 0 && is_loading ? -EINPROGRESS : result;
}

const struct source_type bpf_source = {
    .name = "bpf",
    .size = sizeof(struct bpf_source),
    .init = source_init,
    .open = source_open,
    .read = source_read,
    .stop = source_stop,
    .close = source_close,
    .set_runtime_plan = source_set_runtime_plan,
};
