#include "backends/debug/stacks.h"

#include "backends/debug/eligibility.h"
#include "backends/debug/frames.h"
#include "backends/debug/stacks_sampler.h"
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
  SAMPLER_POLL_MS = 3,
  // A thread that the sampler has not met in a round may have blocked, and is looked at again.
  ROUND_MS = 50,
  MOST_ROUNDS = 40,
  MOST_CUT_SAMPLES = 16,
};

// What is known of a thread beyond its snapshot, as that snapshot's note.
struct progress {
  uint8_t state;     // as a look last found it
  uint8_t rounds;    // for which the sampler has waited for it
  bool is_spared;    // a stop could have changed its call
  bool has_reloaded; // the mappings, for its sake
};

// A snapshot that stops its thread, or copies much, and so is taken when no other such is.
struct heavy {
  struct snapshot_request request;
  struct progress progress;
};

// A running thread that the sampler is to show.
struct awaited {
  struct heavy stop; // for if it cannot
  uint8_t rounds, cut_samples;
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
  struct stacks_sampler sampler;
  struct table awaited; // by tid
  uint64_t round_end_ns;
  struct helper_call check; // of the right to look
  int check_result;
  bool is_forced, is_checked, has_stopped;
};

static const struct source_type *sampler_type;

void stacks_use_sampler(const struct source_type *type) {
  sampler_type = type;
}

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

static void process_announce(struct stacks *stacks) {
  sonde_DebugContext context = {stacks->pid,
                                .invocations = (uint32_t)(stacks->tids.size / sizeof(uint32_t))};
  proc_comm_read(stacks->pid, context.name, sizeof context.name);
  text_make_printable(context.name);
  source_add_record(&stacks->source, sonde_DebugStacksRecord_DEBUG_STACKS_PROCESS,
                    sonde_DebugContext_fields, &context);
}

// The main thread may have exited, and the last may just be doing so.
static int check_serve(struct helper_data *request, struct helper_data *answer UNUSED) {
  const uint32_t *ids = (const void *)request->bytes.data;
  return tracee_check(ids[0]) == -EPERM && tracee_check(ids[1]) == -EPERM ? -EPERM : 0;
}

static void checked(struct helper_call *call, int result, struct helper_data *answer UNUSED) {
  struct stacks *stacks = CONTAINER_OF(call, struct stacks, check);
  stacks->check_result = result;
  source_wake(&stacks->source);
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
  if (!stacks->is_checked) {
    uint32_t ids[2] = {stacks->pid};
    memcpy(&ids[1], stacks->tids.data + stacks->tids.size - sizeof *ids, sizeof *ids);
    stacks->is_checked = true;
    helper_call_start(&stacks->check,
                      &(struct helper_request){check_serve, ids, sizeof ids,
                                               helper_key(HELPER_KEY_PROCESS, stacks->pid)},
                      checked);
  }
  if (helper_call_is_pending(&stacks->check))
    return -EINPROGRESS;
  if (stacks->check_result == -EPERM)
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
    request->is_last = true;
    next->progress.is_spared = snapshot->answer.result == -ECANCELED;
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
  return may_help && is_look && !request->is_last && state != sonde_ThreadState_THREAD_DISK_WAIT;
}

static bool heavy_add(struct stacks *stacks, const struct heavy *heavy) {
  buffer_append(&stacks->heavies, heavy, sizeof *heavy);
  return !stacks->heavies.failed;
}

// False if the sampler cannot save this thread from the stop.
static bool await(struct stacks *stacks, const struct heavy *stop) {
  if (stop->request.way != SNAPSHOT_STOP || stop->progress.rounds >= MOST_ROUNDS ||
      stop->progress.state != sonde_ThreadState_THREAD_RUNNING ||
      stacks->sampler.state == SAMPLER_FAILED)
    return false;
  struct awaited *awaited = malloc(sizeof *awaited);
  if (!awaited || table_put(&stacks->awaited, stop->request.tid, awaited) < 0) {
    free(awaited);
    return false;
  }
  *awaited = (struct awaited){*stop};
  awaited->stop.progress.rounds = MOST_ROUNDS;
  awaited->rounds = stop->progress.rounds;
  return true;
}

static void sampled(struct sample_source *source, const struct sample *walked) {
  struct stacks *stacks = stacks_of(source);
  struct awaited *awaited = table_get(&stacks->awaited, walked->header.tid);
  struct sample sample = *walked;
  struct stack *stack = &sample.stack;
  if (!awaited || !source_has_room(source) ||
      ((!is_whole(stack) || stack->warning) && ++awaited->cut_samples < MOST_CUT_SAMPLES))
    return;
  for (const struct module *module; stack->count && (module = stack->frames->module) &&
                                    module->kind == sonde_ModuleKind_MODULE_KERNEL;
       stack->count--)
    stack->frames++;
  bool needs_stop =
      stack->truncation == TRUNCATION_UNREADABLE_STACK ||
      (stack->truncation == TRUNCATION_DEEP_STACK && walked->stack.count < LIMIT_STACK_FRAMES);
  if (!needs_stop || !heavy_add(stacks, &awaited->stop))
    emit(stacks, &sample, sonde_ThreadState_THREAD_RUNNING);
  free(table_remove(&stacks->awaited, walked->header.tid));
}

static struct snapshot_request look_at(const struct stacks *stacks, uint32_t tid) {
  return (struct snapshot_request){stacks->pid, tid, SNAPSHOT_LOOK, LIMIT_STACK_COPY_BYTES,
                                   .is_forced = stacks->is_forced};
}

static void end_round(struct stacks *stacks) {
  TABLE_FOR_EACH (entry, &stacks->awaited) {
    struct awaited *awaited = entry->value;
    struct heavy look = {look_at(stacks, awaited->stop.request.tid),
                         {.rounds = awaited->rounds + 1}};
    if (!stacks->has_stopped &&
        !heavy_add(stacks, stacks->sampler.state == SAMPLER_FAILED ? &awaited->stop : &look))
      source_lose(&stacks->source, "no_memory", 1);
    free(awaited);
  }
  table_free(&stacks->awaited);
  stacks->round_end_ns = 0;
}

// Once begun, the sampler is read to the end. True if there is more to do at once.
static bool sample_awaited(struct stacks *stacks) {
  if ((!stacks->awaited.count && stacks->sampler.state == SAMPLER_UNUSED) ||
      !source_has_room(&stacks->source))
    return false;
  bool has_more = stacks_sampler_run(&stacks->sampler, sampler_type, &stacks->source);
  uint64_t now_ns = clock_now_ns();
  if (!stacks->round_end_ns && stacks->sampler.state == SAMPLER_RUNNING)
    stacks->round_end_ns = now_ns + ROUND_MS * NS_PER_MS;
  // The first samples wait for files to be opened.
  if (stacks->sampler.state == SAMPLER_FAILED ||
      (stacks->round_end_ns && now_ns >= stacks->round_end_ns &&
       list_is_empty(&stacks->source.pipeline->parked.all)))
    end_round(stacks);
  return has_more;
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
  if (improve(snapshot, &sample.stack, &next) && (await(stacks, &next) || heavy_add(stacks, &next)))
    return 0;
  if (next.progress.is_spared && (!is_whole(&sample.stack) || sample.stack.notice))
    sample.stack.notice = "some stacks are not whole, as stopping their threads could make a "
                          "system call return early; --force-stop stops them anyway";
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
  bool has_more = sample_awaited(stacks);
  if (snapshots->count < LIMIT_STACKS_THREADS)
    source->next_read_ns = heavy_ask(stacks);
  if (stacks->awaited.count && !source->next_read_ns)
    source->next_read_ns = clock_now_ns() + SAMPLER_POLL_MS * NS_PER_MS;
  while (stacks->tids.size && snapshots->count < LIMIT_STACKS_THREADS) {
    uint32_t tid;
    memcpy(&tid, stacks->tids.data, sizeof tid);
    buffer_consume(&stacks->tids, sizeof tid);
    ask(stacks, look_at(stacks, tid), (struct progress){0});
  }
  source->has_finished = !snapshots->count && !stacks->heavies.size && !stacks->awaited.count;
  return list_is_empty(&snapshots->answered) && (!has_more || source->has_finished) ? 0 : -EAGAIN;
}

static int stacks_init(struct sample_source *source, struct error *error UNUSED) {
  struct stacks *stacks = stacks_of(source);
  source->description = (sonde_ProfileStarted){.event = "stacks", .hz = 1, .period_ns = 1};
  source->keeps_every_sample = true;
  source->pipeline->take_running = sampled;
  source->pipeline->taker = source;
  stacks->is_forced = ((const sonde_DebugStacks *)source->options)->force_stop;
  stacks->pid = source->request->target.pids[0];
  stacks->listing.fd = -1;
  snapshots_init(&stacks->snapshots, source);
  return 0;
}

static int stacks_stop(struct sample_source *source) {
  stacks_of(source)->has_stopped = true;
  return 0;
}

static int stacks_close(struct sample_source *source) {
  struct stacks *stacks = stacks_of(source);
  stacks->has_stopped = true;
  end_round(stacks);
  int result = stacks_sampler_close(&stacks->sampler);
  if (result < 0)
    return result;
  helper_call_cancel(&stacks->check);
  proc_ids_close(&stacks->listing);
  snapshots_close(&stacks->snapshots);
  helper_waiter_stop(&stacks->waiter);
  buffer_free(&stacks->tids);
  buffer_free(&stacks->heavies);
  table_free(&stacks->biased);
  return 0;
}

void stacks_start(const struct sonde_host *host, struct sonde_call *call,
                  const sonde_DebugStacks *asked) {
  static const struct source_type type = {"snapshots", sizeof(struct stacks), stacks_init,
                                          stacks_open, stacks_read,           stacks_stop,
                                          stacks_close};
  sonde_ProfileRequest request = {.has_target = true,
                                  .target = {.pids_count = 1, .no_inherit = true},
                                  .runtime_frames = sonde_RuntimeFrames_RUNTIME_FRAMES_PROGRAM};
  struct error error;
  int result = eligibility_find_process(asked->pid, &request.target.pids[0], &error);
  if (result < 0)
    host->fail(call, result, "%s", error.message);
  else
    capture_start(host, call, &(struct capture_plan){&request, {&type}, asked});
}
