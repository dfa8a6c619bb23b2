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

static int read_sample(struct recording *recording, struct cursor payload) {
  uint64_t thread = cursor_varint(&payload), stack = cursor_varint(&payload);
  cursor_varint(&payload); // the time
  if (cursor_left(&payload))
    recording->weight = cursor_varint(&payload);
  struct recorded_sample sample;
  if (payload.failed || thread >= recording->wire_threads.count ||
      !stack_from_wire(recording, stack, &sample.stack))
    return -EPROTO;
  sample.thread = recording->wire_threads.ours[thread];

  uint32_t index;
  int added = ARRAY_RESERVE(recording->sums, recording->sum_capacity, recording->samples.count + 1);
  if (added < 0 || (added = interner_add(&recording->samples, &sample, sizeof sample, &index)) < 0)
    return added;
  if (added)
    recording->sums[index] = (struct recorded_sum){0};
  recording->sums[index].count++;
  recording->sums[index].weight += recording->weight;
  recording->sample_count++;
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
  default:
    return 0;
  }
}

int recording_feed(struct recording *recording, const uint8_t *bytes, size_t size) {
  return record_feed(&recording->pending, bytes, size, read_record, recording);
}
