// The modules of a debugged process, each at the place where it is loaded.
#pragma once

#include "backends/debug/debuggee.h"

struct image {
  struct list link;
  struct module *module;
  uint32_t serial; // rises in order of loading
  uint64_t bias, code_start, code_end;
  bool is_seen, is_announced; // by the reading that is under way, and to the sessions
};

// The executable mappings, as one reading found them.
struct code_map {
  struct tracker *tracker;
  struct thread *thread;
  struct shared_range {
    uint64_t start, end;
  } * shared;
  size_t shared_count, shared_capacity;
};

// Asks for another reading, unless nothing has run since the last. Returns whether it did.
bool images_invalidate(struct debuggee *debuggee);

struct image *images_find(const struct debuggee *debuggee, uint32_t module_id);
struct image *images_at(const struct debuggee *debuggee, uint64_t address);
void image_describe(const struct debuggee *debuggee, const struct image *image,
                    sonde_DebugModule *module);
// Whether it is the dynamic loader, or a program that needs none.
bool image_is_loader(const struct debuggee *debuggee, const struct image *image);

bool images_is_code(const struct debuggee *debuggee, uint64_t address);
// Whether it is code that other processes, or a file, would see changed.
bool images_is_shared_code(const struct debuggee *debuggee, uint64_t address);
// What the walker needs. False before the first reading.
bool images_tracker(const struct debuggee *debuggee, struct tracker **tracker,
                    struct thread **thread);
