// Names the locations of a saved capture again, from files that have their modules' build ids.
#pragma once

#include "base/error.h"
#include "profile/profile.h"
#include "profile/sources.h"
#include "symbols/overloads.h"

struct debug_file {
  char *path;
  uint64_t size;
};

struct saved_module {
  struct source *source;
  bool has_unnamed_frames;
};

// Zeroed, with `options` set, is ready. Without options it leaves every name as it is.
struct resymbolizer {
  const struct symbol_options *options;
  bool has_searched, lacks_build_ids;
  struct overloads overloads;
  struct interner file_ids, module_ids; // build ids, for the two arrays
  struct debug_file *files;
  struct saved_module *modules;
  size_t file_capacity, module_capacity;
};

void resymbolizer_free(struct resymbolizer *resymbolizer);

// As profile_add_location, with better names if the location lacks some and they can be found. To
// tell all overloads apart, every location must be added twice, as some are known only later.
uint32_t resymbolizer_add_location(struct resymbolizer *resymbolizer, struct profile *profile,
                                   const struct profile_location *location);
// If folders were given, logs the first modules that still have frames without names.
void resymbolizer_explain(const struct resymbolizer *resymbolizer);

// All of that for a profile in memory, which it replaces.
int profile_resymbolize(struct profile **profile, const struct symbol_options *options,
                        struct error *error);
