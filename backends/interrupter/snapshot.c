#include "backends/interrupter/snapshot.h"

#include "backends/interrupter/suspension.h"
#include "base/clock.h"
#include "profile/stack_copy.h"
#include "proto/request_limits.h"
#include <errno.h>

// Limit: threads of a capture that are being stopped. Past it: the others are counted as
// `too_many_running`.
#define LIMIT_INTERRUPT_THREADS 256U

enum {
  RELOAD_INTERVAL_MS = 50
};

struct snapshot {
  struct list link;
  struct snapshots *owner;
  uint32_t pid, tid;
  bool has_reloaded;
  uint64_t time_ns, weight_ns;
  uint64_t fingerprint; // of the process's code, taken while the thread was stopped
  struct raw_sample raw;
  uint8_t stack_bytes[LIMIT_STACK_COPY_BYTES];
};

void snapshots_init(struct snapshots *snapshots) {
  list_init(&snapshots->copied);
}

static void lose(struct snapshots *snapshots, int failure) {
  const char *reason = failure == -EEXIST                        ? "already_traced"
                       : failure == -EPERM || failure == -EACCES ? "not_permitted"
                       : proc_is_gone(failure)                   ? "thread_exited"
                       : failure == -ETIMEDOUT                   ? "stop_timed_out"
                       : failure == -EBUSY || failure == -ESTALE ? "mappings_changed"
                       : failure == -ENOBUFS                     ? "too_many_running"
                       : failure == -ENOMEM                      ? "no_memory"
                                                                 : "unreadable_thread";
  profile_stream_lose(snapshots->stream, reason, 1);
}

static void snapshot_free(struct snapshot *snapshot) {
  snapshot->owner->count--;
  list_remove(&snapshot->link);
  free(snapshot);
}

static int snapshot_copy(struct snapshot *snapshot, struct sampled_thread *sampled) {
  snapshot->time_ns = clock_now_ns();
  int result = tracee_read_registers(snapshot->tid, &snapshot->raw);
  if (result == 0 && snapshot->raw.user_state == USER_STATE_NATIVE)
    result = stack_copy(snapshot->tid, snapshot->stack_bytes, &snapshot->raw);
  if (result == 0)
    result = tracee_code_fingerprint(snapshot->tid, &snapshot->fingerprint);
  // A thread that shares its CPU is runnable at more ticks than it runs.
  struct tracee_usage usage = tracee_read_usage(snapshot->pid, snapshot->tid);
  snapshot->weight_ns = sampled && sampled->usage.turns && usage.cpu_ns > sampled->usage.cpu_ns
                            ? usage.cpu_ns - sampled->usage.cpu_ns
                            : snapshot->owner->period_ns;
  if (sampled)
    sampled->usage = usage;
  return result;
}

static void snapshot_answered(void *context, int result) {
  struct snapshot *snapshot = context;
  struct snapshots *snapshots = snapshot->owner;
  uint64_t start_ns = clock_cpu_ns();
  struct thread *thread = tracker_find_thread(snapshots->tracker, snapshot->tid);
  struct sampled_thread *sampled = thread ? thread->backend_data : NULL;
  if (sampled)
    sampled->is_awaited = false;
  if (result == 0)
    result = snapshot_copy(snapshot, sampled);
  if (result == 0) {
    list_append(&snapshots->copied, &snapshot->link);
  } else {
    lose(snapshots, result);
    snapshot_free(snapshot);
  }
  snapshots->cost_ns += clock_cpu_ns() - start_ns;
  snapshots->arrived(snapshots->context);
}

static int snapshot_request(struct snapshots *snapshots, uint32_t pid, uint32_t tid) {
  if (snapshots->count == LIMIT_INTERRUPT_THREADS)
    return -ENOBUFS;
  struct snapshot *snapshot = malloc(sizeof *snapshot);
  if (!snapshot)
    return -ENOMEM;
  memset(snapshot, 0, offsetof(struct snapshot, stack_bytes));
  snapshot->owner = snapshots;
  snapshot->pid = pid;
  snapshot->tid = tid;
  snapshots->count++;
  int result = suspension_request(pid, tid, snapshot_answered, snapshot);
  if (result < 0)
    snapshot_free(snapshot);
  return result;
}

int snapshots_take(struct snapshots *snapshots, struct thread *thread) {
  if (!thread->backend_data && !(thread->backend_data = calloc(1, sizeof(struct sampled_thread)))) {
    lose(snapshots, -ENOMEM);
    return 0;
  }
  struct sampled_thread *sampled = thread->backend_data;
  uint32_t pid = thread->process->pid;
  // One that has not had a CPU since its last stop is not running, and would be starved by more.
  if (sampled->is_awaited ||
      (sampled->usage.turns && tracee_read_usage(pid, thread->tid).turns == sampled->usage.turns))
    return 0;
  // Its files are opened now, while they are sure to be there.
  if (tracker_load(snapshots->tracker, thread) < 0)
    return -EAGAIN;
  if (!profile_stream_admit(snapshots->stream))
    return 0;
  int result = snapshot_request(snapshots, pid, thread->tid);
  sampled->is_awaited = result == 0;
  if (result < 0)
    lose(snapshots, result == -EALREADY ? -ETIMEDOUT : result);
  return 0;
}

static int snapshot_reload(struct snapshot *snapshot, struct thread *thread) {
  snapshot->has_reloaded = true;
  tracker_forget_process_mappings(snapshot->owner->tracker, thread->process);
  return -EAGAIN;
}

// The fingerprint leaves out anonymous code, which comes and goes too often.
static bool may_have_new_code(struct thread *thread, const struct stack *stack, uint64_t time_ns) {
  struct sampled_thread *sampled = thread->backend_data;
  if (stack->truncation != TRUNCATION_NO_MAPPING || !sampled ||
      time_ns < sampled->load_ns + RELOAD_INTERVAL_MS * NS_PER_MS)
    return false;
  sampled->load_ns = time_ns;
  return true;
}

static int snapshot_unwind(struct snapshot *snapshot) {
  struct snapshots *snapshots = snapshot->owner;
  struct thread *thread = tracker_thread(snapshots->tracker, snapshot->pid, snapshot->tid);
  if (!thread)
    return -ENOMEM;
  if (tracker_load(snapshots->tracker, thread) < 0)
    return -EAGAIN;
  if (thread->process->fingerprint != snapshot->fingerprint) {
    if (snapshot->has_reloaded)
      return -ESTALE;
    // An exec also changes the name.
    char comm[sizeof thread->comm];
    if (proc_comm_read(thread->tid, comm, sizeof comm) == 0 && strcmp(comm, thread->comm) != 0)
      tracker_rename(snapshots->tracker, snapshot->pid, snapshot->tid, comm, false);
    return snapshot_reload(snapshot, thread);
  }
  struct stack stack = {.truncation = TRUNCATION_32_BIT};
  if (snapshot->raw.user_state == USER_STATE_NATIVE &&
      walker_walk(snapshots->walker, snapshots->tracker, thread, &snapshot->raw, &stack) < 0)
    return -EAGAIN;
  if (!snapshot->has_reloaded && may_have_new_code(thread, &stack, snapshot->time_ns))
    return snapshot_reload(snapshot, thread);
  struct sample_header header = {.time_ns = snapshot->time_ns,
                                 .running.weight = snapshot->weight_ns};
  profile_stream_add(snapshots->stream, &(struct sample){header, thread, stack}, 1);
  snapshots->target_cpu_ns += snapshot->weight_ns;
  return 0;
}

bool snapshots_unwind_next(struct snapshots *snapshots) {
  if (list_is_empty(&snapshots->copied))
    return false;
  struct snapshot *snapshot = CONTAINER_OF(snapshots->copied.next, struct snapshot, link);
  int result = snapshot_unwind(snapshot);
  if (result == -EAGAIN)
    return true;
  if (result < 0)
    lose(snapshots, result);
  snapshot_free(snapshot);
  return true;
}
