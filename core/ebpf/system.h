// The system calls that the loop makes on BPF objects. Failures are negative errno.
#pragma once

#include "base/error.h"

// Whether this agent may hope to load the programs here, found without loading anything.
int bpf_system_check(struct error *error);
// The part of that which concerns the kernel's version, given as by uname.
int bpf_system_check_version(const char *release, const char *version, struct error *error);

// `flags` is BPF_ANY or BPF_NOEXIST.
int bpf_system_update(int map_fd, uint32_t key, const void *value, uint64_t flags);
void bpf_system_delete(int map_fd, uint32_t key);
// How often the kernel has not run a program because it was running on that CPU already.
uint64_t bpf_system_skipped_runs(int program_fd);
// Reads up to `*count` entries of a hash map, and sets how many. `position` starts at 0. Returns
// -ENOENT with the last ones.
int bpf_system_read_batch(int map_fd, uint64_t *position, void *keys, void *values,
                          uint32_t *count);
uint32_t bpf_system_program_type(int program_fd);
// These two are for a helper. The first returns a descriptor.
int bpf_system_attach_raw(const char *tracepoint, int program_fd);
bool bpf_system_has_tracepoint(const char *name);
// NULL on failure, with errno set.
void *bpf_system_map(int map_fd, size_t offset, size_t size, bool is_writable);
// Accepts NULL.
void bpf_system_unmap(const void *memory, size_t size);
// Runs the program in place of an event's samples.
int bpf_system_attach(int event_fd, int program_fd);
