// Where one recorded module's names come from: this machine if it has the very same file, and
// otherwise the agent; for a saved capture, a file that has the module's build id.
#pragma once

#include "lib/client.h"
#include "profile/decoder.h"
#include "symbols/kernel_symbols.h"
#include "symbols/module_names.h"
#include "symbols/perf_map.h"

struct source {
  struct client *client;
  struct recorded_module module;
  struct module_names *names;              // of a file
  struct perf_map *perf_map;               // of JIT code
  uint64_t perf_map_size, perf_map_offset; // read in all, and of the present file
  bool has_new_frames;                     // since its perf map was last read
  struct kernel_symbols kernel;            // of the kernel
  bool kernel_is_whole;                    // and not just the cache's part of it
  struct buffer jit_name;                  // demangled
  char text[320];                          // a name that had to be made up
};

enum {
  SOURCE_NAMES_MAX = 128
};

// Fetches what names need. NULL when out of memory.
struct source *source_open(struct client *client, const struct recorded_module *module,
                           const struct symbol_options *options);
// For a capture that is over. `fd` may be -1, or is a file with that build id. The path is copied,
// and may be cut, to `text`.
struct source *source_open_saved(const char *path, const char *build_id, int fd,
                                 const struct symbol_options *options);
void source_free(struct source *source);

// Fetches what has come to be needed since: more of a perf map, or the kernel's modules.
void source_refresh(struct source *source, const struct recorded_module *module);

// Many calls at once, as each is a round trip: the rest of each perf map with new frames, or all
// of every one. A source may be NULL.
void sources_read_perf_maps(struct source *const *sources, size_t count, bool from_start);

// Inlined frames first, the real function last, valid until the next call. Returns how many, at
// least one. The source may be NULL. JIT code is named as its perf map did when it had
// `perf_map_size` bytes, or for 0 as it does now.
size_t source_name(struct source *source, uint64_t address, uint64_t perf_map_size,
                   struct frame_name names[static SOURCE_NAMES_MAX]);

// Why names are missing, or NULL.
const char *source_problem(const struct source *source);
