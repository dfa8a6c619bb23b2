#include "backends/sampler/wall.h"

#include "backends/sampler/sighting.h"
#include "base/clock.h"
#include "base/table.h"
#include "loop/loop.h"
#include "process/roster.h"
#include <errno.h>

// Limit: looks for newly blocked threads. Past it: more waits share a stack.
#define LIMIT_WALL_LOOKS_HZ 1000U
// Limit: stacks of waits read. Past it: the oldest go first; others may be `[waiting]`.
#define LIMIT_WALL_READS_HZ 16000U
// Limit: a thread's time that awaits a stack. Past it: it is sent without a new one.
#define LIMIT_WALL_OWED_MS 250U

enum {
  // Waits of under 256 us, under 1 ms, and so on up to 256 ms. Shorter ones cannot be told apart:
  // those that are read are mostly those that the agent's own work made longer.
  LENGTH_CLASSES = 6,
  SHORTEST_CLASS_US = 256,
  // How often the client hears that the open waits go on.
  BEAT_MS = 200,
  // A CPU's clock can be this far from its next sample without having missed one.
  UNSAMPLED_SLACK_PERIODS = 2,
};

// Samples whose own stack was not read. They go to the next stack that is read in the same kind of
// wait on the same thread, which is a fair draw from the same waits.
struct debt {
  uint64_t count;
  struct held_stack last_stack;
  sonde_ThreadState last_state;
};

struct waiter {
  struct list link;  // in the wall's `all`
  struct list stage; // in its `unread`, `read` or `open`, unless it is known not to be blocked
  uint32_t pid, tid;
  enum {
    PHASE_UNKNOWN,
    PHASE_RUNNING,
    PHASE_PREEMPTED,
    PHASE_BLOCKED
  } phase;
  bool is_kernel_thread;
  uint64_t since_ns;
  uint64_t paid_tick; // this phase has been counted up to here, or the wall's `tick` if it is open
  int64_t unsampled_ns;
  struct sighting sighting;
  struct held_stack switch_stack; // for the switch whose record comes next
  struct profile_wait wait;
  struct debt runnable, blocked[LENGTH_CLASSES];
};

struct wall {
  const struct target *target;
  struct roster *roster;
  struct table waiters;
  struct list all, unread, read, open;
  uint32_t own_pid, epoch;
  bool samples_kernel, has_room;
  uint64_t period_ns, look_period_ns, start_ns, stop_ns;
  uint64_t tick; // up to which the open waits have been counted
  uint64_t look_ns, beat_ns, reads_left;
  struct lookout lookout;
};

struct wall *wall_new(const struct target *target, struct tracker *tracker, struct walker *walker,
                      struct profile_stream *stream, const sonde_ProfileStarted *description) {
  struct wall *wall = calloc(1, sizeof *wall);
  if (!wall || (target->kind != TARGET_TASKS && !(wall->roster = roster_new(target)))) {
    free(wall);
    return NULL;
  }
  wall->target = target;
  wall->lookout.tracker = tracker;
  wall->lookout.walker = walker;
  wall->lookout.stream = stream;
  list_init(&wall->all);
  list_init(&wall->unread);
  list_init(&wall->read);
  list_init(&wall->open);
  wall->own_pid = (uint32_t)getpid();
  wall->samples_kernel = description->kernel_frames;
  wall->period_ns = description->period_ns;
  wall->look_period_ns =
      ((NS_PER_S / LIMIT_WALL_LOOKS_HZ - 1) / wall->period_ns + 1) * wall->period_ns;
  wall->start_ns = wall->stop_ns = UINT64_MAX;
  return wall;
}

void wall_free(struct wall *wall) {
  if (!wall)
    return;
  TABLE_FOR_EACH (entry, &wall->waiters)
    free(entry->value);
  table_free(&wall->waiters);
  roster_free(wall->roster);
  free(wall);
}

static uint64_t elapsed_ns(const struct wall *wall, uint64_t time_ns) {
  return time_ns > wall->start_ns ? MIN(time_ns, wall->stop_ns) - wall->start_ns : 0;
}

static uint64_t tick_at(const struct wall *wall, uint64_t time_ns) {
  return elapsed_ns(wall, time_ns) / wall->period_ns;
}

static struct waiter *first_of(const struct list *stage) {
  return list_is_empty(stage) ? NULL : CONTAINER_OF(stage->next, struct waiter, stage);
}

static void move_to(struct list *stage, struct waiter *waiter) {
  list_remove(&waiter->stage);
  list_append(stage, &waiter->stage);
}

static void close_wait(struct wall *wall, struct waiter *waiter) {
  if (!waiter->wait.epoch)
    return;
  profile_stream_close_wait(wall->lookout.stream, &waiter->wait);
  waiter->paid_tick = wall->tick;
}

// The ticks of the present phase up to `time_ns`, which the caller must account for.
static uint64_t take_ticks(struct wall *wall, struct waiter *waiter, uint64_t time_ns) {
  close_wait(wall, waiter);
  uint64_t tick = MAX(tick_at(wall, time_ns), waiter->paid_tick), count = tick - waiter->paid_tick;
  waiter->paid_tick = tick;
  return waiter->is_kernel_thread ? 0 : count;
}

static void pay(struct wall *wall, const struct waiter *waiter, struct held_stack stack,
                sonde_ThreadState state, uint64_t count) {
  if (!count)
    return;
  struct thread *thread = tracker_thread(wall->lookout.tracker, waiter->pid, waiter->tid);
  if (thread)
    profile_stream_add_span(wall->lookout.stream, thread,
                            &(struct profile_span){stack, state, count, wall->period_ns});
  else
    profile_stream_lose(wall->lookout.stream, "no_memory", count);
}

static void debt_pay(struct wall *wall, const struct waiter *waiter, struct debt *debt) {
  pay(wall, waiter, debt->last_stack, debt->last_state, debt->count);
  debt->count = 0;
}

// A stack stands in for a bounded time only: the thread may have gone on to other work.
static void debt_add(struct wall *wall, const struct waiter *waiter, struct debt *debt,
                     uint64_t count) {
  debt->count += count;
  if (debt->count * wall->period_ns < LIMIT_WALL_OWED_MS * NS_PER_MS)
    return;
  debt_pay(wall, waiter, debt);
  debt->last_stack = (struct held_stack){0};
  if (debt != &waiter->runnable)
    debt->last_state = sonde_ThreadState_THREAD_WAITING;
}

// NULL for a wait whose start is unknown, or that was long enough to be seen. If such a one was
// missed, the agent was kept from its work, and those that it did see are no fair draw.
static struct debt *debt_of_length(const struct wall *wall, struct waiter *waiter,
                                   uint64_t end_ns) {
  if (waiter->phase != PHASE_BLOCKED || end_ns >= waiter->since_ns + wall->look_period_ns)
    return NULL;
  uint64_t below_ns = SHORTEST_CLASS_US * NS_PER_US;
  for (size_t i = 0; i < LENGTH_CLASSES; i++, below_ns *= 4)
    if (end_ns < waiter->since_ns + below_ns)
      return &waiter->blocked[i];
  return NULL;
}

// The thread had not run again before `woken_ns`.
static void end_wait(struct wall *wall, struct waiter *waiter, uint64_t woken_ns) {
  const struct sighting *sighting = &waiter->sighting;
  uint64_t count = take_ticks(wall, waiter, woken_ns);
  // It may have been meant for an earlier wait, and have come late.
  bool is_seen =
      sighting->end_ns && sighting->start_ns >= waiter->since_ns && sighting->end_ns < woken_ns;
  // One that was seen awake had only a CPU left to wait for.
  bool was_awake = is_seen && sighting->kind == SIGHTING_NOT_BLOCKED;
  struct debt *debt = debt_of_length(wall, waiter, was_awake ? sighting->end_ns : woken_ns);
  if (is_seen && sighting->kind == SIGHTING_BLOCKED) {
    if (debt) {
      count += debt->count;
      *debt = (struct debt){0, sighting->stack, sighting->state};
    }
    pay(wall, waiter, sighting->stack, sighting->state, count);
  } else if (was_awake && waiter->phase == PHASE_UNKNOWN) {
    debt_add(wall, waiter, &waiter->runnable, count);
  } else if (is_seen && sighting->kind == SIGHTING_GONE) {
    return;
  } else if (debt) {
    debt_add(wall, waiter, debt, count);
  } else {
    pay(wall, waiter, (struct held_stack){0}, sonde_ThreadState_THREAD_WAITING, count);
  }
}

// The CPU clock's samples account for a running thread, but for an ordinary user it takes none in
// the kernel. That time is what is left over.
static void end_run(struct wall *wall, struct waiter *waiter, uint64_t time_ns) {
  if (wall->samples_kernel || time_ns <= waiter->since_ns)
    return;
  waiter->unsampled_ns += (int64_t)(elapsed_ns(wall, time_ns) - elapsed_ns(wall, waiter->since_ns));
  int64_t count = waiter->unsampled_ns / (int64_t)wall->period_ns - UNSAMPLED_SLACK_PERIODS;
  if (count <= 0)
    return;
  waiter->unsampled_ns -= count * (int64_t)wall->period_ns;
  pay(wall, waiter, (struct held_stack){0}, sonde_ThreadState_THREAD_IN_KERNEL, (uint64_t)count);
}

// For a record that only a running thread can give. If it was thought to be off its CPU, the
// record of its return was lost.
static void end_as_running(struct wall *wall, struct waiter *waiter, uint64_t time_ns) {
  if (waiter->phase == PHASE_RUNNING || (waiter->phase == PHASE_UNKNOWN && !waiter->wait.epoch))
    end_run(wall, waiter, time_ns);
  else
    profile_stream_lose(wall->lookout.stream, "ring_full", take_ticks(wall, waiter, time_ns));
}

static void end_as_off_cpu(struct wall *wall, struct waiter *waiter, uint64_t time_ns) {
  if (waiter->phase == PHASE_PREEMPTED)
    debt_add(wall, waiter, &waiter->runnable, take_ticks(wall, waiter, time_ns));
  else if (waiter->phase != PHASE_RUNNING)
    end_wait(wall, waiter, time_ns);
}

static void begin_phase(struct wall *wall, struct waiter *waiter, unsigned phase,
                        uint64_t time_ns) {
  waiter->phase = phase;
  waiter->since_ns = time_ns;
  waiter->paid_tick = MAX(waiter->paid_tick, tick_at(wall, time_ns));
  list_remove(&waiter->stage);
  if ((phase == PHASE_BLOCKED || phase == PHASE_UNKNOWN) && !waiter->is_kernel_thread &&
      time_ns < wall->stop_ns)
    list_append(&wall->unread, &waiter->stage);
}

static void waiter_end(struct wall *wall, struct waiter *waiter) {
  close_wait(wall, waiter);
  debt_pay(wall, waiter, &waiter->runnable);
  for (size_t i = 0; i < LENGTH_CLASSES; i++)
    debt_pay(wall, waiter, &waiter->blocked[i]);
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
  const struct thread *thread = tracker_thread(wall->lookout.tracker, pid, tid);
  if (thread && thread->has_exited)
    return NULL;
  waiter = wall->waiters.count < LIMIT_CAPTURE_THREADS ? calloc(1, sizeof *waiter) : NULL;
  if (!waiter || table_put(&wall->waiters, tid, waiter) < 0) {
    free(waiter);
    profile_stream_trouble(wall->lookout.stream, "switches_dropped", 1);
    return NULL;
  }
  waiter->pid = pid;
  waiter->tid = tid;
  waiter->runnable.last_state = sonde_ThreadState_THREAD_RUNNABLE;
  for (size_t i = 0; i < LENGTH_CLASSES; i++)
    waiter->blocked[i].last_state = sonde_ThreadState_THREAD_WAITING;
  list_append(&wall->all, &waiter->link);
  begin_phase(wall, waiter, PHASE_UNKNOWN, time_ns);
  return waiter;
}

void wall_add_thread(struct wall *wall, uint32_t pid, uint32_t tid) {
  waiter_for(wall, pid, tid, 0);
}

int wall_list_threads(struct wall *wall) {
  uint32_t pid, tid;
  enum roster_step step = wall->roster ? roster_next(wall->roster, &pid, &tid) : ROSTER_END;
  if (step == ROSTER_THREAD) {
    uint64_t owner = pid;
    if (owner || proc_status_number(tid, "Tgid", false, &owner) == 0)
      wall_add_thread(wall, (uint32_t)owner, tid);
  }
  return step == ROSTER_END ? 0 : -EAGAIN;
}

void wall_start(struct wall *wall) {
  wall->start_ns = clock_now_ns();
}

void wall_stop(struct wall *wall) {
  wall->stop_ns = clock_now_ns();
}

void wall_switched_in(struct wall *wall, uint32_t pid, uint32_t tid, uint64_t time_ns) {
  struct waiter *waiter = waiter_for(wall, pid, tid, time_ns);
  if (!waiter || waiter->phase == PHASE_RUNNING)
    return;
  end_as_off_cpu(wall, waiter, time_ns);
  begin_phase(wall, waiter, PHASE_RUNNING, time_ns);
}

void wall_switched_out(struct wall *wall, uint32_t pid, uint32_t tid, uint64_t time_ns,
                       bool is_preempted) {
  struct waiter *waiter = waiter_for(wall, pid, tid, time_ns);
  if (!waiter)
    return;
  end_as_running(wall, waiter, time_ns);
  begin_phase(wall, waiter, is_preempted ? PHASE_PREEMPTED : PHASE_BLOCKED, time_ns);
  if (UNLIKELY(waiter->switch_stack.epoch) && !is_preempted)
    waiter->sighting = (struct sighting){time_ns, time_ns, SIGHTING_BLOCKED,
                                         sonde_ThreadState_THREAD_WAITING, waiter->switch_stack};
  waiter->switch_stack.epoch = 0;
}

void wall_switch_sampled(struct wall *wall, uint32_t tid, const struct stack *stack) {
  struct waiter *waiter = table_get(&wall->waiters, tid);
  if (waiter && stack->count)
    waiter->switch_stack = profile_stream_hold(wall->lookout.stream, stack);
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

// A preempted thread goes on where it was, so its next sample stands for the time that it waited.
void wall_sampled(struct wall *wall, uint32_t pid, uint32_t tid, uint64_t time_ns,
                  const struct stack *stack) {
  struct waiter *waiter = waiter_for(wall, pid, tid, time_ns);
  if (!waiter)
    return;
  if (!wall->samples_kernel && time_ns > wall->start_ns)
    waiter->unsampled_ns -= (int64_t)wall->period_ns;
  end_as_running(wall, waiter, time_ns);
  begin_phase(wall, waiter, PHASE_RUNNING, time_ns);
  if (stack) {
    struct stack user = without_kernel_frames(stack);
    waiter->runnable.last_stack = profile_stream_hold(wall->lookout.stream, &user);
    debt_pay(wall, waiter, &waiter->runnable);
  }
}

void wall_forked(struct wall *wall, uint32_t parent_tid, uint32_t pid, uint32_t tid,
                 uint64_t time_ns) {
  struct waiter *waiter = table_get(&wall->waiters, tid);
  if (waiter && waiter->pid != pid)
    waiter_end(wall, waiter);
  if (wall->target->kind == TARGET_TASKS &&
      (!wall->target->inherit || !table_get(&wall->waiters, parent_tid)))
    return;
  waiter = waiter_for(wall, pid, tid, time_ns);
  if (waiter && waiter->phase == PHASE_UNKNOWN && !waiter->wait.epoch)
    begin_phase(wall, waiter, PHASE_PREEMPTED, time_ns);
}

void wall_exited(struct wall *wall, uint32_t tid, uint64_t time_ns) {
  struct waiter *waiter = table_get(&wall->waiters, tid);
  if (!waiter)
    return;
  end_as_running(wall, waiter, time_ns);
  waiter_end(wall, waiter);
}

// Any thread may have run in the gap, so each is read again.
void wall_lost_records(struct wall *wall, uint64_t from_ns, uint64_t to_ns) {
  LIST_FOR_EACH (link, &wall->all) {
    struct waiter *waiter = CONTAINER_OF(link, struct waiter, link);
    end_as_off_cpu(wall, waiter, MAX(from_ns, waiter->since_ns));
    profile_stream_lose(wall->lookout.stream, "ring_full", take_ticks(wall, waiter, to_ns));
    begin_phase(wall, waiter, PHASE_UNKNOWN, to_ns);
  }
}

bool wall_read_next(struct wall *wall) {
  struct waiter *waiter = first_of(&wall->unread);
  if (waiter && sighting_take(&wall->lookout, waiter->pid, waiter->tid, &waiter->sighting) == 0) {
    waiter->is_kernel_thread = waiter->sighting.kind == SIGHTING_KERNEL_THREAD;
    wall->reads_left -= waiter->phase == PHASE_BLOCKED && wall->reads_left;
    move_to(&wall->read, waiter);
  }
  return waiter != NULL;
}

// When the stream starts over, the client forgets the open waits and their stacks.
static void follow_epoch(struct wall *wall) {
  uint32_t epoch = profile_stream_epoch(wall->lookout.stream);
  for (struct waiter *waiter; epoch != wall->epoch && (waiter = first_of(&wall->open));) {
    close_wait(wall, waiter);
    move_to(&wall->unread, waiter);
  }
  wall->epoch = epoch;
}

// Tells the client of the oldest wait that was read, if it has lasted. False if there is none.
static bool open_next(struct wall *wall, uint64_t known_ns) {
  struct waiter *waiter = first_of(&wall->read);
  if (!waiter || waiter->sighting.end_ns >= known_ns)
    return false;
  const struct sighting *sighting = &waiter->sighting;
  if (sighting->kind == SIGHTING_GONE) {
    waiter_end(wall, waiter);
    return true;
  }
  if (sighting->kind != SIGHTING_BLOCKED) {
    list_remove(&waiter->stage);
    return true;
  }
  if (waiter->paid_tick >= wall->tick)
    return false;
  // Its stack was read while the client had no room for it, or before the stream started over.
  follow_epoch(wall);
  if (sighting->stack.epoch != wall->epoch) {
    move_to(&wall->unread, waiter);
    return true;
  }
  struct thread *thread = tracker_thread(wall->lookout.tracker, waiter->pid, waiter->tid);
  struct profile_span span = {sighting->stack, sighting->state, wall->tick - waiter->paid_tick,
                              wall->period_ns};
  if (!thread || !profile_stream_open_wait(wall->lookout.stream, thread, &span, &waiter->wait))
    return false;
  move_to(&wall->open, waiter);
  return true;
}

// False if the client has no room; the time is then counted later.
static bool beat(struct wall *wall, uint64_t known_ns) {
  uint64_t tick = MAX(tick_at(wall, known_ns), wall->tick);
  if (!profile_stream_extend_waits(wall->lookout.stream, tick - wall->tick, wall->period_ns))
    return false;
  wall->tick = tick;
  return true;
}

uint64_t wall_look(struct wall *wall, uint64_t known_ns) {
  follow_epoch(wall);
  if (known_ns >= wall->look_ns) {
    uint64_t after_ns = elapsed_ns(wall, known_ns);
    wall->look_ns = wall->start_ns + (after_ns / wall->look_period_ns + 1) * wall->look_period_ns;
    wall->reads_left = wall->look_period_ns / (NS_PER_S / LIMIT_WALL_READS_HZ);
  }
  if (known_ns >= wall->beat_ns) {
    wall->beat_ns = known_ns + BEAT_MS * NS_PER_MS;
    wall->has_room = beat(wall, known_ns);
  }
  while ((wall->has_room && open_next(wall, known_ns)) ||
         (wall->reads_left && wall_read_next(wall)))
    if (loop_should_yield())
      return 0;
  return wall->look_ns;
}

bool wall_settle_next(struct wall *wall) {
  if (list_is_empty(&wall->all))
    return false;
  struct waiter *waiter = CONTAINER_OF(wall->all.next, struct waiter, link);
  struct proc_stat stat;
  // A thread that execs takes its process's id, and its own ends without a record.
  if (waiter->phase == PHASE_RUNNING && !wall->samples_kernel &&
      proc_thread_stat_read(waiter->pid, waiter->tid, &stat) == 0)
    end_run(wall, waiter, wall->stop_ns);
  end_as_off_cpu(wall, waiter, UINT64_MAX);
  waiter_end(wall, waiter);
  return true;
}
