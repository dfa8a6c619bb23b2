#include "unwind/go_rules.h"

#include "unwind/instruction.h"
#include <errno.h>

struct place {
  struct go_function function;
  struct go_value size;
  char name[24]; // long enough for the names that matter here
};

static int place_find(const struct go_table *table, struct code *code, uint64_t address,
                      struct place *place) {
  struct go_function *function = &place->function;
  *place = (struct place){0};
  int result = go_table_function(table, code->blocks, address, function);
  if (result < 0)
    return result;
  bool is_read =
      !block_cache_read_some(code->blocks, &table->part.bytes, function->name, place->name,
                             sizeof place->name - 1)
           .failed &&
      go_table_value(table, code->blocks, function, function->frame_sizes, address, &place->size);
  *code->work += place->size.bytes_read * 4;
  return is_read && place->size.value <= INT32_MAX / 2 ? 0 : -EBADMSG;
}

static bool place_is(const struct place *place, const char *name) {
  return strcmp(place->name, name) == 0;
}

static enum go_frame frame_kind(const struct place *place) {
  if (place_is(place, "runtime.asyncPreempt"))
    return GO_FRAME_PREEMPTS;
  return place_is(place, "runtime.sigpanic") ? GO_FRAME_PANICS : GO_FRAME_PLAIN;
}

enum lookup go_rules_find(const struct go_table *table, struct code *code, uint64_t address,
                          struct row *row) {
  struct place place;
  int result = place_find(table, code, address, &place);
  if (result == -ENOENT)
    row_exclude(row, address, place.function.start, place.function.end);
  if (result < 0)
    return result == -ENOENT ? LOOKUP_NONE : LOOKUP_BAD;
  row->start = MAX(row->start, place.size.start);
  row->end = MIN(row->end, place.size.end);
  if (place.size.value < 0)
    return LOOKUP_NONE;
  arch_go_frame(row, place.size.value, frame_kind(&place));
  row->has_left_stack = place.function.flags & GO_FLAG_WRITES_SP;
  row->is_clone_return = place_is(&place, "runtime.clone");
  // mcall abandons its goroutine to run the scheduler. sigtramp ends only Go's own tracebacks.
  if (place_is(&place, "runtime.mcall") ||
      ((place.function.flags & GO_FLAG_TOP_FRAME) && !place_is(&place, "runtime.sigtramp")))
    row_set_root(row);
  return LOOKUP_FOUND;
}

// The frame is there, but the frame pointer is yet to be saved or set, or has been restored.
static bool is_between_records(struct code *code, uint64_t address) {
  struct instruction next = arch_decode(code_at(code, address));
  if (next.operation == OPERATION_STORE)
    return next.destination == ARCH_SP && next.source == ARCH_FP;
  if (next.operation != OPERATION_MOVE || next.source != ARCH_SP)
    return false;
  return next.destination == ARCH_FP ||
         (next.destination == ARCH_SP &&
          arch_decode(code_at(code, address + next.length)).operation == OPERATION_RETURN);
}

uint32_t go_rules_record(const struct go_table *table, struct code *code, uint64_t address,
                         bool is_interrupted) {
  struct place place;
  if (place_find(table, code, address, &place) < 0 || place.size.value < 0)
    return GO_RECORD_NOT_GO;
  if (place_is(&place, "gogo") || place_is(&place, "runtime.clone") ||
      frame_kind(&place) != GO_FRAME_PLAIN)
    return GO_RECORD_NONE;
  if (place_is(&place, "runtime.morestack"))
    return GO_RECORD_MORESTACK;
  if (place_is(&place, "runtime.cgocallback"))
    return GO_RECORD_CALLBACK + GO_RECORD_KINDS * (uint32_t)MIN(place.size.value, UINT16_MAX);
  if (!place.size.value || (is_interrupted && is_between_records(code, address)))
    return GO_RECORD_CALLERS;
  return place_is(&place, "runtime.schedule") ? GO_RECORD_SCHEDULER : GO_RECORD_OWN;
}
