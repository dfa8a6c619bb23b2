#include "profile/recording.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/text.h"
#include "proto/record.h"
#include <errno.h>
#include <limits.h>

// Limit: slots of a capture's timeline. Past it: pairs are merged.
#define LIMIT_RECORDING_SLOTS 1200U

void recording_free(struct recording *recording) {
  free(recording->modules);
  interner_free(&recording->frames);
  interner_free(&recording->stacks);
  interner_free(&recording->threads);
  interner_free(&recording->samples);
  interner_free(&recording->text);
  free(recording->sums);
  table_free(&recording->module_numbers);
  table_free(&recording->module_keys);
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

static int add_to_sum(struct recording *recording, const struct recorded_sample *sample,
                      struct recorded_sum more) {
  uint32_t index;
  int added = ARRAY_RESERVE(recording->sums, recording->sum_capacity, recording->samples.count + 1);
  if (added < 0 || (added = interner_add(&recording->samples, sample, sizeof *sample, &index)) < 0)
    return added;
  if (added)
    recording->sums[index] = (struct recorded_sum){0};
  recording->sums[index].count += more.count;
  recording->sums[index].weight += more.weight;
  return 0;
}

static int add_samples(struct recording *recording, const struct recorded_sample *sample,
                       uint64_t count, uint64_t weight) {
  if (!count)
    return 0;
  if (count > UINT64_MAX - recording->weighted_count)
    return -EPROTO;
  int result = add_to_sum(recording, sample, (struct recorded_sum){count, count * weight});
  recording->sample_count += result ? 0 : count;
  recording->weighted_count += result ? 0 : count;
  return result;
}

// Rows only merge, so each sum moves to its own place or an earlier one.
static int double_slots(struct recording *recording) {
  struct interner earlier = recording->samples;
  recording->samples = (struct interner){0};
  recording->slot_ns *= 2;
  int result = 0;
  for (uint32_t i = 0; result == 0 && i < earlier.count; i++) {
    struct recorded_sample sample = *(const struct recorded_sample *)interner_key(&earlier, i);
    sample.slot /= 2;
    result = add_to_sum(recording, &sample, recording->sums[i]);
  }
  interner_free(&earlier);
  return result;
}

static int read_sample(struct recording *recording, struct cursor payload) {
  uint64_t thread = cursor_varint(&payload), stack = cursor_varint(&payload);
  recording->time_ns += cursor_varint(&payload) * NS_PER_US;
  if (cursor_left(&payload))
    recording->weight = cursor_varint(&payload);
  if (cursor_left(&payload))
    recording->extra_multiple = cursor_varint(&payload) - 1;
  struct recorded_sample sample;
  if (payload.failed || recording->extra_multiple >= UINT32_MAX ||
      !sample_from_wire(recording, thread, stack, &sample))
    return -EPROTO;
  if (recording->to_ns &&
      (recording->time_ns < recording->from_ns || recording->time_ns >= recording->to_ns))
    return 0;
  uint64_t since_ns = recording->time_ns - recording->from_ns;
  while (recording->slot_ns && since_ns / recording->slot_ns >= LIMIT_RECORDING_SLOTS)
    if (double_slots(recording) < 0)
      return -ENOMEM;
  sample.slot = recording->slot_ns ? (uint32_t)(since_ns / recording->slot_ns) : 0;
  int result = add_samples(recording, &sample, 1 + recording->extra_multiple, recording->weight);
  recording->sample_count -= result ? 0 : recording->extra_multiple;
  return result;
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
  struct recorded_thread thread = {message.pid, message.tid, .cgroup = recording->cgroup};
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

static int read_cgroup(struct recording *recording, struct cursor payload) {
  char path[2 * PATH_MAX] = "";
  memcpy(path, payload.at, MIN(cursor_left(&payload), sizeof path - 1));
  recording->cgroup = path[0] ? keep_text(recording, path) : NULL;
  return path[0] && !recording->cgroup ? -ENOMEM : 0;
}

static int read_module(struct recording *recording, struct cursor payload) {
  sonde_Module message;
  if (!record_decode(payload, sonde_Module_fields, &message) || !message.id)
    return -EPROTO;
  if (table_get(&recording->module_numbers, message.id))
    return 0;
  // Each segment of a history has its modules again, perhaps under other ids.
  uint64_t key = message.kind == sonde_ModuleKind_MODULE_MISSING && recording->to_ns
                     ? hash_bytes(message.path, strlen(message.path))
                     : message.key;
  void *known = key ? table_get(&recording->module_keys, key) : NULL;
  if (known)
    return table_put(&recording->module_numbers, message.id, known);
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
      .key = message.key,
      .lowest_address = UINT64_MAX,
  };
  if (!module.path || !module.build_id || !module.problem || !module.boot_id ||
      ARRAY_RESERVE(recording->modules, recording->module_capacity, recording->module_count + 1) <
          0 ||
      table_put(&recording->module_numbers, message.id, (void *)(recording->module_count + 1)) < 0)
    return -ENOMEM;
  recording->modules[recording->module_count++] = module;
  return key ? table_put(&recording->module_keys, key, (void *)recording->module_count) : 0;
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
  case sonde_ProfileRecord_PROFILE_RECORD_CGROUP:
    return read_cgroup(recording, payload);
  default:
    return recording->read_other ? recording->read_other(recording->context, type, payload) : 0;
  }
}

int recording_feed(struct recording *recording, const uint8_t *bytes, size_t size) {
  return record_feed(&recording->pending, bytes, size, read_record, recording);
}

void recording_begin_stream(struct recording *recording) {
  buffer_free(&recording->pending);
  table_free(&recording->module_numbers);
  recording->wire_stacks.count = recording->wire_threads.count = 0;
  recording->weight = recording->extra_multiple = 0;
  recording->cgroup = NULL;
}

bool *recording_modules_in_use(const struct recording *recording) {
  AUTO_FREE bool *visited = calloc(recording->stacks.count + 1, sizeof *visited);
  bool *used = visited ? calloc(recording->module_count + 1, sizeof *used) : NULL;
  for (uint32_t i = 0; used && i < recording->samples.count; i++) {
    uint32_t at = ((const struct recorded_sample *)interner_key(&recording->samples, i))->stack;
    while (at < RECORDING_TRUNCATED_ROOT && !visited[at]) {
      const struct recorded_stack *stack = interner_key(&recording->stacks, at);
      const struct recorded_frame *frame = interner_key(&recording->frames, stack->frame);
      used[frame->module] = visited[at] = true;
      at = stack->caller;
    }
  }
  return used;
}
