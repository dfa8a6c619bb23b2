// What /proc and /sys say about processes, threads and CPUs.
#pragma once

#include "base/maps.h"
#include "proto/request_limits.h"
#include <errno.h>

// Lists processes, or the threads of one, in small reads.
struct proc_ids {
  int fd;
  size_t start, end;
  _Alignas(8) char bytes[2 * KIB];
};

// With `pid` 0, lists every process.
int proc_ids_open(struct proc_ids *ids, uint32_t pid);
void proc_ids_close(struct proc_ids *ids);
// 0 at the end.
uint32_t proc_ids_next(struct proc_ids *ids);

// Whether any entry of /proc/PID/fd matches.
bool proc_any_fd(uint32_t pid, bool (*matches)(int folder, const char *name, const void *wanted),
                 const void *wanted);

struct proc_stat {
  char comm[64];
  char state;
  uint32_t parent_pid, threads;
  uint64_t cpu_ns, children_cpu_ns, rss_bytes;
  uint64_t kernel_ns, children_kernel_ns; // parts of the CPU times
  uint64_t start_boot_ns;                 // on CLOCK_BOOTTIME
  bool is_kernel_thread, has_execed;
  uint32_t last_cpu;
};

// Whether a failure to read a thread's file means that it is gone. Most say nothing about it.
static inline bool proc_is_gone(int result) {
  return result == -ENOENT || result == -ESRCH;
}

// Since mid-2026, kernels make `stat` wait for an exec, as `mem` always has, and an exec can wait
// for a file system. So for a process that sleeps in one, reads of `stat` fail with -EBUSY.
bool proc_would_wait(uint32_t id);
// Turns that off, in a process that may block.
void proc_allow_waits(void);

int proc_stat_read(uint32_t pid, struct proc_stat *stat);
// Of one thread alone, which is much cheaper in a process that has many.
int proc_thread_stat_read(uint32_t pid, uint32_t tid, struct proc_stat *stat);
// When the process began, by the wall clock. Leaves `*start_ns` alone if it fails.
int proc_start_unix_ns(uint32_t pid, uint64_t *start_ns);
int proc_stat_parse(const char *text, struct proc_stat *stat);
int proc_comm_read(uint32_t tid, char *comm, size_t comm_size);

// A number from /proc/ID/status, such as "Tgid" or "VmRSS". Of several, the first or the last.
int proc_status_number(uint32_t id, const char *key, bool last, uint64_t *value);
// One of this process's sizes, such as "VmHWM"; 0 if unknown.
uint64_t proc_own_memory_bytes(const char *key);
bool proc_has_capability(unsigned capability);
// What to add to a time from perf or BPF to get that of clock_now_ns: not 0 in a time namespace.
int64_t proc_monotonic_offset_ns(void);
// A setting below /proc/sys, or `fallback`.
long proc_sysctl(const char *name, long fallback);

struct cpu_list {
  uint64_t words[LIMIT_CPUS / 64];
};

static inline void cpu_list_add(struct cpu_list *list, unsigned cpu) {
  list->words[cpu / 64] |= UINT64_C(1) << (cpu % 64);
}

static inline bool cpu_list_has(const struct cpu_list *list, unsigned cpu) {
  return list->words[cpu / 64] >> (cpu % 64) & 1;
}

// Parses a list such as "0,2-3".
int cpu_list_parse(const char *text, struct cpu_list *list);
// `which` is "online" or "present".
int cpu_list_read(const char *which, struct cpu_list *list);
