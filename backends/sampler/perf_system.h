// Every system call that the sampler makes on perf events. Failures are negative errno.
#pragma once

#include "base/macros.h"
#include <linux/perf_event.h>

// With PERF_FLAG_PID_CGROUP in `flags`, `pid` is a cgroup's descriptor.
int perf_system_open(struct perf_event_attr *attributes, int pid, int cpu, unsigned long flags);
int perf_system_redirect(int fd, int ring_fd);
void perf_system_disable(int fd);
void perf_system_set_period(int fd, uint64_t period);
uint64_t perf_system_id(int fd);
// Whether events count what they drop, as from Linux 6.0. Known once one has been opened.
bool perf_system_counts_losses(void);
// Reads `count` words, as laid out by the event's read_format. A count that it lacks is 0.
int perf_system_read(int fd, uint64_t *words, size_t count);

// Maps the control page and `data_size` bytes after it.
int perf_system_map(int fd, size_t data_size, struct perf_event_mmap_page **page);
void perf_system_unmap(struct perf_event_mmap_page *page, size_t data_size);
// How many bytes of rings this process may have; SIZE_MAX for any number.
size_t perf_system_ring_allowance(void);
