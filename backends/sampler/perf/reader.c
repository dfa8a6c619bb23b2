#include "backends/sampler/perf/reader.h"

#include "backends/sampler/perf/record.h"
#include "base/clock.h"
#include "loop/loop.h"
#include "profile/pipeline.h"

enum {
  RECENT_SAMPLES = 64
};

static size_t cpu_index_of(const struct reader *reader, const struct ring *ring) {
  return (size_t)(ring - reader->rings->all) % reader->rings->cpu_count;
}

// A kernel thread has no stack to copy, but only the clock's samples have kernel frames.
static bool is_switch_sample(const struct perf_record *record) {
  return record->sample.copy_size ? record->sample.copy_size == SWITCH_COPY_BYTES
                                  : record->sample.raw.kernel_depth == 0;
}

// 0 for a duplicate: of a thread's groups, only the newest counts.
static uint64_t weigh(struct reader *reader, struct ring *ring, const struct perf_record *record,
                      uint64_t time_ns) {
  struct attachment *attachment = reader->attachment;
  struct perf_task *task = tasks_find(&attachment->tasks, record->tid);
  struct event_group *group = task ? task->group : attachment->cpu_group;
  uint64_t weight = MAX(record->sample.period, 1U);
  if (ring->recent_samples == 2 * RECENT_SAMPLES) {
    ring->recent_samples /= 2;
    ring->recent_duplicates /= 2;
  }
  ring->recent_samples++;
  if (task && group && record->sample.event_id < group->first_id && time_ns >= group->opened_ns) {
    ring->recent_duplicates++;
    reader->duplicate_weight += weight;
    return 0;
  }
  if (group && reader->source->description.weight_is_time)
    weight = period_weigh(&attachment->policy, group, task, cpu_index_of(reader, ring), time_ns,
                          record->sample.is_inherited ? weight : 0);
  reader->sampled_weight += weight;
  return weight;
}

static int read_sample(struct reader *reader, struct ring *ring, struct perf_record *record,
                       uint64_t time_ns) {
  struct raw_sample *raw = &record->sample.raw;
  raw->header =
      (struct sample_header){SAMPLE_RUNNING, ring->cpu, record->pid, record->tid, time_ns};
  if (UNLIKELY(reader->source->description.wall_clock) && is_switch_sample(record)) {
    raw->header.kind = SAMPLE_SWITCH;
    return source_yield(reader->source, raw);
  }
  if (!reader->weight && !(reader->weight = weigh(reader, ring, record, time_ns)))
    return 0;
  raw->header.running.weight = reader->weight;
  int result = source_yield(reader->source, raw);
  if (result == 0)
    reader->weight = 0;
  return result;
}

static void count_lost(struct reader *reader, uint64_t samples) {
  // By wall clock most records are switches, and what is lost is counted by its time.
  if (reader->source->description.wall_clock)
    source_warn(reader->source, "records_lost", samples);
  else
    source_lose(reader->source, "ring_full", samples);
}

static void read_lost_samples(struct reader *reader, const struct ring *ring, uint64_t count) {
  reader->told_losses[cpu_index_of(reader, ring)] += count;
  reader->lost_samples += count;
  // Lost duplicates are no loss, and must not be made up for at the newer group's longer period.
  count -= count * ring->recent_duplicates / MAX(ring->recent_samples, 1U);
  count_lost(reader,
             reader->source->description.wall_clock
                 ? count
                 : throttle_make_up(reader->source->throttle, ring->cpu, count, reader->pass_ns));
}

void reader_make_up_last_losses(struct reader *reader, const uint64_t *losses) {
  reader->knows_all_losses = true;
  for (size_t i = 0; i < reader->rings->cpu_count; i++)
    if (losses[i] > reader->told_losses[i] && ring_has_unread(&reader->rings->all[i]))
      read_lost_samples(reader, &reader->rings->all[i], losses[i] - reader->told_losses[i]);
}

void reader_settle_losses(struct reader *reader, uint64_t lost_samples, uint64_t lost_sideband) {
  count_lost(reader, lost_samples - MIN(lost_samples, reader->lost_samples));
  source_warn(reader->source, "history_records_lost",
              lost_sideband - MIN(lost_sideband, reader->lost_sideband));
}

static void read_loss(struct reader *reader, const struct ring *ring, uint64_t count,
                      uint64_t time_ns) {
  if (ring->is_sideband) {
    reader->lost_sideband += count;
    source_warn(reader->source, "history_records_lost", count);
  } else {
    if (!reader->knows_all_losses)
      read_lost_samples(reader, ring, count);
    uint64_t since_ns =
        ring->last_time_ns ? ring->last_time_ns + (uint64_t)reader->clock_offset_ns : 0;
    source_yield_sideband(
        reader->source,
        &(struct sideband){SIDEBAND_SWITCHES_LOST, .time_ns = time_ns, .lost_since_ns = since_ns});
  }
  if (ring->is_sideband || !rings_have_sideband(reader->rings))
    reader->attachment->tasks.is_incomplete = true;
}

static void report_overflow(struct reader *reader, struct ring *ring) {
  if (LIKELY(!ring->full_ns) || ring->tail <= ring->full_position)
    return;
  source_yield_sideband(reader->source,
                        &(struct sideband){SIDEBAND_MAPS_LOST, .time_ns = ring->full_ns});
  ring->full_ns = 0;
}

// The kernel takes the events from a thread that execs a set-user-id program, and reports that as
// its exit, before the program is mapped. False for such a one.
static bool read_exit(struct reader *reader, uint32_t tid, uint64_t time_ns) {
  struct attachment *attachment = reader->attachment;
  struct perf_task *task = tasks_find(&attachment->tasks, tid);
  if (!task)
    return true;
  if (task->is_detached || (task->is_in_exec && task->is_sampled)) {
    attachment_reattach(attachment, task);
    return false;
  }
  period_note_exit(&attachment->policy, task, time_ns);
  tasks_remove(&attachment->tasks, task);
  return true;
}

// Whatever this does before it yields must bear being done twice.
static int read_sideband(struct reader *reader, const struct perf_record *record,
                         uint64_t time_ns) {
  struct perf_tasks *tasks = &reader->attachment->tasks;
  struct sideband sideband = {.pid = record->pid, .tid = record->tid, .time_ns = time_ns};
  switch (record->type) {
  case PERF_RECORD_MMAP2: {
    struct perf_task *task = tasks_find(tasks, record->tid);
    if (task)
      task->is_in_exec = false;
    sideband.kind = SIDEBAND_MAP;
    sideband.mapping = record->mapping;
    sideband.mapping.time_ns = time_ns;
    break;
  }
  case PERF_RECORD_FORK:
    reader->new_stack_ns = reader->pass_ns;
    if (reader->source->target->inherit)
      tasks_fork(tasks, record->parent.tid, record->pid, record->tid, time_ns);
    sideband.kind = SIDEBAND_FORK;
    sideband.parent.pid = record->parent.pid;
    sideband.parent.tid = record->parent.tid;
    break;
  case PERF_RECORD_COMM:
    if (record->comm.is_exec) {
      reader->new_stack_ns = reader->pass_ns;
      tasks_exec(tasks, record->pid);
    }
    sideband.kind = record->comm.is_exec ? SIDEBAND_EXEC : SIDEBAND_RENAME;
    sideband.comm = record->comm.name;
    break;
  case PERF_RECORD_EXIT:
    if (!read_exit(reader, record->tid, time_ns))
      return 0;
    sideband.kind = SIDEBAND_EXIT;
    break;
  case PERF_RECORD_SWITCH:
  case PERF_RECORD_SWITCH_CPU_WIDE:
    sideband.kind = record->context_switch.is_out ? SIDEBAND_SWITCH_OUT : SIDEBAND_SWITCH_IN;
    sideband.is_preempted = record->context_switch.is_preempted;
    break;
  default:
    return 0;
  }
  return source_yield_sideband(reader->source, &sideband);
}

static int read_record(struct reader *reader, struct ring *ring, struct perf_record *record) {
  uint64_t time_ns = ring->next_time_ns + (uint64_t)reader->clock_offset_ns;
  switch (record->type) {
  case PERF_RECORD_SAMPLE:
    return read_sample(reader, ring, record, time_ns);
  case PERF_RECORD_LOST:
    read_loss(reader, ring, record->lost, time_ns);
    return 0;
  case PERF_RECORD_THROTTLE:
    source_warn(reader->source, "kernel_throttles", 1);
    return 0;
  default:
    return read_sideband(reader, record, time_ns);
  }
}

int reader_drain(struct reader *reader) {
  if (!reader->is_in_pass) {
    reader->pass_ns = clock_now_ns();
    rings_begin_pass(reader->rings);
  }
  reader->is_in_pass = true;
  struct cursor bytes;
  struct perf_record record;
  for (struct ring *ring; (ring = rings_peek(reader->rings, &bytes));) {
    if (!perf_record_parse(bytes, reader->fixed_period, &record))
      source_lose(reader->source, "malformed_record", record.type == PERF_RECORD_SAMPLE);
    else if (read_record(reader, ring, &record) < 0)
      return -EAGAIN;
    rings_pop(reader->rings);
    report_overflow(reader, ring);
    if (loop_should_yield())
      return -EAGAIN;
  }
  reader->is_in_pass = false;
  reader->source->complete_ns = reader->pass_ns;
  return 0;
}
