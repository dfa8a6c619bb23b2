// Reads a function's code to find where a call of it begins and ends. Probes on its return
// instructions leave the stack as it is; a return probe replaces the return address, which breaks
// exceptions, coroutines and Go. All of this reads files, and is for a helper. Only proven
// instructions are chosen.
#pragma once

#include "backends/probe/reach.h"

// Limit: a function's return instructions, with those of the functions that it jumps to. Past it:
// its callers are probed instead.
#define LIMIT_PROBE_EXITS 256U

// An instruction that is always reached soon after another, and that the kernel emulates if there
// is a choice. Stepping one takes a second trap, which in a virtual machine costs ten times as
// much.
struct nearby_site {
  uint64_t offset;
  uint8_t skipped_bytes; // since the other
  uint16_t frame_bytes;  // by which the stack has grown since
  bool is_join;          // a jump can lead here too
};

// Offsets are the file's, and addresses the module's own.
struct function_shape {
  // Passed once in each call, before the stack pointer or a saved register has changed. It is one
  // that the kernel emulates, if there is a choice.
  uint64_t entry_offset;
  struct nearby_site quick_entry; // the same, where only the stack pointer matters
  bool may_loop;                  // it can also be passed again by a jump
  bool is_go;                     // its stack can move, and a register has its goroutine
  // It can leave by a jump that cannot be followed, and then returns from elsewhere.
  bool has_unknown_exits;
  struct function_exit {
    uint64_t offset;
    bool is_shared; // it is another function's, which this one jumps to
  } exits[LIMIT_PROBE_EXITS];
  uint64_t stubs[REACH_STUBS]; // addresses of such jumps' first steps, as in a PLT
  uint64_t calls[REACH_CALLS]; // addresses of the first functions that it calls
  size_t exit_count, stub_count, call_count;
};

// Follows direct jumps to other functions. Returns NULL, or why it cannot be probed.
const char *function_shape_find(struct code_file *file, uint64_t address,
                                struct function_shape *shape);
// Where to probe for the calls that return to these addresses, best given in order. Returns how
// many have a site: none does if what follows it may be data, or be reached by a longjmp.
size_t code_file_find_resumptions(struct code_file *file, const uint64_t *addresses, size_t count,
                                  struct nearby_site *sites);
