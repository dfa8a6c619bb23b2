// Where one recorded module's names come from: this machine if it has the very same file, and
// otherwise the agent.
#pragma once

#include "lib/client.h"
#include "profile/recording.h"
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
};

// Fetches what names need. NULL when out of memory.
struct source *source_open(struct client *client, const struct recorded_module *module,
                           const struct symbol_options *options);
void source_free(struct source *source);

// Fetches what has come to be needed since: more of a perf map, or the kernel's modules.
void source_refresh(struct source *source, const struct recorded_module *module);

// Many calls at once, as each is a round trip: the rest of each perf map with new frames, or all
// of every one. A source may be NULL.
void sources_read_perf_maps(struct source *const *sources, size_t count, bool from_start);

// Why names are missing, or NULL.
const char *source_problem(const struct source *source);
