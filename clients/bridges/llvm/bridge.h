// Plays LLVM's executor to a linker, on a JIT session. The "wrapper functions" that the linker
// calls do not exist in the executor: they have made-up addresses, and are served here.
#pragma once

#include "base/table.h"
#include "bridges/llvm/wire.h"
#include "jit/jit.h"

// The caller zeroes it and fills in the first part.
struct bridge {
  struct sonde_jit *jit;
  unsigned version; // of LLVM
  int in_fd, out_fd;
  bool stops_at_main; // leave the call of main to the caller
  // Static constructors refer to this symbol. 0 leaves it missing, as LLVM's executor does.
  uint64_t dso_handle;
  // May be NULL. Sees each segment once it is written. Returns 0 or -ENOMEM.
  int (*segment_written)(void *context, uint64_t address, const uint8_t *bytes, size_t size,
                         bool is_code);
  void *context;

  uint64_t main_address;   // once it has stopped there
  struct table allocators; // by the address of their one block
  uint64_t last_allocator; // 0 is left to the caller
  struct buffer segments;  // those that are finalized, oldest first
  // Objects that have their memory but not yet their bytes, or not yet their EH frames.
  size_t unwritten_count, unregistered_count;
  bool has_lost_object, has_sought_runtime, has_run_main;
  struct error error;
};

void bridge_free(struct bridge *bridge);

// Returns 0 once the linker has hung up or asked for main, or the session has ended. Otherwise
// `error` says what went wrong, which may be that the session is ending.
int bridge_serve(struct bridge *bridge);

// The rest is for bridge.c.

// The linker can ask for main while its other threads still work on objects that main needs.
bool bridge_is_early(const struct bridge *bridge, uint64_t function);
void bridge_put_setup(const struct bridge *bridge, struct buffer *out);
// A failure that the protocol has a place for goes into `out`. Any other is returned.
int bridge_call(struct bridge *bridge, uint64_t function, struct cursor arguments,
                struct buffer *out);
