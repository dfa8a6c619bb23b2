#include "profile/profile_stream.h"

#include "base/clock.h"
#include "base/hash.h"
#include "base/table.h"
#include "base/text.h"
#include "budget/memory_budget.h"
#include "helper/call.h"
#include "loop/loop.h"
#include "profile/stack_table.h"
#include "proto/record.h"
#include "proto/tally.h"
#include "runtimes/walk.h"
#include <errno.h>
#include <sys/utsname.h>

// Limit: samples that wait for a client. Past it: dropped, and counted as `slow_client`.
#define LIMIT_CAPTURE_BACKLOG_BYTES (1 * MIB)
// Limit: a runtime's functions that a capture remembers having sent. Past it: they are sent again.
#define LIMIT_CAPTURE_SENT_FUNCTIONS (48 * KIB)

enum {
  // Each frame wakes the client, which costs more than many samples do.
  FLUSH_BYTES = 32 * KIB,
  FLUSH_INTERVAL_MS = 200,
  TOTALS_INTERVAL_MS = 1000,
  FRAMES_PER_RECORD = 4096, // which then fits in one data frame
};

struct profile_stream {
  struct profile_sink *sink;
  struct call_sink call_sink;
  struct table announced; // modules, by id
  struct table sent;      // the keys of the functions and notices that have been
  struct table map_sizes; // by the id of each JIT module announced, the last size sent plus one
  struct stack_table stacks;
  struct buffer backlog, scratch;
  bool is_urgent;
  uint32_t epoch, thread_count;
  uint32_t open_waits[TRUNCATION_COUNT];
  uint64_t sample_us, weight; // of the previous sample
  uint32_t sent_multiple;
  struct cgroup_name *cgroup; // of the previous thread
  uint64_t origin_ns, start_ns, start_cpu_ns, flushed_ns, totals_ns, complete_ns;
  uint64_t kernel_buffer_bytes, spent_ns;
  struct loop_stall_meter stall_meter;
  sonde_ProfileTotals totals;
};

static uint32_t stream_count;

uint32_t profile_stream_count(void) {
  return stream_count;
}

static uint64_t agent_cpu_ns(void) {
  return clock_cpu_ns() + helper_calls_cpu_ns();
}

struct profile_stream *profile_stream_new_into(struct profile_sink *sink) {
  struct profile_stream *stream = calloc(1, sizeof *stream);
  if (!stream)
    return NULL;
  stream->sink = sink;
  stream->sent_multiple = 1;
  stream->epoch = 1;
  stream->start_ns = clock_now_ns();
  stream->start_cpu_ns = agent_cpu_ns();
  loop_stall_meter_start(&stream->stall_meter);
  stream_count++;
  return stream;
}

struct profile_stream *profile_stream_new(const struct sonde_host *host, struct sonde_call *call) {
  struct profile_stream *stream = profile_stream_new_into(NULL);
  if (!stream || call_sink_init(&stream->call_sink, host, call) < 0) {
    profile_stream_free(stream);
    return NULL;
  }
  stream->sink = &stream->call_sink.sink;
  return stream;
}

void profile_stream_free(struct profile_stream *stream) {
  if (!stream)
    return;
  loop_stall_meter_stop(&stream->stall_meter);
  call_sink_free(&stream->call_sink);
  cgroup_name_unref(stream->cgroup);
  table_free(&stream->announced);
  table_free(&stream->map_sizes);
  table_free(&stream->sent);
  stack_table_free(&stream->stacks);
  buffer_free(&stream->backlog);
  buffer_free(&stream->scratch);
  free(stream);
  stream_count--;
}

// Times count from the reply, or from a sample that came before it.
static void set_origin(struct profile_stream *stream, uint64_t time_ns) {
  if (LIKELY(stream->origin_ns))
    return;
  stream->origin_ns = time_ns;
  stream->sample_us = time_ns / NS_PER_US;
}

void profile_stream_open(struct profile_stream *stream, sonde_ProfileStarted *started,
                         uint64_t kernel_buffer_bytes) {
  stream->kernel_buffer_bytes = kernel_buffer_bytes;
  uint64_t now_ns = clock_now_ns();
  set_origin(stream, now_ns);
  started->start_unix_ns = clock_read_ns(CLOCK_REALTIME) - (now_ns - stream->origin_ns);
  stream->start_ns = stream->origin_ns;
  stream->flushed_ns = stream->totals_ns = stream->complete_ns = now_ns;
  struct utsname system;
  if (uname(&system) == 0)
    TEXT_COPY(started->host, system.nodename);
  text_make_printable(started->host);
  stream->sink->opened(stream->sink, stream, started, kernel_buffer_bytes);
}

void profile_stream_lose(struct profile_stream *stream, const char *reason, uint64_t count) {
  stream->totals.seen += count;
  tally_add(stream->totals.lost, &stream->totals.lost_count, reason, count);
}

void profile_stream_warn(struct profile_stream *stream, const char *what, uint64_t count) {
  tally_add(stream->totals.troubles, &stream->totals.troubles_count, what, count);
}

void profile_stream_cover(struct profile_stream *stream, uint64_t account_cpu_ns,
                          uint64_t account_kernel_ns, uint64_t sampled_cpu_ns) {
  stream->totals.account_cpu_ns += account_cpu_ns;
  stream->totals.account_kernel_ns += account_kernel_ns;
  stream->totals.sampled_cpu_ns += sampled_cpu_ns;
}

void profile_stream_slowed(struct profile_stream *stream, uint64_t duration_ns, uint32_t hz) {
  stream->totals.slowed_ns += duration_ns;
  if (hz && (!stream->totals.lowest_hz || hz < stream->totals.lowest_hz))
    stream->totals.lowest_hz = hz;
}

void profile_stream_spent(struct profile_stream *stream, uint64_t cpu_ns) {
  stream->spent_ns += cpu_ns;
}

static bool has_room(const struct profile_stream *stream) {
  return stream->backlog.size < LIMIT_CAPTURE_BACKLOG_BYTES;
}

bool profile_stream_has_room(const struct profile_stream *stream) {
  return has_room(stream);
}

void profile_stream_add_record(struct profile_stream *stream, unsigned record,
                               const pb_msgdesc_t *type, const void *message) {
  record_append_message(&stream->backlog, record, type, message);
}

void profile_stream_add_child_cpu(struct profile_stream *stream, uint64_t cpu_ns) {
  stream->start_cpu_ns -= cpu_ns;
}

bool profile_stream_admit(struct profile_stream *stream) {
  if (LIKELY(has_room(stream)))
    return true;
  profile_stream_lose(stream, "slow_client", 1);
  return false;
}

static void forget_numbers(struct profile_stream *stream) {
  stack_table_clear(&stream->stacks);
  stream->epoch++;
  stream->thread_count = 0;
  memset(stream->open_waits, 0, sizeof stream->open_waits);
}

static void start_over(struct profile_stream *stream) {
  forget_numbers(stream);
  record_append(&stream->backlog, sonde_ProfileRecord_PROFILE_RECORD_RESET, NULL, 0);
}

uint64_t profile_stream_restart(struct profile_stream *stream) {
  forget_numbers(stream);
  table_free(&stream->announced);
  table_free(&stream->map_sizes);
  table_free(&stream->sent);
  buffer_free(&stream->backlog);
  cgroup_name_unref(stream->cgroup);
  stream->cgroup = NULL;
  stream->weight = 0;
  stream->sent_multiple = 1;
  return stream->sample_us * NS_PER_US;
}

static void announce_module(struct profile_stream *stream, struct module *module) {
  if (!module || table_get(&stream->announced, module->id))
    return;
  sonde_Module description;
  module_describe(module, &description);
  int result = stream->sink->announce(stream->sink, module, &description);
  record_append_message(&stream->backlog, sonde_ProfileRecord_PROFILE_RECORD_MODULE,
                        sonde_Module_fields, &description);
  if (stream->backlog.failed || result < 0 || table_put(&stream->announced, module->id, module) < 0)
    stream->backlog.failed = true;
  if (module->kind == sonde_ModuleKind_MODULE_JIT)
    table_put(&stream->map_sizes, module->id, (void *)1);
  // The client should get its names while the file, and the connection, are still there.
  stream->is_urgent = true;
}

void profile_stream_announce(struct profile_stream *stream, struct module *module) {
  announce_module(stream, module);
}

void profile_stream_hurry(struct profile_stream *stream) {
  stream->is_urgent = true;
}

static bool is_unsent(struct profile_stream *stream, uint64_t key) {
  if (table_get(&stream->sent, key))
    return false;
  // Whatever is forgotten is only sent again.
  if (stream->sent.count >= LIMIT_CAPTURE_SENT_FUNCTIONS)
    table_free(&stream->sent);
  table_put(&stream->sent, key, stream);
  return true;
}

static void announce_function(struct profile_stream *stream, const struct unwind_frame *frame) {
  const struct module *module = frame->module;
  uint32_t number = (uint32_t)(frame->address >> RUNTIME_LINE_BITS);
  if (!is_unsent(stream, (uint64_t)module->id << 32 | number))
    return;
  sonde_RuntimeFunction function = {module->id, number};
  const char *stored = interner_key(&module->functions, number);
  memcpy(&function.first_line, stored, sizeof function.first_line);
  const char *name = stored + sizeof function.first_line;
  TEXT_COPY(function.name, name);
  TEXT_COPY(function.file, name + strlen(name) + 1);
  record_append_message(&stream->backlog, sonde_ProfileRecord_PROFILE_RECORD_FUNCTION,
                        sonde_RuntimeFunction_fields, &function);
}

void profile_stream_notice(struct profile_stream *stream, const char *sentence) {
  if (is_unsent(stream, hash_bytes(sentence, strlen(sentence))))
    record_append(&stream->backlog, sonde_ProfileRecord_PROFILE_RECORD_NOTICE, sentence,
                  strlen(sentence));
}

static void append_frames(struct profile_stream *stream, const struct stack *stack,
                          const struct stack_entry *entry) {
  buffer_clear(&stream->scratch);
  uint8_t *start = buffer_reserve(
      &stream->scratch, (1 + 2 * MIN(entry->new_frames, FRAMES_PER_RECORD)) * VARINT_MAX_BYTES);
  if (!start) {
    stream->backlog.failed = true;
    return;
  }
  uint8_t *at = varint_put(start, entry->new_caller);
  const void *announced = NULL;
  for (size_t i = entry->new_frames; i-- > 0;) {
    const struct unwind_frame *frame = &stack->frames[i];
    if (frame->module != announced)
      announce_module(stream, frame->module);
    announced = frame->module;
    if (announced && ((const struct module *)announced)->kind == sonde_ModuleKind_MODULE_RUNTIME)
      announce_function(stream, frame);
    at = varint_put(varint_put(at, frame_module_id(frame)), frame->address);
    if (i % FRAMES_PER_RECORD)
      continue;
    record_append(&stream->backlog, sonde_ProfileRecord_PROFILE_RECORD_FRAMES, start,
                  (size_t)(at - start));
    at = varint_put(start, entry->number - i);
  }
}

static void append_perf_map_size(struct profile_stream *stream, const struct sample *sample) {
  for (size_t i = 0; i < sample->stack.count; i++) {
    struct module *module = sample->stack.frames[i].module;
    if (!module || module->kind != sonde_ModuleKind_MODULE_JIT)
      continue;
    uint64_t size = module_perf_map_size(module, sample->header.time_ns);
    uintptr_t sent = (uintptr_t)table_get(&stream->map_sizes, module->id);
    uint8_t payload[2 * VARINT_MAX_BYTES];
    if (sent && sent != size + 1 &&
        table_put(&stream->map_sizes, module->id, (void *)(size + 1)) == 0)
      record_append(&stream->backlog, sonde_ProfileRecord_PROFILE_RECORD_PERF_MAP_SIZE, payload,
                    (size_t)(varint_put(varint_put(payload, module->id), size) - payload));
    return;
  }
}

static void append_cgroup(struct profile_stream *stream, struct cgroup_name *cgroup) {
  const char *path = cgroup_name_text(cgroup);
  if (strcmp(path, cgroup_name_text(stream->cgroup)) == 0)
    return;
  record_append(&stream->backlog, sonde_ProfileRecord_PROFILE_RECORD_CGROUP, path, strlen(path));
  if (stream->backlog.failed)
    return;
  cgroup_name_unref(stream->cgroup);
  stream->cgroup = cgroup_name_ref(cgroup);
}

static void append_thread(struct profile_stream *stream, struct thread *thread) {
  append_cgroup(stream, process_cgroup(thread->process));
  sonde_ProfileThread description = {thread->process->pid, thread->tid};
  TEXT_COPY(description.comm, thread->comm);
  text_make_printable(description.comm);
  record_append_message(&stream->backlog, sonde_ProfileRecord_PROFILE_RECORD_THREAD,
                        sonde_ProfileThread_fields, &description);
  thread->stream_epoch = stream->epoch;
  thread->stream_number = stream->thread_count++;
}

static uint32_t define_thread(struct profile_stream *stream, struct thread *thread) {
  if (thread->stream_epoch != stream->epoch)
    append_thread(stream, thread);
  return thread->stream_number;
}

uint32_t profile_stream_epoch(struct profile_stream *stream) {
  // After a failed allocation the client's tables may lack what ours have.
  if (UNLIKELY(stream->backlog.failed || stream->thread_count >= LIMIT_CAPTURE_THREADS)) {
    stream->backlog.failed = false;
    table_free(&stream->sent);
    start_over(stream);
  }
  return stream->epoch;
}

static inline int define_stack(struct profile_stream *stream, const struct stack *stack,
                               uint32_t *number) {
  profile_stream_epoch(stream);
  struct stack_entry entry = {0};
  int result = stack_table_intern(&stream->stacks, stack, &entry);
  if (UNLIKELY(result == -ENOSPC)) {
    start_over(stream);
    result = stack_table_intern(&stream->stacks, stack, &entry);
  }
  if (result == 0 && entry.new_frames)
    append_frames(stream, stack, &entry);
  if (UNLIKELY(stack->notice))
    profile_stream_notice(stream, stack->notice);
  if (UNLIKELY(stack->warning))
    profile_stream_warn(stream, stack->warning, 1);
  *number = entry.number;
  return result;
}

static inline void count_delivered(struct profile_stream *stream, enum truncation truncation,
                                   uint64_t count) {
  stream->totals.seen += count;
  stream->totals.delivered += count;
  if (truncation)
    tally_add(stream->totals.truncated, &stream->totals.truncated_count,
              truncation_name(truncation), count);
}

bool profile_stream_add(struct profile_stream *stream, const struct sample *sample,
                        uint32_t multiple) {
  struct thread *thread = sample->thread;
  const struct stack *stack = &sample->stack;
  uint64_t time_ns = sample->header.time_ns, weight = sample->header.running.weight;
  uint32_t number;
  int result = define_stack(stream, stack, &number);
  if (thread->stream_epoch != stream->epoch)
    append_thread(stream, thread);

  if (stream->map_sizes.count)
    append_perf_map_size(stream, sample);

  set_origin(stream, time_ns);
  uint64_t sample_us = MAX(time_ns / NS_PER_US, stream->sample_us);
  if (result == 0) {
    uint8_t payload[5 * VARINT_MAX_BYTES], *at = payload;
    at = varint_put(varint_put(at, thread->stream_number), number);
    at = varint_put(at, sample_us - stream->sample_us);
    if (weight != stream->weight || multiple != stream->sent_multiple)
      at = varint_put(at, weight);
    if (multiple != stream->sent_multiple)
      at = varint_put(at, multiple);
    record_append(&stream->backlog, sonde_ProfileRecord_PROFILE_RECORD_SAMPLE, payload,
                  (size_t)(at - payload));
  }
  if (UNLIKELY(result < 0 || stream->backlog.failed)) {
    profile_stream_lose(stream, "no_memory", 1);
    return false;
  }
  stream->sample_us = sample_us;
  stream->weight = weight;
  stream->sent_multiple = multiple;
  count_delivered(stream, stack->truncation, 1);
  return true;
}

struct held_stack profile_stream_hold(struct profile_stream *stream, const struct stack *stack) {
  uint32_t number;
  if (!has_room(stream) || define_stack(stream, stack, &number) < 0 || stream->backlog.failed)
    return (struct held_stack){0};
  return (struct held_stack){number, stream->epoch, stack->truncation};
}

enum {
  MOST_VARINTS = 6
};

static bool append_varints(struct profile_stream *stream, sonde_ProfileRecord type,
                           const uint64_t values[static MOST_VARINTS], size_t count) {
  uint8_t payload[MOST_VARINTS * VARINT_MAX_BYTES], *at = payload;
  for (size_t i = 0; i < count; i++)
    at = varint_put(at, values[i]);
  record_append(&stream->backlog, type, payload, (size_t)(at - payload));
  return !stream->backlog.failed;
}

void profile_stream_add_event(struct profile_stream *stream, const struct sample *sample) {
  uint32_t number;
  int result = define_stack(stream, &sample->stack, &number);
  uint64_t values[MOST_VARINTS] = {define_thread(stream, sample->thread), number,
                                   sample->header.event.trace_ns};
  if (result == 0 &&
      append_varints(stream, sonde_ProfileRecord_PROFILE_RECORD_EVENT_STACK, values, 3))
    count_delivered(stream, sample->stack.truncation, 1);
  else
    profile_stream_lose(stream, "no_memory", 1);
}

static uint64_t encode_time(const struct profile_stream *stream, uint64_t time_ns) {
  uint64_t time_us = time_ns / NS_PER_US, base_us = stream->sample_us;
  return time_us >= base_us ? 2 * (time_us - base_us) : 2 * (base_us - time_us) - 1;
}

static bool append_span(struct profile_stream *stream, sonde_ProfileRecord type,
                        struct thread *thread, const struct profile_span *span,
                        enum truncation *truncation) {
  if (!has_room(stream))
    return false;
  struct held_stack stack = span->stack;
  if (stack.epoch != profile_stream_epoch(stream))
    stack = (struct held_stack){STACK_TRUNCATED_ROOT, .truncation = TRUNCATION_NOT_SEEN};
  uint64_t values[] = {
      define_thread(stream, thread),     stack.number, span->state, span->count, span->weight,
      encode_time(stream, span->time_ns)};
  if (!append_varints(stream, type, values, ARRAY_SIZE(values) - !span->time_ns))
    return false;
  *truncation = stack.truncation;
  count_delivered(stream, stack.truncation, span->count);
  return true;
}

void profile_stream_add_span(struct profile_stream *stream, struct thread *thread,
                             const struct profile_span *span) {
  enum truncation truncation;
  if (!append_span(stream, sonde_ProfileRecord_PROFILE_RECORD_SPAN, thread, span, &truncation))
    profile_stream_lose(stream, has_room(stream) ? "no_memory" : "slow_client", span->count);
}

bool profile_stream_open_wait(struct profile_stream *stream, struct thread *thread,
                              const struct profile_span *span, struct profile_wait *wait) {
  enum truncation truncation;
  if (!append_span(stream, sonde_ProfileRecord_PROFILE_RECORD_WAIT, thread, span, &truncation))
    return false;
  *wait = (struct profile_wait){thread->stream_number, stream->epoch, truncation};
  stream->open_waits[truncation]++;
  return true;
}

bool profile_stream_extend_waits(struct profile_stream *stream, uint64_t count, uint64_t weight,
                                 uint64_t time_ns) {
  if (!has_room(stream) ||
      !append_varints(stream, sonde_ProfileRecord_PROFILE_RECORD_WAITS_GO_ON,
                      (uint64_t[MOST_VARINTS]){count, weight, encode_time(stream, time_ns)}, 3))
    return false;
  for (enum truncation truncation = 0; truncation < TRUNCATION_COUNT; truncation++)
    count_delivered(stream, truncation, count * stream->open_waits[truncation]);
  return true;
}

// This may pass the backlog's limit, by a few bytes for each wait that was opened within it.
void profile_stream_close_wait(struct profile_stream *stream, struct profile_wait *wait) {
  if (wait->epoch == stream->epoch) {
    stream->open_waits[wait->truncation]--;
    append_varints(stream, sonde_ProfileRecord_PROFILE_RECORD_WAIT_END,
                   (uint64_t[MOST_VARINTS]){wait->thread_number}, 1);
  }
  *wait = (struct profile_wait){0};
}

void profile_stream_add_long_wait(struct profile_stream *stream, sonde_ProfileWait *message,
                                  uint64_t start_ns, struct wait_side waiter,
                                  struct wait_side waker) {
  bool fits = waiter.thread && has_room(stream);
  if (fits) {
    uint32_t epoch = profile_stream_epoch(stream);
    message->thread = define_thread(stream, waiter.thread);
    message->stack = waiter.stack.epoch == epoch ? waiter.stack.number : STACK_TRUNCATED_ROOT;
    message->start_ns = (int64_t)(start_ns - stream->sample_us * NS_PER_US);
    message->waker_thread = waker.thread ? define_thread(stream, waker.thread) + 1 : 0;
    message->waker_stack = waker.stack.epoch == epoch ? waker.stack.number
                           : waker.thread             ? STACK_TRUNCATED_ROOT
                                                      : STACK_ROOT;
    record_append_message(&stream->backlog, sonde_ProfileRecord_PROFILE_RECORD_LONG_WAIT,
                          sonde_ProfileWait_fields, message);
  }
  profile_stream_warn(stream, "waits_lost", !fits || stream->backlog.failed);
}

static void totals_update(struct profile_stream *stream) {
  if (!stream->totals.end_reason[0])
    stream->totals.duration_ns = clock_now_ns() - stream->start_ns;
  stream->totals.agent_peak_rss_bytes =
      proc_own_memory_bytes("VmHWM") + stream->kernel_buffer_bytes;
  stream->totals.agent_cpu_ns = agent_cpu_ns() - stream->start_cpu_ns;
  stream->totals.longest_stall_ns = stream->stall_meter.longest_ns;
  stream->totals.longest_wall_stall_ns = stream->stall_meter.longest_wall_ns;
}

void profile_stream_flush(struct profile_stream *stream) {
  uint64_t now_ns = clock_now_ns();
  if (!stream->is_urgent && stream->backlog.size < FLUSH_BYTES &&
      now_ns < stream->flushed_ns + FLUSH_INTERVAL_MS * NS_PER_MS)
    return;
  if (stream->sink->wants_totals && now_ns >= stream->totals_ns + TOTALS_INTERVAL_MS * NS_PER_MS &&
      has_room(stream)) {
    stream->totals_ns = now_ns;
    totals_update(stream);
    record_append_message(&stream->backlog, sonde_ProfileRecord_PROFILE_RECORD_TOTALS,
                          sonde_ProfileTotals_fields, &stream->totals);
  }
  stream->flushed_ns = now_ns;
  stream->is_urgent = !stream->sink->take(stream->sink, &stream->backlog);
  memory_budget_enforce();
}

void profile_stream_flush_through(struct profile_stream *stream, uint64_t time_ns, bool is_urgent) {
  stream->complete_ns = MAX(stream->complete_ns, time_ns);
  stream->is_urgent |= is_urgent;
  profile_stream_flush(stream);
}

uint64_t profile_stream_complete_ns(const struct profile_stream *stream) {
  return stream->complete_ns;
}

void profile_stream_take_totals(struct profile_stream *stream, sonde_ProfileTotals *totals) {
  *totals = stream->totals;
  totals->agent_cpu_ns = stream->spent_ns;
  totals->agent_peak_rss_bytes = totals->longest_stall_ns = totals->longest_wall_stall_ns = 0;
  stream->spent_ns = 0;
  stream->totals = (sonde_ProfileTotals){0};
}

void profile_stream_stop(struct profile_stream *stream, const char *reason) {
  stream->complete_ns = clock_now_ns();
  stream->totals.duration_ns = stream->complete_ns - stream->start_ns;
  TEXT_COPY(stream->totals.end_reason, reason);
}

bool profile_stream_end(struct profile_stream *stream, uint64_t target_cpu_ns) {
  if (!stream->sink->take(stream->sink, &stream->backlog))
    return false;
  totals_update(stream);
  stream->totals.target_cpu_ns = target_cpu_ns;
  stream->sink->ended(stream->sink, &stream->totals);
  return true;
}

void profile_stream_fail(struct profile_stream *stream, int error, const char *sentence) {
  stream->sink->failed(stream->sink, error, sentence);
}
