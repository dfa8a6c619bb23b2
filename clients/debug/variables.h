// Scalar variables and registers, by name, as one frame of a stopped thread sees them.
#pragma once

#include "debug/backtrace.h"
#include "debug/location.h"
#include "debug/registers.h"
#include "debug/scalar.h"

struct viewer {
  struct debugger *debugger;
  const struct register_file *registers;
  uint32_t tid, frame_number;
  struct debug_frame frame;
};

struct variable {
  struct scalar_type type;
  struct location location;
  const struct cpu_register *cpu_register; // if that is where it is
};

// `name` is a local or a global, after & for its address; or $REGISTER. Failures are explained in
// the debugger's error.
int variable_find(const struct viewer *viewer, const char *name, struct variable *variable);
int variable_read(const struct viewer *viewer, const struct variable *variable, uint64_t *bits);
int variable_write(const struct viewer *viewer, const struct variable *variable, uint64_t bits);
