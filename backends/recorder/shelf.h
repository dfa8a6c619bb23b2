// The modules that a recorder's history refers to, kept so that their frames can still be named.
//
// A module is held open while it is in use. Meanwhile its keepsake is made: in the state folder if
// there is one, and otherwise in memory, for a file that someone might overwrite. Once it has a
// keepsake and is out of use, it is let go.
#pragma once

#include "backends/recorder/keepsake.h"
#include "base/list.h"
#include "base/table.h"
#include "modules/module.h"
#include "sonde/backend.h"

struct shelved {
  struct list link, pending_link;
  uint64_t key;
  struct module *module;          // NULL once it has been let go
  struct buffer keepsake;         // at least the description
  uint64_t used_sequence;         // of the last segment that refers to it
  uint64_t kept_ns;               // when the keepsake was last seen to; 0 for never
  uint64_t kept_inode, kept_size; // of a perf map, as far as it is stored
  bool is_kept, is_too_large;
};

struct shelf {
  const struct sonde_host *host;
  struct sonde_job *job;
  struct table by_key;
  struct list all;     // the longest unused first
  struct list pending; // whose keepsakes are due
  size_t held_count;
  uint64_t bytes, most_copied_bytes;
  uint64_t idle_bytes; // of the keepsakes of modules that have been let go
  uint64_t cpu_ns;     // spent on keepsakes, for the owner to take

  struct shelved *busy; // whose keepsake is being made
  struct keepsake_plan plan;
  struct buffer copy;
  struct shelved *untidy; // the next to be looked at
  uint64_t oldest_sequence, sequence;
};

int shelf_init(struct shelf *shelf, const struct sonde_host *host);
// Accepts a zeroed one.
void shelf_free(struct shelf *shelf);

// Segment `sequence` refers to the module. Sets the description's key.
int shelf_add(struct shelf *shelf, struct module *module, sonde_Module *description,
              uint64_t sequence);
struct shelved *shelf_find(const struct shelf *shelf, uint64_t key);
// Every few seconds, and after a segment has been dropped, with the range that the history now has.
void shelf_tidy(struct shelf *shelf, uint64_t oldest_sequence, uint64_t sequence);
// Frees the unwind tables of the modules that nothing maps.
void shelf_drop_caches(struct shelf *shelf);
bool shelf_is_idle(const struct shelf *shelf);

// The key of this boot's kernel.
uint64_t shelf_kernel_key(void);
