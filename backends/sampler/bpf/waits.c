#include "backends/sampler/bpf/waits.h"

#include "base/clock.h"
#include "ebpf/system.h"
#include "loop/loop.h"
#include "profile/pipeline.h"
#include <errno.h>

// Limit: stacks taken for the totals of waits. Past it: each stands for more time.
#define LIMIT_BPF_DRAWN_WAITS_HZ 8000U
// Limit: the time for which one such stack stands, while the CPU budget allows. Past it: more
// stacks are taken.
#define LIMIT_BPF_DRAW_S 1U

enum {
  BACKGROUND_DRAWS_A_PERIOD = 5,
  // Reading a blocked thread costs several times as much as taking its stack when it resumes.
  OLD_MS = 200,
  BACKGROUND_OLD_MS = 2000,
  MOST_SCARCITY = 8,
  STARTING_S = 5, // for which a budget pays for reading the target's files
  BATCH_THREADS = 128,
};

// Shares of a CPU budget.
#define USE_THAT_THINS 0.7
#define USE_THAT_RESTORES 0.3

_Static_assert((int)STATE_RUNNABLE == sonde_ThreadState_THREAD_RUNNABLE &&
                   (int)STATE_STOPPED == sonde_ThreadState_THREAD_STOPPED &&
                   (int)CAUSE_THREAD == sonde_WaitCause_WAIT_CAUSE_THREAD &&
                   (int)CAUSE_TIMER == sonde_WaitCause_WAIT_CAUSE_TIMER,
               "the programs use the numbers of the wire");

static void set_draw(struct bpf_waits *waits, double periods) {
  struct wait_control *control = waits->control;
  uint64_t most = MAX(LIMIT_BPF_DRAW_S * NS_PER_S * waits->scarcity / control->period_ns, 1U);
  control->draw_periods = (uint64_t)MIN(MAX(periods + 0.5, 1.0), (double)most);
  control->draw_ns = control->draw_periods * control->period_ns;
  control->parts_a_ns = (UINT64_C(1) << DRAW_BITS) / control->draw_ns;
}

// Where a client waits, everything is kept unless the ring fills or a budget is tight.
static void set_intervals(struct bpf_waits *waits) {
  bool keeps_all = !waits->source->is_background && waits->scarcity == 1;
  waits->control->alike_interval_ns = NS_PER_S / LIMIT_BPF_ALIKE_WAITS_HZ * waits->scarcity;
  waits->control->any_interval_ns =
      keeps_all ? 0 : NS_PER_S / LIMIT_BPF_ANY_WAITS_HZ * waits->scarcity;
}

void bpf_waits_start(struct bpf_waits *waits, struct sample_source *source,
                     struct wait_control *control, int threads_fd, int64_t clock_offset_ns) {
  *waits = (struct bpf_waits){source,
                              control,
                              .threads_fd = threads_fd,
                              clock_offset_ns,
                              .drawn_since_ns = clock_now_ns(),
                              .scarcity = 1};
  control->agent_pid = (uint64_t)getpid();
  control->longer_than_ns = source->description.longer_than_ns;
  control->period_ns = source->description.period_ns;
  set_draw(waits, 1);
  set_intervals(waits);
  uint64_t start_ns = waits->drawn_since_ns - (uint64_t)clock_offset_ns;
  control->listed_ns = start_ns + 1;
  __atomic_store_n(&control->start_ns, start_ns, __ATOMIC_SEQ_CST);
}

void bpf_waits_free(struct bpf_waits *waits) {
  buffer_free(&waits->found);
}

void bpf_waits_count(struct bpf_waits *waits, const struct sample_header *header) {
  waits->drawn += header->wait.is_for_totals;
}

static void adapt(struct bpf_waits *waits, uint64_t now_ns) {
  const struct sample_source *source = waits->source;
  const struct throttle *throttle = source->throttle;
  double wanted_hz = source->is_background ? BACKGROUND_DRAWS_A_PERIOD * (double)throttle->hz
                                           : LIMIT_BPF_DRAWN_WAITS_HZ;
  wanted_hz = MIN(wanted_hz, LIMIT_BPF_DRAWN_WAITS_HZ) / waits->scarcity;
  uint64_t elapsed_ns = now_ns - waits->drawn_since_ns;
  if (elapsed_ns < NS_PER_S && (double)waits->drawn < wanted_hz)
    return;
  double excess = (double)waits->drawn / wanted_hz * NS_PER_S / (double)(elapsed_ns + 1);
  set_draw(waits, (double)waits->control->draw_periods * MAX(excess, 0.25));
  bool is_tight =
      throttle->own.used > USE_THAT_THINS || throttle->rest_until_ns > waits->drawn_since_ns;
  uint64_t age_ns = now_ns - (uint64_t)waits->clock_offset_ns - waits->control->start_ns;
  if (is_tight && age_ns > STARTING_S * NS_PER_S)
    waits->scarcity = MIN(2 * waits->scarcity, MOST_SCARCITY);
  else if (throttle->own.used < USE_THAT_RESTORES)
    waits->scarcity = MAX(waits->scarcity / 2, 1U);
  set_intervals(waits);
  waits->drawn = 0;
  waits->drawn_since_ns = now_ns;
}

// From here on the programs report the end of every wait that the listing can call old.
static void begin_listing(struct bpf_waits *waits, uint64_t now_ns) {
  const struct sample_source *source = waits->source;
  struct wait_control *control = waits->control;
  uint64_t age_ns = source->listing.age_ns
                        ?: MAX(control->draw_ns,
                               (source->is_background ? BACKGROUND_OLD_MS : OLD_MS) * NS_PER_MS);
  uint64_t kernel_ns = now_ns - (uint64_t)waits->clock_offset_ns;
  __atomic_store_n(&control->listed_ns, MAX(control->listed_ns, kernel_ns - MIN(kernel_ns, age_ns)),
                   __ATOMIC_SEQ_CST);
  waits->listing = LISTING_COPYING;
  waits->listing_ns = now_ns;
  waits->position = waits->yielded_bytes = 0;
  buffer_clear(&waits->found);
}

struct listed_thread {
  uint64_t since_ns; // 0 if it is in no old wait
  uint32_t pid, tid;
  bool is_preempted;
};

// Returns whether there are more.
static bool copy_batch(struct bpf_waits *waits) {
  uint64_t tasks[BATCH_THREADS];
  struct scheduled_thread threads[BATCH_THREADS];
  uint32_t count = BATCH_THREADS;
  int result = bpf_system_read_batch(waits->threads_fd, &waits->position, tasks, threads, &count);
  for (const struct scheduled_thread *thread = threads; thread < threads + count; thread++) {
    bool is_old = thread->since_ns && thread->since_ns < waits->control->listed_ns;
    struct listed_thread listed = {is_old ? thread->since_ns + (uint64_t)waits->clock_offset_ns : 0,
                                   thread->pid, thread->tid, thread->state == STATE_RUNNABLE};
    // One that has been woken is about to be reported.
    if (!is_old || !thread->woken_ns)
      buffer_append(&waits->found, &listed, sizeof listed);
  }
  return result == 0;
}

int bpf_waits_begin_pass(struct bpf_waits *waits) {
  const struct sample_source *source = waits->source;
  uint64_t now_ns = clock_now_ns();
  if (waits->listing == LISTING_IDLE && now_ns >= source->listing.due_ns &&
      source->listing.due_ns > source->listing.done_ns)
    begin_listing(waits, now_ns);
  while (waits->listing == LISTING_COPYING) {
    if (!copy_batch(waits))
      waits->listing = LISTING_COPIED;
    else if (loop_should_yield())
      return -EAGAIN;
  }
  return 0;
}

static uint64_t take_count(const uint64_t *shared, uint64_t *counted, uint64_t unit) {
  uint64_t count = (__atomic_load_n(shared, __ATOMIC_RELAXED) - *counted) / unit;
  *counted += count * unit;
  return count;
}

static void count_losses(struct bpf_waits *waits) {
  struct sample_source *source = waits->source;
  struct wait_control *control = waits->control, *counted = &waits->counted;
  uint64_t lost = take_count(&control->lost_ns, &counted->lost_ns, control->period_ns);
  source_lose(source, "ring_full", lost);
  source_warn(source, "records_lost", lost != 0);
  source_warn(source, "waits_lost", take_count(&control->lost, &counted->lost, 1));
  source_warn(source, "waits_thinned", take_count(&control->thinned, &counted->thinned, 1));
  source_warn(source, "switches_dropped",
              take_count(&control->unfollowed, &counted->unfollowed, 1));
}

int bpf_waits_end_pass(struct bpf_waits *waits) {
  struct sample_source *source = waits->source;
  while (waits->listing == LISTING_COPIED && waits->yielded_bytes < waits->found.size) {
    const struct listed_thread *listed = (const void *)(waits->found.data + waits->yielded_bytes);
    waits->yielded_bytes += sizeof *listed;
    source_yield_sideband(
        source, &(struct sideband){listed->since_ns ? SIDEBAND_OLD_WAIT : SIDEBAND_ACTIVE,
                                   listed->pid, listed->tid, listed->since_ns ?: waits->listing_ns,
                                   .is_preempted = listed->is_preempted});
    if (loop_should_yield())
      return -EAGAIN;
  }
  if (waits->listing == LISTING_COPIED)
    source->listing.done_ns = waits->listing_ns;
  waits->listing = LISTING_IDLE;
  count_losses(waits);
  uint64_t now_ns = clock_now_ns();
  adapt(waits, now_ns);
  return source->listing.due_ns > source->listing.done_ns && now_ns >= source->listing.due_ns
             ? -EAGAIN
             : 0;
}
