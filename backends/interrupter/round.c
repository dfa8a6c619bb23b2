#include "backends/interrupter/round.h"

#include "backends/interrupter/idle_watch.h"
#include "base/table.h"
#include "base/text.h"
#include "process/thread_list.h"
#include "profile/pipeline.h"

struct listed_thread {
  struct list link; // least recently listed first
  uint32_t pid, tid;
  uint64_t round;
  struct idle_watch idle;
};

struct rounds {
  struct sample_source *source;
  struct samples *samples;
  struct thread_list *listing;
  struct table by_tid;
  struct list threads;
  uint64_t round;
  bool is_sweeping;
  struct listed_thread *unfinished; // its visit gave way to the loop
  uint32_t own_pid;
};

struct rounds *rounds_new(struct sample_source *source, struct samples *samples) {
  struct rounds *rounds = calloc(1, sizeof *rounds);
  if (!rounds || !(rounds->listing = thread_list_new(source->target))) {
    free(rounds);
    return NULL;
  }
  rounds->source = source;
  rounds->samples = samples;
  rounds->own_pid = (uint32_t)getpid();
  list_init(&rounds->threads);
  return rounds;
}

static void listed_free(struct listed_thread *listed) {
  idle_watch_end(&listed->idle);
  free(listed);
}

void rounds_free(struct rounds *rounds) {
  if (!rounds)
    return;
  TABLE_FOR_EACH (entry, &rounds->by_tid)
    listed_free(entry->value);
  table_free(&rounds->by_tid);
  thread_list_free(rounds->listing);
  free(rounds);
}

static void mark_listed(struct rounds *rounds, struct listed_thread *listed) {
  listed->round = rounds->round;
  list_remove(&listed->link);
  list_append(&rounds->threads, &listed->link);
}

static void forget(struct rounds *rounds, struct listed_thread *listed) {
  tracker_exit(rounds->source->tracker, listed->tid);
  target_thread_exited(rounds->source->target, listed->tid);
  table_remove(&rounds->by_tid, listed->tid);
  list_remove(&listed->link);
  listed_free(listed);
}

// NULL for a thread that is gone, or is not to be followed.
static struct listed_thread *find_or_add(struct rounds *rounds, uint32_t pid, uint32_t tid) {
  const struct target *target = rounds->source->target;
  struct listed_thread *listed = table_get(&rounds->by_tid, tid);
  if (listed) {
    listed->pid = pid ? pid : listed->pid;
    return listed;
  }
  uint64_t owner = pid;
  if (rounds->round && target->kind == TARGET_TASKS && !target->inherit)
    return NULL;
  if (!pid && proc_status_number(tid, "Tgid", false, &owner) < 0) {
    target_thread_exited(rounds->source->target, tid);
    return NULL;
  }
  listed = rounds->by_tid.count < LIMIT_CAPTURE_THREADS ? calloc(1, sizeof *listed) : NULL;
  if (!listed || table_put(&rounds->by_tid, tid, listed) < 0) {
    free(listed);
    source_warn(rounds->source, "threads_dropped", 1);
    return NULL;
  }
  *listed = (struct listed_thread){.pid = (uint32_t)owner, .tid = tid, .idle = IDLE_WATCH_NONE};
  return listed;
}

// The agent and its helpers, which pass through the name "exe" as they start, but not the
// JIT executor, which runs a client's code. Also any other agent's tracer: two that stopped each
// other at once would both stay stopped.
static bool is_ours(const struct rounds *rounds, uint32_t pid, const struct proc_stat *stat) {
  return pid == rounds->own_pid || strcmp(stat->comm, SNAPSHOT_TRACER_NAME) == 0 ||
         (stat->parent_pid == rounds->own_pid && strcmp(stat->comm, "sonde-executor") != 0 &&
          (text_starts_with(stat->comm, "sonde") || strcmp(stat->comm, "exe") == 0));
}

static bool is_wanted(const struct rounds *rounds, uint32_t pid, const struct proc_stat *stat) {
  const struct target *target = rounds->source->target;
  if (stat->state != 'R' || stat->is_kernel_thread || is_ours(rounds, pid, stat) ||
      stat->last_cpu >= LIMIT_CPUS || !cpu_list_has(&target->cpus, stat->last_cpu))
    return false;
  // A set-user-id program that is traced during its exec runs without its privileges.
  for (size_t i = 0; target->at_exec && i < target->process_count; i++)
    if (target->processes[i].pid == pid && !stat->has_execed && stat->threads == 1)
      return false;
  return true;
}

static void visit(struct rounds *rounds, struct listed_thread *listed) {
  struct tracker *tracker = rounds->source->tracker;
  struct proc_stat stat;
  rounds->unfinished = NULL;
  if (idle_watch_holds(&listed->idle)) {
    mark_listed(rounds, listed);
    return;
  }
  int result = proc_thread_stat_read(listed->pid, listed->tid, &stat);
  if (proc_is_gone(result) ||
      (result == 0 && stat.state == 'Z' && rounds->source->target->tid_count)) {
    forget(rounds, listed);
    return;
  }
  mark_listed(rounds, listed);
  if (result < 0) {
    source_lose(rounds->source, "unreadable_thread", 1);
    return;
  }
  idle_watch_learn(&listed->idle, listed->pid, listed->tid, stat.state != 'R');
  if (!is_wanted(rounds, listed->pid, &stat))
    return;
  struct thread *thread = tracker_thread(tracker, listed->pid, listed->tid);
  if (!thread) {
    source_lose(rounds->source, "no_memory", 1);
    return;
  }
  if (strncmp(thread->comm, stat.comm, sizeof thread->comm - 1) != 0)
    tracker_rename(tracker, listed->pid, listed->tid, stat.comm, false);
  if (samples_take(rounds->samples, thread) < 0)
    rounds->unfinished = listed;
}

// A listing can pass over a live thread while others exit, so absence alone proves nothing.
static bool sweep_next(struct rounds *rounds) {
  struct listed_thread *oldest = CONTAINER_OF(rounds->threads.next, struct listed_thread, link);
  if (list_is_empty(&rounds->threads) || oldest->round == rounds->round)
    return false;
  struct proc_stat stat;
  if (rounds->source->target->kind == TARGET_TASKS &&
      !proc_is_gone(proc_thread_stat_read(oldest->pid, oldest->tid, &stat)))
    mark_listed(rounds, oldest);
  else
    forget(rounds, oldest);
  return true;
}

bool rounds_step(struct rounds *rounds) {
  if (rounds->is_sweeping) {
    rounds->is_sweeping = sweep_next(rounds);
    rounds->round += !rounds->is_sweeping;
    return rounds->is_sweeping;
  }
  struct listed_thread *listed = rounds->unfinished;
  if (!listed) {
    uint32_t pid, tid;
    enum listing_step step = thread_list_next(rounds->listing, &pid, &tid);
    rounds->is_sweeping = step == LISTING_END;
    listed = step == LISTING_FOUND ? find_or_add(rounds, pid, tid) : NULL;
  }
  if (listed)
    visit(rounds, listed);
  return true;
}
