// Rules from Go's table, which gives each function's frame size at every address.
#pragma once

#include "elf/go_table.h"
#include "unwind/code.h"

// Narrows the row's range in any case.
enum lookup go_rules_find(const struct go_table *table, struct code *code, uint64_t address,
                          struct row *row);

// Whose frame record the frame pointer leads to. All Go code keeps it, also across a change of
// stack.
enum go_record {
  GO_RECORD_NOT_GO,
  GO_RECORD_NONE, // the function is on its way to other code
  GO_RECORD_OWN,
  GO_RECORD_CALLERS,   // the function has no frame, or not yet
  GO_RECORD_MORESTACK, // that of the caller of the function that needs more stack, if any
  GO_RECORD_CALLBACK,  // its own, on the stack of the C code that called it
  GO_RECORD_SCHEDULER, // its own; any goroutine that led here may by now be running elsewhere
  GO_RECORD_KINDS = 8,
};

// An enum go_record, plus GO_RECORD_KINDS times the frame's size for GO_RECORD_CALLBACK.
uint32_t go_rules_record(const struct go_table *table, struct code *code, uint64_t address,
                         bool is_interrupted);
