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
// NULL on failure, with errno set.
void *bpf_system_map(int map_fd, size_t offset, size_t size, bool is_writable);
// Accepts NULL.
void bpf_system_unmap(const void *memory, size_t size);
// Runs the program in place of an event's samples.
int bpf_system_attach(int event_fd, int program_fd);
