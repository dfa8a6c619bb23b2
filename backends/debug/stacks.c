#include "backends/debug/stacks.h"

#include "backends/debug/eligibility.h"
#include "backends/debug/frames.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "helper/call.h"
#include "loop/loop.h"
#include "process/tracee.h"
#include "profile/blocked.h"
#include "profile/capture.h"
#include "profile/pipeline.h"
#include "profile/snapshot.h"

// Limit: threads that `sonde stacks` is looking at or walking. Past it: the others wait their turn.
#define LIMIT_STACKS_THREADS 48U

enum {
  COPY_GROWTH = 16,
  // A thread that has not stopped by then is waiting for a CPU, and the next need not wait for it.
  STOP_PATIENCE_MS = 2,
  SLOW_CLIENT_POLL_MS = 5,
};

// What is known of a thread beyond its snapshot, as that snapshot's note.
struct progress {
  uint8_t state;     // as a look last found it
  bool is_final;     // whatever this look gives will have to do
  bool has_reloaded; // the mappings, for its sake
};

// A snapshot that stops its thread, or copies much, and so is taken when no other such is.
struct heavy {
  struct snapshot_request request;
  struct progress progress;
};

struct stacks {
  struct sample_source source;
  uint32_t pid;
  struct proc_ids listing;
  struct buffer tids, heavies; // queues
  struct snapshots snapshots;
  struct helper_waiter waiter;
  const struct snapshot *heavy; // the latest that is out
  struct table biased;          // the modules whose bias has been sent
  uint64_t loaded_ns;           // when the mappings were last read, or earlier
  bool has_stopped;
};

static struct stacks *stacks_of(struct sample_source *source) {
  return CONTAINER_OF(source, struct stacks, source);
}

static struct progress progress_of(const struct snapshot *snapshot) {
  struct progress progress;
  _Static_assert(sizeof progress <= sizeof snapshot->note, "it must fit");
  memcpy(&progress, &snapshot->note, sizeof progress);
  return progress;
}

static struct snapshot *ask(struct stacks *stacks, struct snapshot_request request,
                            struct progress progress) {
  struct snapshot *snapshot = snapshots_ask(&stacks->snapshots, request);
  if (snapshot)
    memcpy(&snapshot->note, &progress, sizeof progress);
  else
    source_lose(&stacks->source, "no_memory", 1);
  return snapshot;
}

static int stacks_init(struct sample_source *source, struct error *error UNUSED) {
  source->description = (sonde_ProfileStarted){.event = "stacks", .hz = 1, .period_ns = 1};
  source->keeps_every_sample = true;
  stacks_of(source)->pid = source->request->target.pids[0];
  stacks_of(source)->listing.fd = -1;
  snapshots_init(&stacks_of(source)->snapshots, source);
  return 0;
}

static void process_announce(struct stacks *stacks) {
  sonde_DebugContext context = {stacks->pid,
                                .invocations = (uint32_t)(stacks->tids.size / sizeof(uint32_t))};
  proc_comm_read(stacks->pid, context.name, sizeof context.name);
  text_make_printable(context.name);
  source_add_record(&stacks->source, sonde_DebugStacksRecord_DEBUG_STACKS_PROCESS,
                    sonde_DebugContext_fields, &context);
}

static int stacks_open(struct sample_source *source, struct error *error) {
  struct stacks *stacks = stacks_of(source);
  int result = stacks->listing.fd < 0 ? proc_ids_open(&stacks->listing, stacks->pid) : 0;
  for (uint32_t tid; result == 0 && (tid = proc_ids_next(&stacks->listing));) {
    buffer_append(&stacks->tids, &tid, sizeof tid);
    if (loop_should_yield())
      return -EAGAIN;
  }
  if (stacks->tids.failed)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  if (!stacks->tids.size)
    return eligibility_refuse_unreadable(stacks->pid, result ? result : -ESRCH, error);
  // The main thread may have exited, and the last may just be doing so.
  uint32_t last;
  memcpy(&last, stacks->tids.data + stacks->tids.size - sizeof last, sizeof last);
  if (tracee_check(stacks->pid) == -EPERM && tracee_check(last) == -EPERM)
    return eligibility_refuse_forbidden(stacks->pid, -EPERM, error);
  // Its runtime says what else must be read of each thread.
  const struct thread *first = tracker_thread(source->tracker, stacks->pid, stacks->pid);
  if (first &&
      tracker_find_runtime(source->tracker, first, &(struct runtime_plan){0}) == -EINPROGRESS) {
    helper_waiter_start(&stacks->waiter, source->job);
    return -EINPROGRESS;
  }
  log_line(LOG_LEVEL_AUDIT, "reading the stacks of process %u", stacks->pid);
  process_announce(stacks);
  return 0;
}

static void biases_send(struct stacks *stacks, const struct sample *sample) {
  for (size_t i = 0; i < sample->stack.count; i++) {
    struct module *module = sample->stack.frames[i].module;
    if (!module || table_get(&stacks->biased, module->id))
      continue;
    table_put(&stacks->biased, module->id, stacks);
    const struct region *region = address_space_find_module(sample->thread->process->space, module);
    if (region)
      source_add_record(&stacks->source, sonde_DebugStacksRecord_DEBUG_STACKS_BIAS,
                        sonde_DebugBias_fields,
                        &(sonde_DebugBias){module->id, region->unwind.bias});
  }
}

static void emit(struct stacks *stacks, struct sample *sample, sonde_ThreadState state) {
  sonde_DebugInvocation invocation = {.tid = sample->thread->tid,
                                      .state = state == sonde_ThreadState_THREAD_DISK_WAIT
                                                   ? sonde_DebugState_DEBUG_BLOCKED
                                                   : sonde_DebugState_DEBUG_SUSPENDED,
                                      .is_job_stopped = state == sonde_ThreadState_THREAD_STOPPED};
  if (sample->stack.truncation)
    TEXT_COPY(invocation.truncation, truncation_name(sample->stack.truncation));
  biases_send(stacks, sample);
  source_add_record(&stacks->source, sonde_DebugStacksRecord_DEBUG_STACKS_THREAD,
                    sonde_DebugInvocation_fields, &invocation);
  sample->header.kind = SAMPLE_BLOCKED;
  sample->header.blocked.state = state;
  source_emit(&stacks->source, sample);
}

static bool is_whole(const struct stack *stack) {
  for (size_t i = 0; i < stack->count; i++)
    if (!stack->frames[i].module)
      return false;
  return !stack->truncation;
}

// Changes `next` to a snapshot that could show more than this one has. False if none could.
static bool improve(const struct snapshot *snapshot, const struct stack *stack,
                    struct heavy *next) {
  struct snapshot_request *request = &next->request;
  sonde_ThreadState state = next->progress.state;
  bool is_look = request->way == SNAPSHOT_LOOK;
  if (snapshot->answer.result < 0 && !is_look) {
    request->way = SNAPSHOT_LOOK;
    next->progress.is_final = true;
    return true;
  }
  if (snapshot->answer.result == 0 && snapshot->answer.stack_is_full &&
      stack->truncation == TRUNCATION_DEEP_STACK) {
    if (stack->count >= LIMIT_STACK_FRAMES || request->stack_bytes == LIMIT_DEBUG_STACK_BYTES)
      return false;
    request->stack_bytes = MIN(request->stack_bytes * COPY_GROWTH, LIMIT_DEBUG_STACK_BYTES);
    // A perf event copies no more.
    if (!is_look || state != sonde_ThreadState_THREAD_RUNNING)
      return true;
  }
  // What a look lacks is most of a blocked thread's registers, or pages that a sample cannot copy.
  bool may_help = snapshot->answer.result == 0
                      ? !is_whole(stack) && stack->truncation != TRUNCATION_32_BIT &&
                            stack->truncation != TRUNCATION_TIMED_OUT &&
                            (state != sonde_ThreadState_THREAD_RUNNING ||
                             stack->truncation == TRUNCATION_DEEP_STACK ||
                             stack->truncation == TRUNCATION_UNREADABLE_STACK)
                      : snapshot->answer.result == -EAGAIN;
  request->way = SNAPSHOT_STOP;
  return may_help && is_look && !next->progress.is_final &&
         state != sonde_ThreadState_THREAD_DISK_WAIT;
}

static int walk(struct stacks *stacks, struct snapshot *snapshot, struct sample *sample) {
  struct sample_source *source = &stacks->source;
  struct raw_sample raw = snapshot_raw(snapshot);
  struct progress progress = progress_of(snapshot);
  if (!stacks->loaded_ns)
    stacks->loaded_ns = clock_now_ns();
  int result = source_walk(source, &raw, sample);
  if (result == -ETIMEDOUT ||
      (result == -EINPROGRESS &&
       clock_now_ns() - snapshot->answer.time_ns > LIMIT_HELPER_DEADLINE_MS * NS_PER_MS)) {
    sample->stack.truncation = TRUNCATION_TIMED_OUT;
    return 0;
  }
  // Code may have been mapped since. A second's pause keeps many such threads from costing much.
  if (result < 0 || sample->stack.truncation != TRUNCATION_NO_MAPPING || progress.has_reloaded ||
      snapshot->answer.time_ns < stacks->loaded_ns + NS_PER_S)
    return result;
  progress.has_reloaded = true;
  memcpy(&snapshot->note, &progress, sizeof progress);
  stacks->loaded_ns = clock_now_ns();
  tracker_forget_process_mappings(source->tracker, sample->thread->process);
  return -EAGAIN;
}

// Returns 0 once the snapshot has served, -EAGAIN or -EINPROGRESS.
static int take(struct stacks *stacks, struct snapshot *snapshot) {
  const struct snapshot_answer *answer = &snapshot->answer;
  if (proc_is_gone(answer->result))
    return 0;
  struct sample sample = {
      .thread = tracker_thread(stacks->source.tracker, stacks->pid, snapshot->request.tid),
      .stack.truncation =
          answer->result == -ENOEXEC ? TRUNCATION_NONE : blocked_truncation(answer->result)};
  int result = !sample.thread ? -ENOMEM : answer->result < 0 ? 0 : walk(stacks, snapshot, &sample);
  if (result == -ENOMEM) {
    source_lose(&stacks->source, "no_memory", 1);
    return 0;
  }
  if (result < 0)
    return result;
  struct heavy next = {snapshot->request, progress_of(snapshot)};
  if (snapshot->request.way == SNAPSHOT_LOOK)
    next.progress.state = (uint8_t)answer->state;
  if (improve(snapshot, &sample.stack, &next)) {
    buffer_append(&stacks->heavies, &next, sizeof next);
    if (!stacks->heavies.failed)
      return 0;
  }
  emit(stacks, &sample, next.progress.state);
  return 0;
}

// Returns 0, or when to try again.
static uint64_t heavy_ask(struct stacks *stacks) {
  const struct snapshot *out = stacks->heavy;
  if (!stacks->heavies.size)
    return 0;
  if (out && (out->request.stack_bytes > LIMIT_STACK_COPY_BYTES || out->answer.time_ns))
    return 0;
  if (out && clock_now_ns() < out->asked_ns + STOP_PATIENCE_MS * NS_PER_MS)
    return out->asked_ns + STOP_PATIENCE_MS * NS_PER_MS;
  struct heavy next;
  memcpy(&next, stacks->heavies.data, sizeof next);
  buffer_consume(&stacks->heavies, sizeof next);
  stacks->heavy = ask(stacks, next.request, next.progress);
  return clock_now_ns() + STOP_PATIENCE_MS * NS_PER_MS;
}

static int stacks_read(struct sample_source *source) {
  struct stacks *stacks = stacks_of(source);
  struct snapshots *snapshots = &stacks->snapshots;
  if (stacks->has_stopped)
    return 0;
  source->complete_ns = clock_now_ns();
  for (struct snapshot *snapshot; (snapshot = snapshots_first(snapshots));) {
    if (!source_has_room(source)) {
      source->next_read_ns = clock_now_ns() + SLOW_CLIENT_POLL_MS * NS_PER_MS;
      return 0;
    }
    int result = take(stacks, snapshot);
    if (result == -EINPROGRESS)
      helper_waiter_start(&stacks->waiter, source->job);
    if (result < 0)
      return result;
    if (snapshot == stacks->heavy)
      stacks->heavy = NULL;
    snapshot_free(snapshots, snapshot);
    if (loop_should_yield())
      return -EAGAIN;
  }
  if (snapshots->count < LIMIT_STACKS_THREADS)
    source->next_read_ns = heavy_ask(stacks);
  while (stacks->tids.size && snapshots->count < LIMIT_STACKS_THREADS) {
    struct snapshot_request request = {stacks->pid, 0, SNAPSHOT_LOOK, LIMIT_STACK_COPY_BYTES};
    memcpy(&request.tid, stacks->tids.data, sizeof request.tid);
    buffer_consume(&stacks->tids, sizeof request.tid);
    ask(stacks, request, (struct progress){0});
  }
  source->has_finished = !snapshots->count && !stacks->heavies.size;
  return list_is_empty(&snapshots->answered) ? 0 : -EAGAIN;
}

static int stacks_stop(struct sample_source *source) {
  stacks_of(source)->has_stopped = true;
  return 0;
}

static int stacks_close(struct sample_source *source) {
  struct stacks *stacks = stacks_of(source);
  proc_ids_close(&stacks->listing);
  snapshots_close(&stacks->snapshots);
  helper_waiter_stop(&stacks->waiter);
  buffer_free(&stacks->tids);
  buffer_free(&stacks->heavies);
  table_free(&stacks->biased);
  return 0;
}

void stacks_start(const struct sonde_host *host, struct sonde_call *call, uint32_t id) {
  static const struct source_type type = {"snapshots", sizeof(struct stacks), stacks_init,
                                          stacks_open, stacks_read,           stacks_stop,
                                          stacks_close};
  sonde_ProfileRequest request = {.has_target = true,
                                  .target = {.pids_count = 1, .no_inherit = true},
                                  .runtime_frames = sonde_RuntimeFrames_RUNTIME_FRAMES_PROGRAM};
  struct error error;
  int result = eligibility_find_process(id, &request.target.pids[0], &error);
  if (result < 0)
    host->fail(call, result, "%s", error.message);
  else
    capture_start(host, call, &(struct capture_plan){&request, {&type}});
}
