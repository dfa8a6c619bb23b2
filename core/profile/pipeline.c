#include "profile/pipeline.h"

#include "loop/loop.h"
#include "profile/maps_reader.h"
#include "profile/probe_hooks.h"
#include "profile/runtime_frames.h"
#include "profile/stack_copy.h"

void source_lose(struct sample_source *source, const char *reason, uint64_t count) {
  profile_stream_lose(source->pipeline->stream, reason, count);
}

void source_warn(struct sample_source *source, const char *what, uint64_t count) {
  profile_stream_warn(source->pipeline->stream, what, count);
}

void source_wake(struct sample_source *source) {
  job_at(source->job, 0);
}

bool source_admit(struct sample_source *source) {
  return profile_stream_admit(source->pipeline->stream);
}

bool source_has_room(const struct sample_source *source) {
  return profile_stream_has_room(source->pipeline->stream);
}

void source_add_record(struct sample_source *source, unsigned record, const pb_msgdesc_t *type,
                       const void *message) {
  profile_stream_add_record(source->pipeline->stream, record, type, message);
}

void source_charge_child(struct sample_source *source, uint64_t cpu_ns) {
  source->extra_cost_ns += cpu_ns;
  profile_stream_add_child_cpu(source->pipeline->stream, cpu_ns);
}

int source_walk(struct sample_source *source, struct raw_sample *raw, struct sample *sample) {
  sample->header = raw->header;
  sample->thread = tracker_thread(source->tracker, raw->header.pid, raw->header.tid);
  if (UNLIKELY(!sample->thread))
    return -ENOMEM;
  return walker_walk(source->pipeline->walker, source->tracker, sample->thread, raw,
                     &sample->stack);
}

static void emit_running(struct sample_source *source, const struct sample *sample) {
  struct pipeline *pipeline = source->pipeline;
  if (UNLIKELY(pipeline->take_running)) {
    pipeline->take_running(pipeline->taker, sample);
    return;
  }
  uint32_t multiple = MAX(sample->header.running.multiple, 1U), copies = 1;
  // On the wire a multiple means a lowered rate. Rounding alone can also give two.
  if (UNLIKELY(multiple == 2) && source->throttle->slowdown == 1) {
    copies = multiple;
    multiple = 1;
  }
  while (copies--)
    // A CPU's idle thread is in nobody's account.
    if (profile_stream_add(pipeline->stream, sample, multiple) && sample->header.tid)
      pipeline->sampled_ns += sample->header.running.weight * multiple;
}

void source_emit(struct sample_source *source, const struct sample *sample) {
  struct pipeline *pipeline = source->pipeline;
  if (LIKELY(sample->header.kind == SAMPLE_RUNNING)) {
    emit_running(source, sample);
  } else if (sample->header.kind == SAMPLE_EVENT) {
    profile_stream_add_event(pipeline->stream, sample);
  } else if (sample->header.kind == SAMPLE_BLOCKED) {
    struct profile_span span = {profile_stream_hold(pipeline->stream, &sample->stack),
                                sample->header.blocked.state, 1, source->description.period_ns};
    profile_stream_add_span(pipeline->stream, sample->thread, &span);
    return;
  }
  if (UNLIKELY(pipeline->wall))
    wall_add_stack(pipeline->wall, sample);
}

static int walk_parked(struct sample_source *source, struct raw_sample *raw,
                       struct thread *snapshot, struct sample *sample) {
  // The stream knows the thread itself, and would announce each snapshot of it anew.
  struct thread *thread = tracker_find_thread(source->tracker, snapshot->tid);
  bool is_the_same = thread && thread->process->pid == snapshot->process->pid &&
                     strcmp(thread->comm, snapshot->comm) == 0;
  *sample = (struct sample){raw->header, is_the_same ? thread : snapshot};
  return walker_walk(source->pipeline->walker, source->tracker, snapshot, raw, &sample->stack);
}

// The stack of a switch cannot wait.
static bool awaits_moved_code(struct sample_source *source, const struct raw_sample *raw,
                              const struct thread *snapshot) {
  const struct sample_header *header = &raw->header;
  if (!source->misses_moved_code || raw->user_state == USER_STATE_NONE)
    return false;
  const struct thread *thread =
      snapshot ?: tracker_thread(source->tracker, header->pid, header->tid);
  return thread && tracker_watch_code(source->tracker, thread, header->time_ns) < 0 &&
         header->kind != SAMPLE_SWITCH;
}

// Returns 0 once the sample is accounted for, or as walker_walk. `snapshot` is for a parked one.
static int walk_and_emit(struct sample_source *source, struct raw_sample *raw,
                         struct thread *snapshot, bool may_wait) {
  if (UNLIKELY(source->pipeline->wall) && may_wait &&
      wall_must_wait(source->pipeline->wall, &raw->header))
    return -EINPROGRESS;
  if (may_wait && awaits_moved_code(source, raw, snapshot))
    return -EINPROGRESS;
  struct sample sample;
  int result = UNLIKELY(snapshot) ? walk_parked(source, raw, snapshot, &sample)
                                  : source_walk(source, raw, &sample);
  if (UNLIKELY(result == -ENOMEM)) {
    source_lose(source, "no_memory", raw->header.kind != SAMPLE_SWITCH);
    return 0;
  }
  if (UNLIKELY(result == -EINPROGRESS) && !may_wait)
    sample.stack.truncation = TRUNCATION_TIMED_OUT;
  else if (UNLIKELY(result < 0))
    return result;
  source_emit(source, &sample);
  if (UNLIKELY(sample.stack.truncation == TRUNCATION_UNREADABLE_STACK))
    stack_touch(sample.thread, raw);
  return 0;
}

// For a sample that there is no room to park.
static bool should_stay_in_ring(const struct sample_source *source, const struct raw_sample *raw) {
  // Events come in bursts, which their ring holds better, and only until the helper's deadline.
  if (raw->header.kind == SAMPLE_EVENT)
    return true;
  // A few deep stacks take all the room before any helper can answer, while the BPF source's ring
  // holds only their changes. Waits and probes come too fast for that, and a budget forbids
  // polling.
  return raw->user.stack_size > LIMIT_STACK_COPY_BYTES && !source->pipeline->wall &&
         !source->probe && !source->throttle->has_budget &&
         parked_are_recent(&source->pipeline->parked);
}

// Returns 0 or -EAGAIN.
static int deliver(struct sample_source *source, struct raw_sample *raw) {
  struct parked_samples *parked = &source->pipeline->parked;
  int result = walk_and_emit(source, raw, NULL, true);
  if (LIKELY(result != -EINPROGRESS))
    return result;
  // The stack of a switch is of use only before the record that follows it.
  if (raw->header.kind == SAMPLE_SWITCH)
    return 0;
  if (list_is_empty(&parked->all))
    helper_waiter_start(&parked->waiter, source->job);
  const struct thread *thread = tracker_find_thread(source->tracker, raw->header.tid);
  result = parked_add(parked, raw, thread);
  if (result == -ENOBUFS && should_stay_in_ring(source, raw))
    return -EAGAIN;
  return result == 0 ? 0 : walk_and_emit(source, raw, NULL, false);
}

// As of the sample that is being yielded. A parent whose forking thread has ended counts as gone.
static bool may_be_orphan(const struct tracker *tracker, uint32_t tid) {
  const struct thread *thread = tracker_find_thread(tracker, tid);
  for (size_t i = 0; thread && i < ARRAY_SIZE(thread->process->ancestors); i++) {
    uint32_t ancestor_tid = thread->process->ancestors[i];
    const struct thread *ancestor =
        ancestor_tid ? tracker_find_thread(tracker, ancestor_tid) : thread;
    if (!ancestor || (ancestor_tid && ancestor->has_exited))
      return true;
  }
  return false;
}

static int yield_wait(struct sample_source *source, struct raw_sample *raw) {
  struct pipeline *pipeline = source->pipeline;
  if (pipeline->is_repeat)
    raw->header.wait = pipeline->wait;
  else
    wall_add_header(pipeline->wall, &raw->header);
  pipeline->wait = raw->header.wait;
  int result = deliver(source, raw);
  pipeline->is_repeat = result < 0;
  return result;
}

static int skip(const struct sample_source *source, const struct raw_sample *raw) {
  runtime_frames_skip(source->tracker, raw);
  return 0;
}

int source_yield(struct sample_source *source, struct raw_sample *raw) {
  struct pipeline *pipeline = source->pipeline;
  struct sample_header *header = &raw->header;
  if (UNLIKELY(header->time_ns < pipeline->first_ns))
    return skip(source, raw);
  if (UNLIKELY(header->kind == SAMPLE_WAIT || header->kind == SAMPLE_WAKER))
    return yield_wait(source, raw);
  if (UNLIKELY(header->kind != SAMPLE_RUNNING))
    return header->kind == SAMPLE_SWITCH || source_admit(source) ? deliver(source, raw) : 0;

  uint64_t weight = header->running.weight;
  if (LIKELY(!pipeline->chosen_multiple)) {
    if (UNLIKELY(pipeline->wall))
      wall_add_header(pipeline->wall, header);
    uint32_t multiple =
        source->keeps_every_sample ? 1 : throttle_choose(source->throttle, header->cpu, weight);
    if (!multiple || !source_admit(source))
      return skip(source, raw);
    pipeline->chosen_multiple = multiple;
    if (source->target->kind == TARGET_TASKS &&
        UNLIKELY(may_be_orphan(source->tracker, header->tid)))
      pipeline->orphans_ns +=
          source->keeps_every_sample ? weight : multiple * source->throttle->unit;
  }
  header->running.multiple = pipeline->chosen_multiple;
  if (source->throttle->weight_is_time && !source->keeps_every_sample)
    header->running.weight = source->throttle->unit;
  int result = deliver(source, raw);
  header->running.weight = weight;
  if (LIKELY(result == 0))
    pipeline->chosen_multiple = 0;
  return result;
}

int pipeline_resume(struct sample_source *source, uint64_t overdue_ns) {
  struct parked_samples *parked = &source->pipeline->parked;
  bool has_answer = !list_is_linked(&parked->waiter.link);
  LIST_FOR_EACH (link, &parked->all) {
    struct parked_sample *sample = CONTAINER_OF(link, struct parked_sample, link);
    bool may_wait = sample->parked_ns >= overdue_ns;
    if (may_wait && !has_answer)
      break;
    int result = walk_and_emit(source, &sample->raw, sample->thread, may_wait);
    if (result == 0)
      parked_remove(parked, sample);
    // The next turn starts over, so one that has only looked goes on to the end.
    if (result == -EAGAIN || (result == 0 && loop_should_yield()))
      return -EAGAIN;
  }
  if (list_is_empty(&parked->all))
    return 0;
  helper_waiter_start(&parked->waiter, source->job);
  return -EINPROGRESS;
}

// Its files are opened now, while they are sure to be there. Changes made since the source began
// to follow it are applied on top.
static int load_process(struct tracker *tracker, const struct sideband *sideband, bool is_repeat) {
  struct thread *thread = tracker_thread(tracker, sideband->pid, sideband->tid);
  if (thread && !is_repeat)
    tracker_forget_process_mappings(tracker, thread->process);
  return thread && tracker_load(tracker, thread) == -EAGAIN ? -EAGAIN : 0;
}

static int track(struct sample_source *source, const struct sideband *sideband) {
  struct tracker *tracker = source->tracker;
  uint32_t pid = sideband->pid, tid = sideband->tid;
  switch (sideband->kind) {
  case SIDEBAND_THREAD:
    tracker_thread(tracker, pid, tid);
    return 0;
  case SIDEBAND_PROCESS:
    return load_process(tracker, sideband, source->pipeline->loading_pid == pid);
  case SIDEBAND_MAP:
    return tracker_map(tracker, pid, tid, &sideband->mapping);
  case SIDEBAND_FORK:
    return tracker_fork(tracker, sideband->parent.pid, sideband->parent.tid, pid, tid);
  case SIDEBAND_RENAME:
  case SIDEBAND_EXEC:
    tracker_rename(tracker, pid, tid, sideband->comm, sideband->kind == SIDEBAND_EXEC);
    return 0;
  case SIDEBAND_EXIT:
    tracker_exit(tracker, tid);
    target_thread_exited(source->target, tid);
    return 0;
  case SIDEBAND_MAPS_LOST:
    tracker_lose_records(tracker, sideband->time_ns);
    return 0;
  default:
    return 0;
  }
}

static bool changes_code(const struct sideband *sideband) {
  return sideband->kind == SIDEBAND_EXEC ||
         (sideband->kind == SIDEBAND_FORK && sideband->pid == sideband->tid) ||
         (sideband->kind == SIDEBAND_MAP && !mapping_is_anonymous(&sideband->mapping));
}

int source_yield_sideband(struct sample_source *source, const struct sideband *sideband) {
  struct pipeline *pipeline = source->pipeline;
  int result = track(source, sideband);
  if (UNLIKELY(tracker_lacks_records(source->tracker, sideband->time_ns)) && changes_code(sideband))
    tracker_distrust(source->tracker, sideband->tid);
  if (UNLIKELY(sideband->kind == SIDEBAND_PROCESS))
    pipeline->loading_pid = result < 0 ? sideband->pid : 0;
  if (UNLIKELY(pipeline->wall) && result == 0)
    wall_add_sideband(pipeline->wall, sideband);
  if (UNLIKELY(source->probe) && result == 0)
    source->probe->sideband(source, sideband);
  return result;
}
