// The modules that a recorder's history refers to, kept so that their frames can still be named.
//
// A module is held open while it is in use. Meanwhile its snapshot is made: in the state folder if
// there is one, and otherwise in memory, for a file that someone might overwrite. Once it has a
// snapshot and is out of use, it is let go. Its description stays, by which it can be stored again.
// One with no snapshot is held on, unless that would keep a file system from being unmounted, or
// too much of a disk from being freed.
#pragma once

#include "backends/recorder/originals.h"
#include "backends/recorder/symbol_snapshot.h"
#include "base/list.h"
#include "base/table.h"
#include "modules/module.h"
#include "sonde/backend.h"

struct cached_module {
  struct list link, pending_link;
  uint64_t key;
  struct module *module;          // NULL once it has been let go
  struct buffer snapshot;         // at least the description
  uint64_t used_sequence;         // of the last segment that refers to it
  uint64_t due_ns;                // when the snapshot last fell due
  uint64_t kept_ns;               // when the snapshot was last seen to; 0 for never
  uint64_t kept_inode, kept_size; // of a perf map, as far as it is stored
  bool is_kept, is_too_large;
  bool is_leaving;  // has had its last chance of a snapshot
  bool holds_space; // counts in `deleted_bytes`
};

struct module_cache {
  const struct sonde_host *host;
  struct sonde_job *job;
  struct table by_key;
  struct list all;     // the longest unused first
  struct list pending; // whose snapshots are due
  size_t held_count;
  uint64_t bytes, most_copied_bytes;
  uint64_t idle_bytes; // of the snapshots of modules that have been let go
  uint64_t cpu_ns;     // spent on snapshots, for the owner to take

  uint64_t root_device;
  uint64_t deleted_bytes; // of files that only this keeps on the disk
  bool must_tidy_again;

  struct cached_module *busy; // whose snapshot is being made
  struct original_copy copy;
  struct helper_call copy_call;
  struct helper_waiter waiter; // for a perf map to be looked for
  bool is_refreshing;
  struct cached_module *untidy; // the next to be looked at
  uint64_t oldest_sequence, sequence;
};

int module_cache_init(struct module_cache *cache, const struct sonde_host *host);
// Accepts a zeroed one.
void module_cache_free(struct module_cache *cache);

// Segment `sequence` refers to the module. Sets the description's key.
int module_cache_add(struct module_cache *cache, struct module *module, sonde_Module *description,
                     uint64_t sequence);
struct cached_module *module_cache_find(const struct module_cache *cache, uint64_t key);
// Every few seconds, and after a segment has been dropped, with the range that the history now has.
void module_cache_tidy(struct module_cache *cache, uint64_t oldest_sequence, uint64_t sequence);
// After the state folder has lost files.
void module_cache_store_again(struct module_cache *cache);
// Frees the unwind tables of the modules that nothing maps.
void module_cache_shrink(struct module_cache *cache);
// Whether a snapshot that was due at that time has yet to be made.
bool module_cache_has_due(const struct module_cache *cache, uint64_t time_ns);
bool module_cache_is_idle(const struct module_cache *cache);

// The key of this boot's kernel.
uint64_t module_cache_kernel_key(void);
