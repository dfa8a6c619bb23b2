// A source of code in a target: an ELF file, the kernel, or one process's JIT output. Captures
// share modules. A file is opened when its mapping is first seen and then held, so that it
// outlasts deletion; it is parsed only once a frame lands in it.
//
// Nothing here waits for a file: helpers do. A function that needs an answer which has yet to come
// returns -EINPROGRESS, or -ETIMEDOUT while the file or its process is stuck. Both may be repeated.
#pragma once

#include "base/interner.h"
#include "modules/locate.h"
#include "modules/module_file.h"
#include "proto/profile.pb.h"
#include "unwind/unwind.h"

// Limit: files that the agent holds, over all sessions. Past it: counted as `mappings_dropped`.
#define LIMIT_MODULES (16 * KIB)

// The size that a perf map had for some time, on CLOCK_MONOTONIC.
struct perf_map_size {
  uint64_t bytes, since_ns, seen_ns;
};

struct module {
  uint32_t id, references;
  sonde_ModuleKind kind;
  bool is_prepared;
  const char *problem; // for a missing module
  bool is_data;        // missing because it is not ELF: a JIT compiler's code cache, or an archive
  struct module_file file, debug_file;
  uint8_t build_id[ELF_BUILD_ID_MAX_BYTES];
  size_t build_id_size;
  struct unwind_table *table;
  uint64_t created_unix_ns;
  // Of a runtime's module, by number: a 32-bit first line, the name, a NUL and the file.
  struct interner functions;

  // The rest is for this folder.
  struct helper_call call;
  struct inquiry *inquiry; // what a helper is asked in order to open it
  unsigned lost_calls;
  uint32_t asker_pid; // through whose folders it is being inspected
  uint64_t asked_ns, patience_ns;
  uint64_t mapped_device, mapped_inode, mapped_generation, mapped_offset;
  bool is_unique, is_inspected;
  struct module *same;     // that which this one turned out to be
  struct module *stand_in; // for frames that could not wait for it
  struct module *members, *next_member;
  // While its process lives, a perf map's folder is held.
  int folder_fd;
  bool is_refresh_due, has_finished;
  struct perf_map_size sizes[3]; // the latest first
  uint64_t first_look_ns, next_look_ns;
  char path[];
};

// Each returns a new reference, or NULL when out of memory or past LIMIT_MODULES.
struct module *module_for_mapping(const struct fs_view *view, const struct proc_mapping *mapping);
struct module *module_for_jit(const struct fs_view *view, uint32_t pid);
struct module *module_for_kernel(void);
struct module *module_for_runtime(const char *language);
// One that only gives names, from files that stand for those in `description`. Takes both
// descriptors, which are from locate_for_loop. `debug_fd` may be -1.
struct module *module_for_names(const sonde_Module *description, int fd, int debug_fd);

// Both accept NULL.
struct module *module_ref(struct module *module);
void module_unref(struct module *module);
uint32_t module_count(void);

// Parses the file and finds its separate debug file. A module that fails becomes missing. `address`
// is one at which the process of `view` has it mapped. If the file turns out to be one that the
// agent already has, the reference is exchanged for one to that module.
int module_prepare(struct module **reference, const struct fs_view *view, uint64_t address);
// For a prepared module whose own code the mapping is not of: sets `*found` to the library stored
// inside it that it is of, or to NULL. The reference stays the archive's.
int module_find_member(struct module *archive, const struct proc_mapping *mapping,
                       struct module **found);
// A missing module of the same name, which lasts as long as this one. NULL when out of memory.
struct module *module_stand_in(struct module *module);

// Whether it is a file that no package manager owns, and so one that `cp` may replace in place.
bool module_may_be_overwritten(const struct module *module);
// When the agent last met a new such file, on CLOCK_MONOTONIC.
uint64_t module_latest_overwritable_ns(void);
// Whether it can never be mapped again: its file is deleted, or its JIT's process has ended.
bool module_is_gone(const struct module *module);
// Frees its unwind tables if the caller has the only reference. They come back when next needed.
void module_rest(struct module *module);
void module_describe(const struct module *module, sonde_Module *description);
// The file to serve a client from, or NULL if there is none.
struct module_file *module_served_file(struct module *module, bool debug_file);

// A perf map may appear, or be replaced, at any time: have it looked for before reading it from its
// start. Each accepts any module.
void module_refresh_jit(struct module *module);
bool module_is_refreshing(const struct module *module);
// How much of the perf map had been written at a recent time; 0 if that is not known.
uint64_t module_perf_map_size(struct module *module, uint64_t time_ns);
// Its process is gone: looks for the perf map one last time. Accepts NULL.
void module_finish_jit(struct module *module);
