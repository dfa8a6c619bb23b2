#include "backends/interrupter/samples.h"

#include "base/clock.h"
#include "loop/loop.h"
#include "profile/pipeline.h"

// Limit: samples of a capture that are being taken or walked. Past it: the others are counted as
// `too_many_running`.
#define LIMIT_INTERRUPT_THREADS 256U

enum {
  RELOAD_INTERVAL_MS = 50
};

// A snapshot's note.
enum {
  NOTE_ADMITTED = 1,
  NOTE_RELOADED = 2,
};

// What a thread's samples share, as its `backend_data`.
struct sampled_thread {
  struct thread_usage usage; // at its last stop
  uint64_t emitted_cpu_ns;   // what that was at its last sample; 0 before the first
  uint64_t load_ns;          // when an unknown address last made us read its mappings
  bool is_awaited;
};

static void lose(struct samples *samples, int failure) {
  const char *reason = failure == -EEXIST                        ? "already_traced"
                       : failure == -EPERM || failure == -EACCES ? "not_permitted"
                       : proc_is_gone(failure)                   ? "thread_exited"
                       : failure == -ETIMEDOUT                   ? "stop_timed_out"
                       : failure == -EBUSY || failure == -ESTALE ? "mappings_changed"
                       : failure == -ENOBUFS                     ? "too_many_running"
                       : failure == -ENOMEM                      ? "no_memory"
                                                                 : "unreadable_thread";
  source_lose(samples->snapshots.source, reason, 1);
}

int samples_take(struct samples *samples, struct thread *thread) {
  struct sample_source *source = samples->snapshots.source;
  if (!thread->backend_data && !(thread->backend_data = calloc(1, sizeof(struct sampled_thread)))) {
    lose(samples, -ENOMEM);
    return 0;
  }
  struct sampled_thread *sampled = thread->backend_data;
  uint32_t pid = thread->process->pid;
  // One that has not run since its last stop would be starved by more.
  if (sampled->is_awaited ||
      (sampled->usage.turns &&
       thread_usage_equals(thread_usage_read(pid, thread->tid), sampled->usage)))
    return 0;
  // Its files are opened now, while they are sure to be there.
  if (tracker_load(source->tracker, thread) == -EAGAIN)
    return -EAGAIN;
  if (tracker_find_runtime(source->tracker, thread, &(struct runtime_plan){0}) == -EINPROGRESS)
    return 0;
  if (!source_admit(source))
    return 0;
  if (samples->snapshots.count == LIMIT_INTERRUPT_THREADS)
    lose(samples, -ENOBUFS);
  else if (snapshots_ask(
               &samples->snapshots,
               (struct snapshot_request){pid, thread->tid, SNAPSHOT_TICK, LIMIT_STACK_COPY_BYTES}))
    sampled->is_awaited = true;
  else
    lose(samples, -ENOMEM);
  return 0;
}

static int reload(struct sample_source *source, struct snapshot *snapshot, struct thread *thread) {
  snapshot->note |= NOTE_RELOADED;
  tracker_forget_process_mappings(source->tracker, thread->process);
  return -EAGAIN;
}

// The fingerprint leaves out anonymous code, which comes and goes too often.
static bool may_have_new_code(const struct sample *sample) {
  struct sampled_thread *sampled = sample->thread->backend_data;
  if (sample->stack.truncation != TRUNCATION_NO_MAPPING || !sampled ||
      sample->header.time_ns < sampled->load_ns + RELOAD_INTERVAL_MS * NS_PER_MS)
    return false;
  sampled->load_ns = sample->header.time_ns;
  return true;
}

// A thread that shares its CPU is runnable at more ticks than it runs.
static uint64_t weight_take(const struct samples *samples, struct sampled_thread *sampled,
                            uint64_t cpu_ns) {
  if (!sampled)
    return samples->period_ns;
  uint64_t before_ns = sampled->emitted_cpu_ns;
  sampled->emitted_cpu_ns = MAX(cpu_ns, before_ns);
  return before_ns && cpu_ns >= before_ns ? cpu_ns - before_ns : samples->period_ns;
}

static int walk(struct sample_source *source, struct snapshot *snapshot, struct thread *thread,
                struct sample *sample) {
  bool has_reloaded = snapshot->note & NOTE_RELOADED;
  int result = tracker_load(source->tracker, thread);
  if (result < 0)
    return result;
  if (thread->process->fingerprint != snapshot->answer.fingerprint) {
    if (has_reloaded)
      return -ESTALE;
    // An exec also changes the name.
    char comm[sizeof thread->comm];
    if (proc_comm_read(thread->tid, comm, sizeof comm) == 0 && strcmp(comm, thread->comm) != 0)
      tracker_rename(source->tracker, snapshot->request.pid, thread->tid, comm, false);
    return reload(source, snapshot, thread);
  }
  struct raw_sample raw = snapshot_raw(snapshot);
  result = source_walk(source, &raw, sample);
  return result == 0 && !has_reloaded && may_have_new_code(sample)
             ? reload(source, snapshot, sample->thread)
             : result;
}

static int emit(struct samples *samples, struct snapshot *snapshot, bool may_wait) {
  struct sample_source *source = samples->snapshots.source;
  struct thread *thread =
      tracker_thread(source->tracker, snapshot->request.pid, snapshot->request.tid);
  if (!thread)
    return -ENOMEM;
  struct sample sample = {snapshot_raw(snapshot).header, thread};
  int result = walk(source, snapshot, thread, &sample);
  if (result == -ETIMEDOUT || (result == -EINPROGRESS && !may_wait))
    sample.stack.truncation = TRUNCATION_TIMED_OUT;
  else if (result < 0)
    return result;
  sample.header.running.weight =
      weight_take(samples, sample.thread->backend_data, snapshot->answer.usage.cpu_ns);
  samples->target_cpu_ns += sample.header.running.weight;
  source_emit(source, &sample);
  return 0;
}

static void admit(struct samples *samples, struct snapshot *snapshot) {
  const struct thread *thread =
      tracker_find_thread(samples->snapshots.source->tracker, snapshot->request.tid);
  struct sampled_thread *sampled = thread ? thread->backend_data : NULL;
  snapshot->note |= NOTE_ADMITTED;
  if (!sampled)
    return;
  sampled->is_awaited = false;
  if (snapshot->answer.result == 0)
    sampled->usage = snapshot->answer.usage;
}

int samples_emit(struct samples *samples, uint64_t overdue_ns) {
  struct snapshots *snapshots = &samples->snapshots;
  int outcome = 0;
  snapshots_first(snapshots);
  LIST_FOR_EACH (link, &snapshots->answered) {
    struct snapshot *snapshot = CONTAINER_OF(link, struct snapshot, link);
    if (!(snapshot->note & NOTE_ADMITTED))
      admit(samples, snapshot);
    int result = snapshot->answer.result;
    if (result == 0)
      result = emit(samples, snapshot, snapshot->asked_ns >= overdue_ns);
    if (result == -EAGAIN && snapshot->answer.result == 0)
      return result;
    if (result == -EINPROGRESS) {
      helper_waiter_start(&samples->waiter, snapshots->source->job);
      outcome = result;
      continue;
    }
    if (result < 0)
      lose(samples, result);
    snapshot_free(snapshots, snapshot);
    if (loop_should_yield())
      return -EAGAIN;
  }
  return outcome;
}
