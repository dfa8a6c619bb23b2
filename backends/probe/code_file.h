// What a file says about its code: where functions lie, and where they have a frame. All of this
// reads files, and is for a helper. Addresses are the module's own.
#pragma once

#include "helper/call.h"
#include "unwind/table.h"

// Zeroed is closed. It must not move.
struct code_file {
  int fds[2];
  struct fd_source sources[2];
  struct elf_file *elf, *debug_elf;
  struct unwind_table *table;
  struct cfi_reader reader;
  bool has_sought_setjmps;
  uint64_t setjmps[16]; // their addresses, and those of slots that point to them
  size_t setjmp_count;
};

// From the descriptors of probe_file_call.
int code_file_open(struct code_file *file, const struct helper_fds *fds);
// The same from sources, which it borrows. `debug` may be NULL.
int code_file_open_sources(struct code_file *file, struct elf_source *source,
                           struct elf_source *debug);
void code_file_close(struct code_file *file);

struct function_bounds {
  uint64_t start, end;
  bool is_go;
  uint8_t go_flags;
};

// Of the function that holds an address. Assembly can have one set of unwind rules for several.
bool code_file_find_bounds(struct code_file *file, uint64_t address,
                           struct function_bounds *bounds);
// Whether a function's symbol starts there.
bool code_file_has_symbol(const struct code_file *file, uint64_t address);
bool code_file_is_in_plt(const struct code_file *file, uint64_t address);

enum stated_frame {
  STATED_NOTHING,
  STATED_NO_FRAME, // the stack is as at a function's entry
  STATED_FRAME,
};

// By the unwind rules, just before the instruction at this address.
enum stated_frame code_file_frame_at(struct code_file *file, uint64_t address);
