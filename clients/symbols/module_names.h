// Names for the addresses of one module of a target, which may be on another machine.
#pragma once

#include "base/macros.h"

// A file that the agent holds open, and serves in pieces.
struct remote_file {
  uint64_t size; // 0 if there is no such file
  // Reads exactly `size` bytes. Returns 0 or a negative errno, which should be -ESTALE if the file
  // has been written to. Each call is a round trip.
  int (*read)(void *context, uint64_t offset, void *out, size_t size);
  void *context;
};

struct module_source {
  const char *path;     // as the target sees it; this machine may have another file there
  const char *build_id; // lower-case hex, or ""
  // The same file on this machine, known to be the one that the target mapped, or -1. Borrowed
  // for the duration of module_names_open.
  int local_fd;
  struct remote_file file;
  struct remote_file debug_file; // a separate debug file that the agent found on the target
  bool path_is_other_file;       // this machine's file at `path` is known not to be the one
  bool path_may_hang;            // it may be on a network or FUSE, so only the agent goes there
};

struct symbol_options {
  bool source_lines;             // also find source lines and inlined frames
  const char *const *debug_dirs; // searched before /usr/lib/debug; ends with NULL; may be NULL
  // With `source_lines`, for outputs that show no files or lines: leaves the line tables unread.
  bool inlined_frames_only;
};

// Strings belong to the object that returned them, and last until its next lookup.
struct frame_name {
  const char *name;        // demangled, with no symbol version
  const char *system_name; // as the file has it
  const char *file;        // "" if unknown
  uint32_t line;           // 0 if unknown
  bool is_unnamed;         // `name` is module+0xSTART
  bool is_folded;          // `name` lists several functions, which the linker made one
  // What overloads.h makes a longer name from: the system name with these options, or parameters.
  bool is_demangled;
  uint8_t demangling;
  const char *parameters; // or NULL
};

struct module_names;

// Secures all that plain names need, so that they survive a lost connection or a file that
// changes later. A file that is malformed or out of reach still gives an object, whose frames are
// unnamed. Copies what it needs of its arguments; the remote files' contexts must outlive the
// result. NULL only when out of memory.
struct module_names *module_names_open(const struct module_source *source,
                                       const struct symbol_options *options);
void module_names_free(struct module_names *names);

// Names the module's own (link-time) `address`: inlined frames first, the real function last.
// Returns how many frames it wrote, at least one. If `capacity` is too small, the innermost are
// left out. Debug info is loaded on first need.
size_t module_names_lookup(struct module_names *names, uint64_t address, struct frame_name *frames,
                           size_t capacity);

// The same for a function that `is_folded`. If debug info says which of its functions was called
// from `caller`, an address in the same module, it is named as that one.
size_t module_names_lookup_from(struct module_names *names, uint64_t address, uint64_t caller,
                                struct frame_name *frames, size_t capacity);

struct module_function {
  const char *symbol;
  uint64_t address;
  unsigned demangling; // for demangle_symbol
  bool is_go;
  bool is_indirect; // it only chooses the function that calls go to
};

typedef void module_function_visitor(void *context, const struct module_function *function);

// Visits each function that has a symbol, some more than once.
void module_names_visit_functions(struct module_names *names, module_function_visitor *visit,
                                  void *context);
// Visits each stub of the PLT, under the symbol that it leads to.
void module_names_visit_stubs(struct module_names *names, module_function_visitor *visit,
                              void *context);

// Where the function `main` starts, or 0 if the module has none.
uint64_t module_names_main(struct module_names *names);

// Why names are missing, as a short phrase, if the module is malformed or out of reach; or NULL.
const char *module_names_problem(const struct module_names *names);
