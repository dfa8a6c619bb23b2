// A source of code in a target: an ELF file, the kernel, or one process's JIT output. Captures
// share modules. A file is opened when its mapping is first seen and then held, so that it
// outlasts deletion; it is parsed only once a frame lands in it.
#pragma once

#include "base/interner.h"
#include "modules/locate.h"
#include "proto/profile.pb.h"
#include "unwind/unwind.h"

// Limit: files that the agent holds, over all sessions. Past it: counted as `mappings_dropped`.
#define LIMIT_MODULES (16 * KIB)

struct module_file {
  int fd;
  uint64_t size, device, inode, modified_ns; // when it was opened
  struct elf_file *elf;
};

struct module {
  uint32_t id, references;
  sonde_ModuleKind kind;
  bool is_prepared;
  const char *problem; // for a missing module
  bool is_data;        // missing because it is not ELF: a JIT compiler's code cache
  uint64_t mapped_device, mapped_inode, mapped_generation;
  struct module_file file, debug_file;
  struct unwind_table *table;
  // While its process lives, a perf map's folder is held, with what it takes to trust the map.
  int folder_fd;
  uint32_t owner_uid;
  uint64_t process_start_unix_ns;
  // Of a runtime's module, by number: a 32-bit first line, the name, a NUL and the file.
  struct interner functions;
  char path[];
};

// Each returns a new reference, or NULL when out of memory or past LIMIT_MODULES.
struct module *module_for_mapping(const struct viewpoint *viewpoint,
                                  const struct proc_mapping *mapping);
struct module *module_for_jit(const struct viewpoint *viewpoint, uint32_t pid);
struct module *module_for_kernel(void);
struct module *module_for_runtime(const char *language);
// One that only gives names, from files that stand for those in `description`. Takes both
// descriptors, of which `debug_fd` may be -1.
struct module *module_for_names(const sonde_Module *description, int fd, int debug_fd);

// Its process is gone: looks for the perf map one last time.
void module_finish_jit(struct module *module);

// Both accept NULL.
struct module *module_ref(struct module *module);
void module_unref(struct module *module);
uint32_t module_count(void);

// Parses the file and finds its separate debug file. A module that fails becomes missing.
void module_prepare(struct module *module, const struct viewpoint *viewpoint);
// Whether it can never be mapped again: its file is deleted, or its JIT's process has ended.
bool module_is_gone(const struct module *module);
// Frees its unwind tables if the caller has the only reference. They come back when next needed.
void module_rest(struct module *module);
void module_describe(const struct module *module, sonde_Module *description);

// The descriptor to serve a client from, still owned by the module. -ENOENT if there is no such
// file, and -ESTALE if it is no longer what was mapped.
int module_readable_fd(struct module *module, bool debug_file);
// A perf map may appear, or be replaced, at any time: call this before reading it from its start.
void module_refresh_jit(struct module *module);
