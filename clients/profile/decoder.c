#include "profile/decoder.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/text.h"
#include "proto/record.h"
#include <errno.h>
#include <limits.h>

// Limit: stack nodes, or threads, that an agent defines without starting over. Past it: the stream
// is malformed.
#define LIMIT_STREAM_DEFINITIONS (4 * 1024 * 1024)
// Limit: notices from the agent in one capture. Past it: the rest are not shown.
#define LIMIT_STREAM_NOTICES 16U

void profile_decoder_free(struct profile_decoder *decoder) {
  free(decoder->modules);
  free(decoder->stacks);
  free(decoder->threads);
  interner_free(&decoder->text);
  table_free(&decoder->module_numbers);
  table_free(&decoder->module_keys);
  table_free(&decoder->function_numbers);
  interner_free(&decoder->functions);
  interner_free(&decoder->notices);
  buffer_free(&decoder->pending);
  *decoder = (struct profile_decoder){0};
}

static uint32_t stack_at(const struct profile_decoder *decoder, uint64_t number,
                         struct cursor *payload) {
  if (number >= 2 + decoder->stack_count)
    cursor_fail(payload);
  return number == 0 ? DECODED_ROOT : number == 1 ? DECODED_TRUNCATED_ROOT : (uint32_t)number - 2;
}

static uint32_t take_stack(const struct profile_decoder *decoder, struct cursor *payload) {
  return stack_at(decoder, cursor_varint(payload), payload);
}

static uint32_t take_thread(const struct profile_decoder *decoder, struct cursor *payload) {
  uint64_t number = cursor_varint(payload);
  if (number >= decoder->thread_count)
    cursor_fail(payload);
  return (uint32_t)number;
}

static void advance_thread(struct profile_decoder *decoder, uint32_t thread, uint64_t time_ns) {
  decoder->threads[thread].time_ns = time_ns;
  decoder->latest_ns = MAX(decoder->latest_ns, time_ns);
}

static int read_sample(struct profile_decoder *decoder, struct cursor payload) {
  struct decoded_sample sample = {take_thread(decoder, &payload)};
  sample.stack = take_stack(decoder, &payload);
  sample.time_ns = decoder->time_ns += cursor_varint(&payload) * NS_PER_US;
  if (cursor_left(&payload))
    decoder->weight = cursor_varint(&payload);
  if (cursor_left(&payload))
    decoder->extra_multiple = cursor_varint(&payload) - 1;
  if (payload.failed || decoder->extra_multiple >= UINT32_MAX)
    return -EPROTO;
  sample.count = 1 + decoder->extra_multiple;
  sample.weight = decoder->weight;
  advance_thread(decoder, sample.thread, sample.time_ns);
  return decoder->take(decoder->context, &sample);
}

// The rest of `payload` may be the span's time. If not: a thread's samples by wall clock leave no
// gap, so it starts where the last one ended; and a thread's first span is sent when it has just
// passed.
static int take_span(struct profile_decoder *decoder, struct decoded_sample span,
                     struct cursor payload) {
  uint64_t length_ns = span.count * span.weight, now_ns = MAX(decoder->latest_ns, decoder->time_ns);
  span.is_span = true;
  span.time_ns = decoder->threads[span.thread].time_ns ?: now_ns - MIN(now_ns, length_ns);
  if (cursor_left(&payload)) {
    uint64_t zigzag = cursor_varint(&payload), step_ns = (zigzag / 2 + zigzag % 2) * NS_PER_US;
    span.time_ns =
        zigzag % 2 ? decoder->time_ns - MIN(decoder->time_ns, step_ns) : decoder->time_ns + step_ns;
  }
  advance_thread(decoder, span.thread, span.time_ns + length_ns);
  return span.count ? decoder->take(decoder->context, &span) : 0;
}

static int read_span(struct profile_decoder *decoder, struct cursor payload, bool stays_open) {
  struct decoded_sample span = {take_thread(decoder, &payload)};
  span.stack = take_stack(decoder, &payload);
  uint64_t state = cursor_varint(&payload);
  // A later agent may know more kinds of wait.
  span.state =
      state <= _sonde_ThreadState_MAX ? (sonde_ThreadState)state : sonde_ThreadState_THREAD_WAITING;
  span.count = cursor_varint(&payload);
  span.weight = cursor_varint(&payload);
  if (payload.failed)
    return -EPROTO;
  if (stays_open) {
    struct decoded_thread *thread = &decoder->threads[span.thread];
    thread->is_waiting = true;
    thread->wait_stack = span.stack;
    thread->wait_state = span.state;
  }
  return take_span(decoder, span, payload);
}

static int read_waits_go_on(struct profile_decoder *decoder, struct cursor payload) {
  uint64_t count = cursor_varint(&payload), weight = cursor_varint(&payload);
  int result = payload.failed ? -EPROTO : 0;
  for (uint32_t i = 0; result == 0 && i < decoder->thread_count; i++) {
    const struct decoded_thread *thread = &decoder->threads[i];
    if (thread->is_waiting)
      result = take_span(decoder,
                         (struct decoded_sample){i, thread->wait_stack, thread->wait_state,
                                                 .count = count, .weight = weight},
                         payload);
  }
  return result;
}

static int read_wait_end(struct profile_decoder *decoder, struct cursor payload) {
  uint32_t thread = take_thread(decoder, &payload);
  if (payload.failed)
    return -EPROTO;
  decoder->threads[thread].is_waiting = false;
  return 0;
}

static int read_long_wait(struct profile_decoder *decoder, struct cursor payload) {
  sonde_ProfileWait message;
  if (!record_decode(payload, sonde_ProfileWait_fields, &message) ||
      message.thread >= decoder->thread_count || message.waker_thread > decoder->thread_count)
    return -EPROTO;
  uint64_t start_ns = decoder->time_ns + (uint64_t)message.start_ns;
  struct profile_wait wait = {
      .start_unix_ns = start_ns <= INT64_MAX ? start_ns : 0,
      .duration_ns = message.duration_ns,
      .runnable_ns = message.runnable_ns,
      .key =
          message.key ? hash_u64(message.key) + decoder->threads[message.thread].identity.tid : 0,
      .thread = message.thread,
      .stack = stack_at(decoder, message.stack, &payload),
      .waker_thread = message.waker_thread - 1,
      .waker_stack = stack_at(decoder, message.waker_stack, &payload),
  };
  profile_wait_set_codes(&wait, message.state, message.cause,
                         (message.began_earlier ? WAIT_BEGAN_EARLIER : 0U) |
                             (message.is_unfinished ? WAIT_IS_UNFINISHED : 0U) |
                             (message.was_throttled ? WAIT_WAS_THROTTLED : 0U));
  return payload.failed ? -EPROTO : decoder->take_wait(decoder->context, wait);
}

static uint64_t function_key(uint64_t module_id, uint64_t number) {
  return module_id << 32 | (uint32_t)number;
}

// Each process has its own numbers for functions, and ours are the same for all.
static bool renumber_function(const struct profile_decoder *decoder, uint64_t module_id,
                              uint64_t *address) {
  uint64_t ours = (uintptr_t)table_get(&decoder->function_numbers,
                                       function_key(module_id, *address >> RUNTIME_LINE_BITS));
  *address = (ours - 1) << RUNTIME_LINE_BITS | *address % (1U << RUNTIME_LINE_BITS);
  return ours != 0;
}

static int read_frames(struct profile_decoder *decoder, struct cursor payload) {
  uint32_t caller = take_stack(decoder, &payload);
  while (cursor_left(&payload)) {
    uint64_t module_id = cursor_varint(&payload);
    struct recorded_frame frame = {cursor_varint(&payload),
                                   (uintptr_t)table_get(&decoder->module_numbers, module_id)};
    if (payload.failed || (module_id && !frame.module) ||
        decoder->stack_count == (size_t)LIMIT_STREAM_DEFINITIONS)
      return -EPROTO;
    if (frame.module &&
        decoder->modules[frame.module - 1].kind == sonde_ModuleKind_MODULE_RUNTIME &&
        !renumber_function(decoder, module_id, &frame.address))
      frame = (struct recorded_frame){0};
    if (frame.module) {
      struct recorded_module *module = &decoder->modules[frame.module - 1];
      module->frame_count++;
      module->lowest_address = MIN(module->lowest_address, frame.address);
      module->highest_address = MAX(module->highest_address, frame.address);
    }
    if (ARRAY_RESERVE(decoder->stacks, decoder->stack_capacity, decoder->stack_count + 1) < 0)
      return -ENOMEM;
    decoder->stacks[decoder->stack_count] = (struct decoded_stack){frame, caller};
    caller = (uint32_t)decoder->stack_count++;
  }
  return payload.failed ? -EPROTO : 0;
}

static int read_thread(struct profile_decoder *decoder, struct cursor payload) {
  sonde_ProfileThread message;
  if (!record_decode(payload, sonde_ProfileThread_fields, &message) ||
      decoder->thread_count == (size_t)LIMIT_STREAM_DEFINITIONS)
    return -EPROTO;
  struct decoded_thread thread = {{message.pid, message.tid, .cgroup = decoder->cgroup}};
  TEXT_COPY(thread.identity.comm, message.comm);
  if (ARRAY_RESERVE(decoder->threads, decoder->thread_capacity, decoder->thread_count + 1) < 0)
    return -ENOMEM;
  decoder->threads[decoder->thread_count++] = thread;
  return 0;
}

static const char *keep_text(struct profile_decoder *decoder, char *text) {
  text_make_printable(text);
  return interner_text(&decoder->text, text);
}

static int read_cgroup(struct profile_decoder *decoder, struct cursor payload) {
  char path[2 * PATH_MAX] = "";
  memcpy(path, payload.at, MIN(cursor_left(&payload), sizeof path - 1));
  decoder->cgroup = path[0] ? keep_text(decoder, path) : NULL;
  return path[0] && !decoder->cgroup ? -ENOMEM : 0;
}

static int read_perf_map_size(struct profile_decoder *decoder, struct cursor payload) {
  uintptr_t number = (uintptr_t)table_get(&decoder->module_numbers, cursor_varint(&payload));
  uint64_t size = cursor_varint(&payload);
  if (payload.failed || !number)
    return -EPROTO;
  struct recorded_module *module = &decoder->modules[number - 1];
  decoder->perf_map_epoch += size != module->perf_map_size;
  module->perf_map_size = size;
  module->first_perf_map_size = module->first_perf_map_size ?: size;
  return 0;
}

static int read_module(struct profile_decoder *decoder, struct cursor payload) {
  sonde_Module message;
  if (!record_decode(payload, sonde_Module_fields, &message) || !message.id)
    return -EPROTO;
  if (table_get(&decoder->module_numbers, message.id))
    return 0;
  // Each segment of a history has its modules again, perhaps under other ids.
  uint64_t key = message.kind == sonde_ModuleKind_MODULE_RUNTIME ||
                         (message.kind == sonde_ModuleKind_MODULE_MISSING && decoder->is_history)
                     ? hash_bytes(message.path, strlen(message.path))
                     : message.key;
  void *known = key ? table_get(&decoder->module_keys, key) : NULL;
  if (known)
    return table_put(&decoder->module_numbers, message.id, known);
  char build_id[2 * sizeof message.build_id.bytes + 1];
  text_from_bytes_hex(build_id, message.build_id.bytes,
                      MIN(message.build_id.size, sizeof message.build_id.bytes));
  struct recorded_module module = {
      .id = message.id,
      .kind = message.kind,
      .path = keep_text(decoder, message.path),
      .build_id = keep_text(decoder, build_id),
      .problem = keep_text(decoder, message.problem),
      .boot_id = keep_text(decoder, message.boot_id),
      .size = message.size,
      .debug_size = message.debug_size,
      .device = message.device,
      .inode = message.inode,
      .modified_ns = message.modified_ns,
      .key = message.key,
      .lowest_address = UINT64_MAX,
  };
  if (!module.path || !module.build_id || !module.problem || !module.boot_id ||
      ARRAY_RESERVE(decoder->modules, decoder->module_capacity, decoder->module_count + 1) < 0 ||
      table_put(&decoder->module_numbers, message.id, (void *)(decoder->module_count + 1)) < 0)
    return -ENOMEM;
  decoder->modules[decoder->module_count++] = module;
  return key ? table_put(&decoder->module_keys, key, (void *)decoder->module_count) : 0;
}

static int read_function(struct profile_decoder *decoder, struct cursor payload) {
  sonde_RuntimeFunction message;
  if (!record_decode(payload, sonde_RuntimeFunction_fields, &message))
    return -EPROTO;
  struct recorded_function function = {keep_text(decoder, message.name),
                                       keep_text(decoder, message.file)};
  uint32_t index;
  if (!function.name || !function.file ||
      interner_add(&decoder->functions, &function, sizeof function, &index) < 0)
    return -ENOMEM;
  return table_put(&decoder->function_numbers, function_key(message.module, message.number),
                   (void *)((uintptr_t)index + 1));
}

static int read_notice(struct profile_decoder *decoder, struct cursor payload) {
  char sentence[KIB] = "";
  memcpy(sentence, payload.at, MIN(cursor_left(&payload), sizeof sentence - 1));
  text_make_printable(sentence);
  return decoder->notices.count == LIMIT_STREAM_NOTICES ||
                 interner_text(&decoder->notices, sentence)
             ? 0
             : -ENOMEM;
}

static int read_totals(struct profile_decoder *decoder, struct cursor payload) {
  sonde_ProfileTotals totals;
  if (!record_decode(payload, sonde_ProfileTotals_fields, &totals))
    return -EPROTO;
  decoder->totals = totals;
  return 0;
}

static void start_over(struct profile_decoder *decoder) {
  decoder->stack_count = decoder->thread_count = 0;
  decoder->epoch++;
}

static int read_record(void *context, uint64_t type, struct cursor payload) {
  struct profile_decoder *decoder = context;
  switch (type) {
  case sonde_ProfileRecord_PROFILE_RECORD_SAMPLE:
    return read_sample(decoder, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_FRAMES:
    return read_frames(decoder, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_THREAD:
    return read_thread(decoder, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_MODULE:
    return read_module(decoder, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_TOTALS:
    return read_totals(decoder, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_RESET:
    start_over(decoder);
    return 0;
  case sonde_ProfileRecord_PROFILE_RECORD_SPAN:
  case sonde_ProfileRecord_PROFILE_RECORD_WAIT:
    return read_span(decoder, payload, type == sonde_ProfileRecord_PROFILE_RECORD_WAIT);
  case sonde_ProfileRecord_PROFILE_RECORD_WAITS_GO_ON:
    return read_waits_go_on(decoder, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_WAIT_END:
    return read_wait_end(decoder, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_LONG_WAIT:
    return decoder->take_wait ? read_long_wait(decoder, payload) : 0;
  case sonde_ProfileRecord_PROFILE_RECORD_CGROUP:
    return read_cgroup(decoder, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_FUNCTION:
    return read_function(decoder, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_PERF_MAP_SIZE:
    return read_perf_map_size(decoder, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_NOTICE:
    return read_notice(decoder, payload);
  default:
    return decoder->read_other ? decoder->read_other(decoder->other_context, type, payload) : 0;
  }
}

int profile_decoder_feed(struct profile_decoder *decoder, const uint8_t *bytes, size_t size) {
  return record_feed(&decoder->pending, bytes, size, read_record, decoder);
}

void profile_decoder_begin_stream(struct profile_decoder *decoder) {
  buffer_free(&decoder->pending);
  table_free(&decoder->module_numbers);
  table_free(&decoder->function_numbers);
  start_over(decoder);
  decoder->weight = decoder->extra_multiple = decoder->time_ns = decoder->latest_ns = 0;
  decoder->cgroup = NULL;
}
