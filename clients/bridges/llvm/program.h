// Objects that are linked here and run in a JIT session, with their functions named. Each function
// returns 0, or a negative errno that `error` explains.
#pragma once

#include "bridges/llvm/bridge.h"
#include "bridges/llvm/linker.h"
#include "jit/constructors.h"
#include "jit/objects.h"

// The caller zeroes it and fills in the first part, which it owns.
struct program {
  char **paths;           // of objects and archives
  const char **libraries; // of the executor's machine
  size_t path_count, library_count;

  struct objects objects;
  struct constructors constructors;
  struct program_input *inputs; // for each path
  struct buffer functions;      // struct placed_function
  struct linker linker;
  struct bridge bridge;
  struct error error;
};

void program_free(struct program *program);

// Checks all that needs no agent: the objects, and that there is a linker.
int program_read(struct program *program);
int program_link(struct program *program, struct sonde_jit *jit);
// Calls the static constructors, then main.
int program_run(struct program *program, const char *const *arguments, int32_t *value);
