#include "capture/recording.h"

#include "base/array.h"
#include "base/text.h"
#include "proto/record.h"
#include <errno.h>

void recording_free(struct recording *recording) {
  free(recording->modules);
  interner_free(&recording->frames);
  interner_free(&recording->stacks);
  interner_free(&recording->threads);
  interner_free(&recording->samples);
  interner_free(&recording->text);
  free(recording->sums);
  table_free(&recording->module_numbers);
  free(recording->wire_stacks.ours);
  free(recording->wire_threads.ours);
  free(recording->waits);
  buffer_free(&recording->pending);
  *recording = (struct recording){0};
}

void recording_clear_samples(struct recording *recording) {
  interner_free(&recording->samples);
}

static int renumbering_define(struct renumbering *numbers, struct interner *interner,
                              const void *key, size_t size, uint32_t *ours) {
  if (ARRAY_RESERVE(numbers->ours, numbers->capacity, numbers->count + 1) < 0 ||
      interner_add(interner, key, size, ours) < 0)
    return -ENOMEM;
  numbers->ours[numbers->count++] = *ours;
  return 0;
}

static bool stack_from_wire(const struct recording *recording, uint64_t number, uint32_t *stack) {
  if (number >= 2 + recording->wire_stacks.count)
    return false;
  *stack = number == 0   ? RECORDING_ROOT
           : number == 1 ? RECORDING_TRUNCATED_ROOT
                         : recording->wire_stacks.ours[number - 2];
  return true;
}

static bool sample_from_wire(const struct recording *recording, uint64_t thread, uint64_t stack,
                             struct recorded_sample *sample) {
  if (thread >= recording->wire_threads.count)
    return false;
  *sample = (struct recorded_sample){recording->wire_threads.ours[thread]};
  return stack_from_wire(recording, stack, &sample->stack);
}

static int add_samples(struct recording *recording, const struct recorded_sample *sample,
                       uint64_t count, uint64_t weight) {
  if (!count)
    return 0;
  if (count > UINT64_MAX - recording->sample_count)
    return -EPROTO;
  uint32_t index;
  int added = ARRAY_RESERVE(recording->sums, recording->sum_capacity, recording->samples.count + 1);
  if (added < 0 || (added = interner_add(&recording->samples, sample, sizeof *sample, &index)) < 0)
    return added;
  if (added)
    recording->sums[index] = (struct recorded_sum){0};
  recording->sums[index].count += count;
  recording->sums[index].weight += count * weight;
  recording->sample_count += count;
  return 0;
}

static int read_sample(struct recording *recording, struct cursor payload) {
  uint64_t thread = cursor_varint(&payload), stack = cursor_varint(&payload);
  cursor_varint(&payload); // the time
  if (cursor_left(&payload))
    recording->weight = cursor_varint(&payload);
  struct recorded_sample sample;
  if (payload.failed || !sample_from_wire(recording, thread, stack, &sample))
    return -EPROTO;
  return add_samples(recording, &sample, 1, recording->weight);
}

static int read_span(struct recording *recording, struct cursor payload, bool stays_open) {
  uint64_t thread = cursor_varint(&payload), stack = cursor_varint(&payload);
  uint64_t state = cursor_varint(&payload);
  uint64_t count = cursor_varint(&payload), weight = cursor_varint(&payload);
  struct recorded_sample sample;
  if (payload.failed || !sample_from_wire(recording, thread, stack, &sample))
    return -EPROTO;
  // A later agent may know more kinds of wait.
  sample.state =
      state <= _sonde_ThreadState_MAX ? (uint32_t)state : sonde_ThreadState_THREAD_WAITING;
  if (stays_open)
    recording->waits[thread] = (struct recorded_wait){true, sample.state, stack};
  return add_samples(recording, &sample, count, weight);
}

static int read_waits_go_on(struct recording *recording, struct cursor payload) {
  uint64_t count = cursor_varint(&payload), weight = cursor_varint(&payload);
  int result = payload.failed ? -EPROTO : 0;
  for (size_t i = 0; result == 0 && i < recording->wire_threads.count; i++) {
    const struct recorded_wait *wait = &recording->waits[i];
    struct recorded_sample sample;
    if (wait->is_open && sample_from_wire(recording, i, wait->wire_stack, &sample)) {
      sample.state = wait->state;
      result = add_samples(recording, &sample, count, weight);
    }
  }
  return result;
}

static int read_wait_end(struct recording *recording, struct cursor payload) {
  uint64_t thread = cursor_varint(&payload);
  if (payload.failed || thread >= recording->wire_threads.count)
    return -EPROTO;
  recording->waits[thread].is_open = false;
  return 0;
}

static int read_frames(struct recording *recording, struct cursor payload) {
  struct recorded_stack stack;
  if (!stack_from_wire(recording, cursor_varint(&payload), &stack.caller))
    return -EPROTO;
  while (cursor_left(&payload)) {
    uint64_t module_id = cursor_varint(&payload);
    struct recorded_frame frame = {cursor_varint(&payload),
                                   (uintptr_t)table_get(&recording->module_numbers, module_id)};
    if (payload.failed || (module_id && !frame.module))
      return -EPROTO;
    if (frame.module) {
      struct recorded_module *module = &recording->modules[frame.module - 1];
      module->frame_count++;
      module->lowest_address = MIN(module->lowest_address, frame.address);
      module->highest_address = MAX(module->highest_address, frame.address);
    }
    uint32_t defined;
    if (interner_add(&recording->frames, &frame, sizeof frame, &stack.frame) < 0 ||
        renumbering_define(&recording->wire_stacks, &recording->stacks, &stack, sizeof stack,
                           &defined) < 0)
      return -ENOMEM;
    stack.caller = defined;
  }
  return 0;
}

static int read_thread(struct recording *recording, struct cursor payload) {
  sonde_ProfileThread message;
  if (!record_decode(payload, sonde_ProfileThread_fields, &message))
    return -EPROTO;
  struct recorded_thread thread = {message.pid, message.tid};
  TEXT_COPY(thread.comm, message.comm);
  if (ARRAY_RESERVE(recording->waits, recording->wait_capacity, recording->wire_threads.count + 1) <
      0)
    return -ENOMEM;
  recording->waits[recording->wire_threads.count].is_open = false;
  uint32_t defined;
  return renumbering_define(&recording->wire_threads, &recording->threads, &thread, sizeof thread,
                            &defined);
}

static const char *keep_text(struct recording *recording, char *text) {
  text_make_printable(text);
  return interner_text(&recording->text, text);
}

static int read_module(struct recording *recording, struct cursor payload) {
  sonde_Module message;
  if (!record_decode(payload, sonde_Module_fields, &message) || !message.id)
    return -EPROTO;
  if (table_get(&recording->module_numbers, message.id))
    return 0;
  char build_id[2 * sizeof message.build_id.bytes + 1];
  text_from_bytes_hex(build_id, message.build_id.bytes,
                      MIN(message.build_id.size, sizeof message.build_id.bytes));
  struct recorded_module module = {
      .id = message.id,
      .kind = message.kind,
      .path = keep_text(recording, message.path),
      .build_id = keep_text(recording, build_id),
      .problem = keep_text(recording, message.problem),
      .boot_id = keep_text(recording, message.boot_id),
      .size = message.size,
      .debug_size = message.debug_size,
      .device = message.device,
      .inode = message.inode,
      .modified_ns = message.modified_ns,
      .lowest_address = UINT64_MAX,
  };
  if (!module.path || !module.build_id || !module.problem || !module.boot_id ||
      ARRAY_RESERVE(recording->modules, recording->module_capacity, recording->module_count + 1) <
          0 ||
      table_put(&recording->module_numbers, message.id, (void *)(recording->module_count + 1)) < 0)
    return -ENOMEM;
  recording->modules[recording->module_count++] = module;
  return 0;
}

static int read_totals(struct recording *recording, struct cursor payload) {
  sonde_ProfileTotals totals;
  if (!record_decode(payload, sonde_ProfileTotals_fields, &totals))
    return -EPROTO;
  recording->totals = totals;
  return 0;
}

static int read_record(void *context, uint64_t type, struct cursor payload) {
  struct recording *recording = context;
  switch (type) {
  case sonde_ProfileRecord_PROFILE_RECORD_SAMPLE:
    return read_sample(recording, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_FRAMES:
    return read_frames(recording, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_THREAD:
    return read_thread(recording, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_MODULE:
    return read_module(recording, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_TOTALS:
    return read_totals(recording, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_RESET:
    recording->wire_stacks.count = recording->wire_threads.count = 0;
    return 0;
  case sonde_ProfileRecord_PROFILE_RECORD_SPAN:
  case sonde_ProfileRecord_PROFILE_RECORD_WAIT:
    return read_span(recording, payload, type == sonde_ProfileRecord_PROFILE_RECORD_WAIT);
  case sonde_ProfileRecord_PROFILE_RECORD_WAITS_GO_ON:
    return read_waits_go_on(recording, payload);
  case sonde_ProfileRecord_PROFILE_RECORD_WAIT_END:
    return read_wait_end(recording, payload);
  default:
    return 0;
  }
}

int recording_feed(struct recording *recording, const uint8_t *bytes, size_t size) {
  return record_feed(&recording->pending, bytes, size, read_record, recording);
}
