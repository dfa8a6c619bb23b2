#include "profile/wall.h"

#include "base/clock.h"
#include "base/table.h"
#include "loop/loop.h"
#include "process/thread_list.h"
#include "profile/measured_wait.h"

// Limit: looks for newly blocked threads. Past it: more waits share a stack.
#define LIMIT_WALL_LOOKS_HZ 1000U
// Limit: stacks of waits read. Past it: the oldest go first; others may be `[waiting]`.
#define LIMIT_WALL_READS_HZ 16000U
// Limit: a dump's wait for the stacks of threads that are still blocked. Past it: they have none.
#define LIMIT_WALL_HURRY_MS 2000U

enum {
  // How often the client hears that the open waits go on.
  BEAT_MS = 200,
  BACKGROUND_BEAT_MS = 1000,
  HURRIED_LOOK_MS = 5,
  LEAST_EXTRA_LOOK_MS = 25,
  // Of a helper's time. One that takes longer has been waiting.
  LONGEST_READ_US = 100,
};

struct wall {
  struct sample_source *source;
  const struct target *target;
  struct thread_list *threads;
  struct blocked_reader *reader;
  struct wall_clock clock;
  struct table waiters;
  struct list all;
  // A blocked waiter's stages, in order. While it is being read, it is in none.
  struct list unread, read, open;
  uint32_t own_pid, epoch;
  bool has_room, has_renewed;
  uint64_t look_ns, beat_ns, reads_left;
  uint64_t hurried_ns, held_ns; // the first is 0 unless a hurry is unanswered
};

struct wall *wall_new(struct sample_source *source, struct walker *walker,
                      struct profile_stream *stream) {
  struct wall *wall = calloc(1, sizeof *wall);
  if (!wall)
    return NULL;
  const struct target *target = wall->target = source->target;
  wall->source = source;
  uint64_t period_ns = source->description.period_ns;
  wall->clock = (struct wall_clock){
      source->tracker,
      stream,
      source->description.kernel_frames,
      source->measures_waits,
      period_ns,
      ((NS_PER_S / LIMIT_WALL_LOOKS_HZ - 1) / period_ns + 1) * period_ns,
      UINT64_MAX,
      UINT64_MAX,
  };
  long_waits_init(&wall->clock.long_waits, source, stream);
  struct list *lists[] = {&wall->all, &wall->unread, &wall->read, &wall->open};
  for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
    list_init(lists[i]);
  wall->own_pid = (uint32_t)getpid();
  wall->reader = blocked_reader_new(source->tracker, walker, stream, source->job);
  if (wall->reader && (target->kind == TARGET_TASKS || (wall->threads = thread_list_new(target))))
    return wall;
  wall_free(wall);
  return NULL;
}

void wall_free(struct wall *wall) {
  if (!wall)
    return;
  TABLE_FOR_EACH (entry, &wall->waiters)
    free(entry->value);
  table_free(&wall->waiters);
  long_waits_free(&wall->clock.long_waits);
  thread_list_free(wall->threads);
  blocked_reader_free(wall->reader);
  free(wall);
}

static struct waiter *first_of(const struct list *stage) {
  return list_is_empty(stage) ? NULL : CONTAINER_OF(stage->next, struct waiter, stage);
}

static void move_to(struct list *stage, struct waiter *waiter) {
  list_remove(&waiter->stage);
  list_append(stage, &waiter->stage);
}

static void begin_phase(struct wall *wall, struct waiter *waiter, enum waiter_phase phase,
                        uint64_t time_ns) {
  waiter_begin_phase(waiter, phase, time_ns);
  list_remove(&waiter->stage);
  if (waiter_may_be_blocked(waiter) && !waiter->is_kernel_thread && time_ns < wall->clock.stop_ns)
    list_append(&wall->unread, &waiter->stage);
}

static void remove_waiter(struct wall *wall, struct waiter *waiter) {
  waiter_finish(waiter);
  table_remove(&wall->waiters, waiter->tid);
  list_remove(&waiter->link);
  list_remove(&waiter->stage);
  free(waiter);
}

// NULL for a thread whose waits are not followed.
static struct waiter *waiter_for(struct wall *wall, uint32_t pid, uint32_t tid, uint64_t time_ns) {
  struct waiter *waiter = table_get(&wall->waiters, tid);
  if (LIKELY(waiter))
    return waiter;
  // A CPU's events also see its idle thread, and the last switches of one that has exited.
  if (!tid || tid > INT32_MAX || pid > INT32_MAX || pid == wall->own_pid)
    return NULL;
  const struct thread *thread = tracker_thread(wall->clock.tracker, pid, tid);
  if (thread && thread->has_exited)
    return NULL;
  waiter = wall->waiters.count < LIMIT_CAPTURE_THREADS ? malloc(sizeof *waiter) : NULL;
  if (!waiter || table_put(&wall->waiters, tid, waiter) < 0) {
    free(waiter);
    profile_stream_warn(wall->clock.stream, "switches_dropped", 1);
    return NULL;
  }
  waiter_init(waiter, &wall->clock, pid, tid);
  list_append(&wall->all, &waiter->link);
  begin_phase(wall, waiter, PHASE_UNKNOWN, time_ns);
  return waiter;
}

int wall_list_threads(struct wall *wall) {
  uint32_t pid, tid;
  enum listing_step step =
      wall->threads ? thread_list_next(wall->threads, &pid, &tid) : LISTING_END;
  if (step == LISTING_FOUND) {
    uint64_t owner = pid;
    if (owner || proc_status_number(tid, "Tgid", false, &owner) == 0)
      waiter_for(wall, (uint32_t)owner, tid, 0);
  }
  return step == LISTING_END ? 0 : -EAGAIN;
}

static void ask_for_listing(struct wall *wall, uint64_t due_ns, uint64_t age_ns) {
  wall->source->listing.due_ns = due_ns;
  wall->source->listing.age_ns = age_ns;
}

void wall_start(struct wall *wall) {
  wall->clock.start_ns = wall->clock.long_waits.start_ns = clock_now_ns();
  ask_for_listing(wall, wall->clock.start_ns, 0);
}

void wall_stop(struct wall *wall) {
  wall->clock.stop_ns = wall->clock.long_waits.stop_ns = clock_now_ns();
  ask_for_listing(wall, wall->clock.stop_ns, 1);
}

void wall_hurry(struct wall *wall) {
  if (wall->hurried_ns || wall->clock.stop_ns != UINT64_MAX)
    return;
  wall->hurried_ns = clock_now_ns();
  wall->held_ns = wall->source->complete_ns;
  ask_for_listing(wall, wall->hurried_ns, wall->clock.long_waits.longer_than_ns);
}

uint64_t wall_complete_ns(const struct wall *wall) {
  return wall->hurried_ns ? wall->held_ns : UINT64_MAX;
}

static void switched_in(struct wall *wall, struct waiter *waiter, uint64_t time_ns) {
  if (!waiter || waiter->phase == PHASE_RUNNING)
    return;
  if (wall->source->measures_waits) {
    measured_wait_forget(waiter);
    return;
  }
  waiter_end_as_off_cpu(waiter, time_ns);
  begin_phase(wall, waiter, PHASE_RUNNING, time_ns);
}

// The listing is older than the records that were read since, and the wait may have ended there.
static void found_in_old_wait(struct wall *wall, struct waiter *waiter,
                              const struct sideband *found) {
  if (!waiter || found->time_ns < waiter->since_ns ||
      (found->time_ns == waiter->since_ns && waiter->phase != PHASE_UNKNOWN))
    return;
  measured_wait_forget(waiter);
  begin_phase(wall, waiter, found->is_preempted ? PHASE_PREEMPTED : PHASE_BLOCKED, found->time_ns);
}

static void use_switch_stack(struct waiter *waiter) {
  if (waiter->phase == PHASE_BLOCKED)
    waiter->blocked =
        (struct blocked_sample){waiter->since_ns, waiter->since_ns, BLOCKED_WAITING,
                                sonde_ThreadState_THREAD_WAITING, waiter->switch_stack};
  waiter->switch_stack.epoch = 0;
}

static void switched_out(struct wall *wall, struct waiter *waiter, uint64_t time_ns,
                         bool is_preempted) {
  if (!waiter)
    return;
  waiter_end_as_running(waiter, time_ns);
  begin_phase(wall, waiter, is_preempted ? PHASE_PREEMPTED : PHASE_BLOCKED, time_ns);
  if (UNLIKELY(waiter->switch_stack.epoch))
    use_switch_stack(waiter);
}

static void forked(struct wall *wall, const struct sideband *fork) {
  struct waiter *waiter = table_get(&wall->waiters, fork->tid);
  if (waiter && waiter->pid != fork->pid)
    remove_waiter(wall, waiter);
  if (wall->target->kind == TARGET_TASKS &&
      (!wall->target->inherit || !table_get(&wall->waiters, fork->parent.tid)))
    return;
  waiter = waiter_for(wall, fork->pid, fork->tid, fork->time_ns);
  if (!waiter || waiter->phase != PHASE_UNKNOWN || waiter->wait.epoch)
    return;
  begin_phase(wall, waiter, wall->source->measures_waits ? PHASE_RUNNING : PHASE_PREEMPTED,
              fork->time_ns);
  waiter->knows_delay = true;
}

static void exited(struct wall *wall, struct waiter *waiter, uint64_t time_ns) {
  if (!waiter)
    return;
  if (!wall->source->measures_waits)
    waiter_end_as_running(waiter, time_ns);
  remove_waiter(wall, waiter);
}

// Any thread may have run in the gap, so each is read again.
static void switches_lost(struct wall *wall, uint64_t from_ns, uint64_t to_ns) {
  LIST_FOR_EACH (link, &wall->all) {
    struct waiter *waiter = CONTAINER_OF(link, struct waiter, link);
    waiter_cut_off(waiter, MAX(from_ns, waiter->since_ns));
    waiter_lose_time(waiter, to_ns);
    begin_phase(wall, waiter, PHASE_UNKNOWN, to_ns);
  }
}

void wall_add_sideband(struct wall *wall, const struct sideband *sideband) {
  uint32_t pid = sideband->pid, tid = sideband->tid;
  uint64_t time_ns = sideband->time_ns;
  switch (sideband->kind) {
  case SIDEBAND_THREAD:
    waiter_for(wall, pid, tid, time_ns);
    break;
  case SIDEBAND_OLD_WAIT:
    found_in_old_wait(wall, waiter_for(wall, pid, tid, time_ns), sideband);
    break;
  case SIDEBAND_ACTIVE:
    switched_in(wall, table_get(&wall->waiters, tid), time_ns);
    break;
  case SIDEBAND_EXEC:
  case SIDEBAND_SWITCH_IN:
    switched_in(wall, waiter_for(wall, pid, tid, time_ns), time_ns);
    break;
  case SIDEBAND_SWITCH_OUT:
    switched_out(wall, waiter_for(wall, pid, tid, time_ns), time_ns, sideband->is_preempted);
    break;
  case SIDEBAND_FORK:
    forked(wall, sideband);
    break;
  case SIDEBAND_EXIT:
    exited(wall, table_get(&wall->waiters, tid), time_ns);
    break;
  case SIDEBAND_SWITCHES_LOST:
    switches_lost(wall, sideband->lost_since_ns, time_ns);
    break;
  default:
    break;
  }
}

static void add_running(struct wall *wall, const struct sample_header *header) {
  struct waiter *waiter = waiter_for(wall, header->pid, header->tid, header->time_ns);
  if (!waiter)
    return;
  // A sample can overtake the record of the wait that has just ended.
  if (wall->source->measures_waits) {
    if (waiter->phase == PHASE_UNKNOWN)
      measured_wait_forget(waiter);
    return;
  }
  if (!wall->clock.samples_kernel && header->time_ns > wall->clock.start_ns)
    waiter->unsampled_ns -= (int64_t)header->running.weight;
  waiter_end_as_running(waiter, header->time_ns);
  begin_phase(wall, waiter, PHASE_RUNNING, header->time_ns);
}

static void add_wait(struct wall *wall, struct sample_header *header) {
  struct measured_wait *wait = &header->wait;
  struct waiter *waiter = waiter_for(wall, header->pid, header->tid,
                                     wait->began_earlier ? header->time_ns : wait->since_ns);
  if (waiter)
    measured_wait_end(waiter, header);
}

void wall_add_header(struct wall *wall, struct sample_header *header) {
  if (header->kind == SAMPLE_RUNNING)
    add_running(wall, header);
  else if (header->kind == SAMPLE_WAIT)
    add_wait(wall, header);
  else if (header->kind == SAMPLE_WAKER)
    long_waits_expect_waker(&wall->clock.long_waits, header);
}

bool wall_must_wait(const struct wall *wall, const struct sample_header *header) {
  return header->kind == SAMPLE_WAIT && long_waits_lack_waker(&wall->clock.long_waits, header);
}

// A kernel thread keeps its frames, having no others.
static struct stack without_kernel_frames(const struct stack *stack) {
  for (size_t i = 0; i < stack->count; i++) {
    const struct module *module = stack->frames[i].module;
    if (!module || module->kind != sonde_ModuleKind_MODULE_KERNEL)
      return (struct stack){stack->frames + i, stack->count - i, stack->truncation};
  }
  return *stack;
}

void wall_add_stack(struct wall *wall, const struct sample *sample) {
  if (sample->header.kind == SAMPLE_WAKER) {
    long_waits_add_waker(&wall->clock.long_waits, sample);
    return;
  }
  struct stack user = without_kernel_frames(&sample->stack);
  if (sample->header.kind == SAMPLE_WAIT) {
    measured_wait_send(&wall->clock, *sample, user);
    return;
  }
  struct waiter *waiter = table_get(&wall->waiters, sample->header.tid);
  if (!waiter || wall->source->measures_waits)
    return;
  if (sample->header.kind == SAMPLE_RUNNING)
    waiter_ran_in(waiter, profile_stream_hold(wall->clock.stream, &user));
  else if (user.count)
    waiter->switch_stack = profile_stream_hold(wall->clock.stream, &user);
  // A source may report a switch before its stack, or after.
  if (waiter->switch_stack.epoch && waiter->phase != PHASE_RUNNING)
    use_switch_stack(waiter);
}

int wall_take_readings(struct wall *wall) {
  uint32_t tid;
  struct blocked_sample sample;
  int result;
  while ((result = blocked_reader_take(wall->reader, &tid, &sample)) == 0) {
    wall->source->extra_cost_ns +=
        MIN(sample.end_ns - sample.start_ns, LONGEST_READ_US * NS_PER_US);
    struct waiter *waiter = table_get(&wall->waiters, tid);
    if (waiter && waiter_may_be_blocked(waiter) && sample.start_ns >= waiter->since_ns &&
        !waiter->wait.epoch) {
      waiter->blocked = sample;
      waiter->is_kernel_thread = sample.kind == BLOCKED_KERNEL_THREAD;
      move_to(&wall->read, waiter);
    }
    if (loop_should_yield())
      return -EAGAIN;
  }
  return result;
}

// Asks for the stacks of the oldest waits. Those of a process that is already being read are
// passed over, so that one that is stuck holds up no other. False if the loop needs a turn.
static bool ask_for_stacks(struct wall *wall) {
  bool is_done = true;
  LIST_FOR_EACH (link, &wall->unread) {
    struct waiter *waiter = CONTAINER_OF(link, struct waiter, stage);
    if (!wall->reads_left || !is_done)
      break;
    if (!blocked_reader_add(wall->reader, waiter->pid, waiter->tid))
      continue;
    list_remove(link);
    wall->reads_left -= waiter->phase == PHASE_BLOCKED;
    if (!waiter->knows_delay)
      waiter_read_delay(waiter);
    is_done = !loop_should_yield();
  }
  blocked_reader_submit(wall->reader);
  return is_done;
}

// When the stream starts over, the client forgets the open waits and their stacks.
static void follow_epoch(struct wall *wall) {
  uint32_t epoch = profile_stream_epoch(wall->clock.stream);
  for (struct waiter *waiter; epoch != wall->epoch && (waiter = first_of(&wall->open));) {
    waiter_close_wait(waiter);
    move_to(&wall->unread, waiter);
  }
  wall->epoch = epoch;
}

// Tells the client of the oldest wait that was read, if it has lasted. False if there is none.
static bool open_next(struct wall *wall, uint64_t known_ns) {
  struct waiter *waiter = first_of(&wall->read);
  if (!waiter || waiter->blocked.end_ns >= known_ns)
    return false;
  if (waiter->blocked.kind == BLOCKED_GONE) {
    remove_waiter(wall, waiter);
    return true;
  }
  if (waiter->blocked.kind != BLOCKED_WAITING) {
    list_remove(&waiter->stage);
    return true;
  }
  if (waiter->paid_tick >= wall->clock.tick)
    return false;
  // Its stack was read while the client had no room for it, or before the stream started over.
  follow_epoch(wall);
  if (waiter->blocked.stack.epoch != wall->epoch) {
    move_to(&wall->unread, waiter);
    return true;
  }
  int result = waiter_open_wait(waiter);
  if (result != -ENOBUFS)
    move_to(result == 0 ? &wall->open : &wall->read, waiter);
  // Each segment of a history then shows the waits that began in earlier ones.
  if (result == 0 && wall->source->is_background)
    waiter_send_unfinished(waiter, known_ns);
  return result != -ENOBUFS;
}

// False if the client has no room; the time is then counted later.
static bool beat(struct wall *wall, uint64_t known_ns) {
  struct wall_clock *clock = &wall->clock;
  uint64_t tick = MAX(wall_clock_ticks(clock, known_ns), clock->tick);
  if (!profile_stream_extend_waits(clock->stream, tick - clock->tick, clock->period_ns,
                                   wall_clock_period_end_ns(clock, clock->tick)))
    return false;
  clock->tick = tick;
  return true;
}

// Whether each wait that was long at the hurry has been read.
static bool can_answer_hurry(const struct wall *wall, uint64_t known_ns) {
  if (!wall->hurried_ns || known_ns < wall->hurried_ns)
    return false;
  if (known_ns >= wall->hurried_ns + LIMIT_WALL_HURRY_MS * NS_PER_MS)
    return true;
  LIST_FOR_EACH (link, &wall->all)
    if (waiter_lacks_reading(CONTAINER_OF(link, struct waiter, link), wall->hurried_ns, known_ns,
                             wall->epoch))
      return false;
  return true;
}

static void answer_hurry(struct wall *wall, uint64_t known_ns) {
  LIST_FOR_EACH (link, &wall->all)
    waiter_send_unfinished(CONTAINER_OF(link, struct waiter, link), known_ns);
  wall->hurried_ns = 0;
}

// Returns when the source should next be read.
static uint64_t plan_listing(struct wall *wall) {
  const struct sample_source *source = wall->source;
  uint64_t pause_ms = wall->hurried_ns        ? HURRIED_LOOK_MS
                      : source->is_background ? BACKGROUND_BEAT_MS
                                              : BEAT_MS;
  if (source->listing.done_ns >= source->listing.due_ns)
    ask_for_listing(wall, source->listing.done_ns + pause_ms * NS_PER_MS, 0);
  return source->is_background && !wall->hurried_ns ? UINT64_MAX : source->listing.due_ns;
}

uint64_t wall_look(struct wall *wall, uint64_t known_ns) {
  struct wall_clock *clock = &wall->clock;
  follow_epoch(wall);
  if (wall->source->measures_waits) {
    // Only a listing shows that a thread has not run.
    known_ns = MIN(known_ns, wall->source->listing.done_ns);
    wall->reads_left = UINT64_MAX;
  } else if (known_ns >= wall->look_ns) {
    uint64_t stride = clock->look_period_ns / clock->period_ns;
    wall->look_ns =
        wall_clock_tick_time_ns(clock, (wall_clock_ticks(clock, known_ns) / stride + 1) * stride);
    // At a recorder's low rate, most long waits would pass between two ticks.
    uint64_t pause_ns = MAX(clock->long_waits.longer_than_ns, LEAST_EXTRA_LOOK_MS * NS_PER_MS);
    wall->look_ns = MIN(wall->look_ns, known_ns + pause_ns);
    wall->reads_left = clock->look_period_ns / (NS_PER_S / LIMIT_WALL_READS_HZ);
    clock->delay_reads_left = wall->reads_left;
  }
  bool can_answer = can_answer_hurry(wall, known_ns);
  if (known_ns >= wall->beat_ns || can_answer) {
    wall->beat_ns = known_ns + BEAT_MS * NS_PER_MS;
    wall->has_room = beat(wall, known_ns);
  }
  while (wall->has_room && open_next(wall, known_ns))
    if (loop_should_yield())
      return 0;
  if (can_answer)
    answer_hurry(wall, known_ns);
  if (!ask_for_stacks(wall))
    return 0;
  // An answer wakes the capture, which must not then read the waits that began meanwhile.
  if (list_is_empty(&wall->unread))
    wall->reads_left = 0;
  return wall->source->measures_waits ? plan_listing(wall) : wall->look_ns;
}

// Where the stream starts over more often than threads are listed, a stack is forgotten each time
// before it can be used. So at the end such waits are read once more.
static void renew_readings(struct wall *wall) {
  wall->has_renewed = true;
  follow_epoch(wall);
  LIST_FOR_EACH (link, &wall->read) {
    struct waiter *waiter = CONTAINER_OF(link, struct waiter, stage);
    if (waiter->blocked.kind == BLOCKED_WAITING && waiter->blocked.stack.epoch != wall->epoch)
      move_to(&wall->unread, waiter);
  }
}

int wall_read_rest(struct wall *wall) {
  wall->reads_left = wall->clock.delay_reads_left = UINT64_MAX;
  if ((wall->source->measures_waits && wall->source->listing.done_ns < wall->clock.stop_ns) ||
      wall_take_readings(wall) == -EAGAIN)
    return -EAGAIN;
  if (!wall->has_renewed)
    renew_readings(wall);
  if (!ask_for_stacks(wall))
    return -EAGAIN;
  int result = wall_take_readings(wall);
  if (result != -ENODATA || !list_is_empty(&wall->unread))
    return result != -ENODATA ? result : -EAGAIN;
  ask_for_listing(wall, clock_now_ns(), 0);
  return 0;
}

bool wall_settle_next(struct wall *wall) {
  if (list_is_empty(&wall->all))
    return false;
  struct waiter *waiter = CONTAINER_OF(wall->all.next, struct waiter, link);
  struct proc_stat stat;
  // A thread that execs takes its process's id, and its own ends without a record.
  if (waiter->phase == PHASE_RUNNING && !wall->clock.samples_kernel &&
      proc_thread_stat_read(waiter->pid, waiter->tid, &stat) == 0)
    waiter_end_as_running(waiter, wall->clock.stop_ns);
  waiter_cut_off(waiter, UINT64_MAX);
  remove_waiter(wall, waiter);
  return true;
}
