#include "backends/sampler/reader.h"

#include "backends/sampler/perf_record.h"
#include "base/clock.h"
#include "profile/stack_copy.h"
#include <errno.h>

// On each CPU, only the first event to sample a thread counts. Both stay with it for life.
static bool is_second_sighting(struct reader *reader, struct thread *thread,
                               const struct ring *ring, uint64_t event_id) {
  if (!thread->backend_data)
    thread->backend_data = calloc(reader->rings->cpu_count, sizeof event_id);
  if (!thread->backend_data)
    return false;
  uint64_t *first_id = (uint64_t *)thread->backend_data + (ring - reader->rings->all);
  if (!*first_id)
    *first_id = event_id;
  return *first_id != event_id;
}

// A kernel thread has no stack to copy, but only the clock's samples have kernel frames.
static bool is_clock_sample(const struct perf_record *record) {
  return record->sample.copy_size ? record->sample.copy_size != SWITCH_COPY_BYTES
                                  : record->sample.raw.kernel_depth != 0;
}

static int read_switch_sample(struct reader *reader, struct thread *thread,
                              struct perf_record *record) {
  struct stack stack;
  if (walker_walk(reader->walker, reader->tracker, thread, &record->sample.raw, &stack) < 0)
    return -EAGAIN;
  wall_switch_sampled(reader->wall, record->tid, &stack);
  return 0;
}

// Gives the sample its weight at the full rate. False if it is to be left out.
static bool keep_pace(struct reader *reader, const struct ring *ring, struct perf_record *record) {
  struct pace *pace = reader->pace;
  if (!reader->chosen_multiple)
    reader->chosen_multiple =
        pace_choose(pace, (size_t)(ring - reader->rings->all), record->sample.time_ns,
                    record->sample.is_inherited ? record->sample.period : 0);
  if (pace->period_ns)
    record->sample.period = pace->period_ns;
  if (reader->chosen_multiple)
    profile_stream_set_multiple(reader->stream, reader->chosen_multiple);
  return reader->chosen_multiple;
}

static int read_sample(struct reader *reader, const struct ring *ring, struct perf_record *record) {
  struct thread *thread = tracker_thread(reader->tracker, record->pid, record->tid);
  if (!thread) {
    profile_stream_lose(reader->stream, "no_memory", 1);
    return 0;
  }
  if (UNLIKELY(reader->wall) && !is_clock_sample(record))
    return read_switch_sample(reader, thread, record);
  if (reader->may_see_twice && is_second_sighting(reader, thread, ring, record->sample.event_id)) {
    reader->second_sightings++;
    return 0;
  }
  if (UNLIKELY(reader->pace->lanes) && !reader->wall && !keep_pace(reader, ring, record)) {
    reader->samples++;
    return 0;
  }
  struct stack stack;
  bool is_admitted = profile_stream_admit(reader->stream);
  if (is_admitted) {
    if (walker_walk(reader->walker, reader->tracker, thread, &record->sample.raw, &stack) < 0)
      return -EAGAIN;
    profile_stream_add(reader->stream, thread, &stack, record->sample.time_ns,
                       record->sample.period);
    reader->samples++;
    if (UNLIKELY(stack.truncation == TRUNCATION_UNREADABLE_STACK))
      stack_touch(thread, &record->sample.raw);
  }
  if (UNLIKELY(reader->wall))
    wall_sampled(reader->wall, record->pid, record->tid, record->sample.time_ns,
                 is_admitted ? &stack : NULL);
  return 0;
}

static void count_lost(struct reader *reader, uint64_t samples, uint64_t history) {
  reader->lost_samples += samples;
  reader->lost_history += history;
  // By wall clock most records are switches, and what is lost is counted by its time.
  if (reader->wall)
    profile_stream_trouble(reader->stream, "records_lost", samples);
  else
    profile_stream_lose(reader->stream, "ring_full", samples);
  profile_stream_trouble(reader->stream, "history_records_lost", history);
}

static void read_lost_samples(struct reader *reader, size_t cpu_index, uint64_t count) {
  if (reader->told_losses)
    reader->told_losses[cpu_index] += count;
  if (reader->told_losses && pace_make_up(reader->pace, cpu_index, count, reader->pass_ns))
    reader->lost_samples += count;
  else
    count_lost(reader, count, 0);
}

void reader_make_up_last_losses(struct reader *reader, const uint64_t *losses) {
  reader->knows_all_losses = true;
  for (size_t i = 0; i < reader->rings->cpu_count; i++)
    if (losses[i] > reader->told_losses[i] && ring_has_unread(&reader->rings->all[i]))
      read_lost_samples(reader, i, losses[i] - reader->told_losses[i]);
}

void reader_settle_losses(struct reader *reader, uint64_t lost_samples, uint64_t lost_history) {
  count_lost(reader, lost_samples - MIN(lost_samples, reader->lost_samples),
             lost_history - MIN(lost_history, reader->lost_history));
}

static int read_record(struct reader *reader, const struct ring *ring, struct perf_record *record) {
  switch (record->type) {
  case PERF_RECORD_SAMPLE:
    return read_sample(reader, ring, record);
  case PERF_RECORD_MMAP2:
    record->mapping.time_ns = ring->next_time_ns;
    return tracker_map(reader->tracker, record->pid, record->tid, &record->mapping);
  case PERF_RECORD_FORK:
    reader->new_stack_ns = reader->pass_ns;
    return tracker_fork(reader->tracker, record->parent.pid, record->parent.tid, record->pid,
                        record->tid);
  case PERF_RECORD_COMM:
    if (record->comm.is_exec)
      reader->new_stack_ns = reader->pass_ns;
    tracker_rename(reader->tracker, record->pid, record->tid, record->comm.name,
                   record->comm.is_exec);
    return 0;
  case PERF_RECORD_EXIT:
    reader->pace->exits++;
    tracker_exit(reader->tracker, record->tid);
    target_thread_exited(reader->target, record->tid);
    return 0;
  case PERF_RECORD_LOST:
    if (ring->is_history)
      count_lost(reader, 0, record->lost);
    else if (!reader->knows_all_losses)
      read_lost_samples(reader, (size_t)(ring - reader->rings->all), record->lost);
    if (ring->is_history || !rings_have_history(reader->rings))
      tracker_forget_mappings(reader->tracker);
    return 0;
  case PERF_RECORD_THROTTLE:
    profile_stream_trouble(reader->stream, "kernel_throttles", 1);
    return 0;
  default:
    return 0;
  }
}

static void tell_wall(struct wall *wall, const struct ring *ring,
                      const struct perf_record *record) {
  uint64_t time_ns = ring->next_time_ns;
  bool is_switch =
      record->type == PERF_RECORD_SWITCH || record->type == PERF_RECORD_SWITCH_CPU_WIDE;
  if (is_switch && record->context_switch.is_out)
    wall_switched_out(wall, record->pid, record->tid, time_ns, record->context_switch.is_preempted);
  else if (is_switch || (record->type == PERF_RECORD_COMM && record->comm.is_exec))
    wall_switched_in(wall, record->pid, record->tid, time_ns);
  else if (record->type == PERF_RECORD_FORK)
    wall_forked(wall, record->parent.tid, record->pid, record->tid, time_ns);
  else if (record->type == PERF_RECORD_EXIT)
    wall_exited(wall, record->tid, time_ns);
  else if (record->type == PERF_RECORD_LOST && !ring->is_history)
    wall_lost_records(wall, ring->last_time_ns, time_ns);
}

int reader_drain(struct reader *reader, const struct sonde_host *host) {
  if (!reader->is_in_pass) {
    reader->pass_ns = clock_now_ns();
    rings_begin_pass(reader->rings);
  }
  reader->is_in_pass = true;
  struct cursor bytes;
  struct perf_record record;
  for (const struct ring *ring; (ring = rings_peek(reader->rings, &bytes));) {
    if (!perf_record_parse(bytes, reader->fixed_period, &record))
      profile_stream_lose(reader->stream, "malformed_record", record.type == PERF_RECORD_SAMPLE);
    else if (read_record(reader, ring, &record) < 0)
      return -EAGAIN;
    else if (UNLIKELY(reader->wall))
      tell_wall(reader->wall, ring, &record);
    rings_pop(reader->rings);
    reader->chosen_multiple = 0;
    if (host->should_yield())
      return -EAGAIN;
  }
  reader->is_in_pass = false;
  reader->complete_ns = reader->pass_ns;
  return 0;
}
