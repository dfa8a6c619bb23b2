// A memory capture's stream, from its records to the rows of the estimate. An input is a script of
// well-framed records with any values in them, since few random streams get past the first.
#include "fuzz/harness.h"
#include "heap/estimate.h"
#include "profile/heap_profile.h"
#include "proto/record.h"
#include <assert.h>
#include <math.h>

#define ADD(record, type, ...)                                                                     \
  record_append_message(stream, sonde_HeapRecord_HEAP_RECORD_##record, sonde_##type##_fields,      \
                        &(sonde_##type){__VA_ARGS__})

struct script {
  struct cursor bytes;
  uint64_t time_ns, last_id, last_touch;
  sonde_HeapWindow windows[2];
};

static uint8_t small(struct script *script, unsigned bound) {
  return (uint8_t)(cursor_u8(&script->bytes) % bound);
}

static uint64_t amount(struct script *script) {
  uint8_t byte = cursor_u8(&script->bytes);
  return (uint64_t)(byte & 7) << (byte >> 3) * 2;
}

static void add_sample(struct script *script, struct buffer *stream) {
  AUTO_BUFFER struct buffer sample = {0};
  uint64_t fields[] = {0, small(script, 2), 0, amount(script), 1U + small(script, 4)};
  for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
    buffer_append_varint(&sample, fields[i]);
  record_append(stream, sonde_ProfileRecord_PROFILE_RECORD_SAMPLE, sample.data, sample.size);
}

static uint64_t address(struct script *script) {
  return (uint64_t)cursor_u8(&script->bytes) << 11;
}

static void add_block(struct script *script, struct buffer *stream) {
  add_sample(script, stream);
  ADD(BLOCK, HeapBlock, ++script->last_id, small(script, 3) / 2U, script->time_ns, small(script, 2),
      small(script, 16), amount(script), address(script));
}

static void add_window(struct script *script, struct buffer *stream) {
  sonde_HeapCalls calls = small(script, 2);
  sonde_HeapWindow *window = &script->windows[calls];
  if (window->start_ns && !window->end_ns)
    *window = (sonde_HeapWindow){calls,          window->start_ns, script->time_ns,
                                 amount(script), amount(script),   small(script, 255) - 100,
                                 amount(script), amount(script)};
  else
    *window = (sonde_HeapWindow){calls, script->time_ns};
  record_append_message(stream, sonde_HeapRecord_HEAP_RECORD_WINDOW, sonde_HeapWindow_fields,
                        window);
}

static void add_record(struct script *script, struct buffer *stream) {
  uint8_t choice = cursor_u8(&script->bytes);
  script->time_ns += (uint64_t)(choice >> 4) << 22;
  uint64_t id = script->last_id - (choice % 16 >= 12 ? small(script, 8) : 0);
  switch (choice % 16) {
  case 0:
    ADD(PROCESS, HeapProcess, 1, script->time_ns, small(script, 2));
    break;
  case 1:
    ADD(EXIT, HeapExit, small(script, 2), script->time_ns, small(script, 2));
    break;
  case 2:
  case 3:
    add_window(script, stream);
    break;
  case 4:
  case 5:
    ADD(USAGE, HeapUsage, small(script, 3) / 2U, script->time_ns, amount(script), amount(script),
        small(script, 2));
    break;
  case 6:
    buffer_append_byte(stream, cursor_u8(&script->bytes));
    break;
  case 10:
    add_sample(script, stream);
    ADD(TOUCH, HeapTouch, ++script->last_touch, small(script, 3) / 2U, script->time_ns,
        address(script));
    break;
  case 11:
    ADD(PAGE, HeapPage, script->last_touch - small(script, 4), amount(script), small(script, 5),
        (uint32_t)amount(script), small(script, 2));
    break;
  case 12:
    ADD(RESIDENT, HeapResident, id, amount(script));
    break;
  case 13:
  case 14:
    ADD(FREE, HeapFree, id, script->time_ns, small(script, 4), amount(script));
    break;
  default:
    add_block(script, stream);
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  AUTO_BUFFER struct buffer records = {0};
  struct buffer *stream = &records;
  struct script script = {cursor_make(data, size), 1};
  record_append(stream, sonde_ProfileRecord_PROFILE_RECORD_THREAD, "", 0);
  ADD(PROCESS, HeapProcess, 1, 1, true);
  ADD(PROCESS, HeapProcess, 2, 1, false);
  while (cursor_left(&script.bytes))
    add_record(&script, stream);

  CLEANUP(recording_free) struct recording recording = {0};
  CLEANUP(heap_observations_free) struct heap_observations seen = {0};
  struct sample_table *table = &recording.samples.table;
  struct heap_estimate estimate;
  sample_table_keep_times(table, PROFILE_TIMES_COARSE);
  heap_observations_feed(&seen, &recording, records.data, records.size);
  int result = heap_estimate_build(&estimate, &seen, &recording.samples, script.time_ns, size % 2);
  assert(result == 0);
  assert(isfinite(estimate.allocated_bytes) && estimate.held_bytes >= 0);
  assert(estimate.held_bytes <= estimate.allocated_bytes * 1.001);
  // Whatever is not held has been freed.
  uint64_t balance = 0;
  for (const struct profile_sample *row = table->rows; row && row < table->rows + table->row_count;
       row++)
    balance += strcmp(row->state, HEAP_STATE_FREED) == 0       ? -row->count
               : strcmp(row->state, HEAP_STATE_ALLOCATED) == 0 ? row->count
                                                               : 0;
  assert(balance == 0 || estimate.allocated_bytes > 1e18);
  return 0;
}
