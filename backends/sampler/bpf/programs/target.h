// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Which tasks belong to the target. The events and tracepoints fire for the whole machine, and
// nothing of any other task gets past these functions.
#pragma once

#include "ring.h"
#include "runtimes/plan.h"

enum {
  CGROUP_LEVELS = 256,
};

// By the agent's process id. For a cgroup or the machine, a process is added when it is first seen.
struct {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __uint(max_entries, LIMIT_BPF_PROCESSES);
  __uint(key_size, sizeof(uint32_t));
  __uint(value_size, sizeof(struct followed_process));
} processes SEC(".maps");

// The threads that are sampled in SCOPE_THREADS, and otherwise those that are left out.
struct {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __uint(max_entries, 1);
  __uint(key_size, sizeof(uint32_t));
  __uint(value_size, sizeof(uint32_t));
} threads SEC(".maps");

// In a pid namespace, the agent's id of each process that has exited, by the kernel's own.
struct {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __uint(max_entries, 1);
  __uint(key_size, sizeof(uint32_t));
  __uint(value_size, sizeof(uint32_t));
} exited SEC(".maps");

// By the agent's process id.
struct {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __uint(max_entries, LIMIT_BPF_RUNTIME_PROCESSES);
  __uint(key_size, sizeof(uint32_t));
  __uint(value_size, sizeof(struct runtime_plan));
} plans SEC(".maps");

struct ids {
  uint32_t pid, tid;
};

INLINE uint32_t namespace_id(uint64_t task) {
  uint64_t pid = ADDRESS(task_struct, task, thread_pid);
  struct upid_words upid;
  bpf_probe_read_kernel(&upid, sizeof upid, (const void *)(pid + settings.layout.upid_offset));
  return upid.namespace == settings.layout.pid_namespace &&
                 (uint32_t)kernel_word(pid + settings.layout.level_offset) >=
                     settings.layout.pid_level
             ? upid.number
             : 0;
}

static long cgroup_step(uint32_t level, uint64_t *cgroup) {
  uint64_t node = kernel_word(*cgroup + settings.layout.node_offset);
  if (kernel_word(node + settings.layout.id_offset) == settings.cgroup_id)
    return LOOP_END;
  *cgroup = kernel_word(*cgroup + settings.layout.parent_offset);
  return *cgroup ? LOOP_ON : LOOP_END;
}

enum {
  NOT_IN_CGROUP = -1
};

// A task's ids as the agent sees them, with the process's in the upper half. Each is 0 if the agent
// does not see it.
GLOBAL long task_ids(uint64_t task) {
  if (settings.scope == SCOPE_CGROUP) {
    uint64_t cgroup =
        kernel_word(ADDRESS(task_struct, task, cgroups) + settings.layout.cgroup_offset);
    if (bpf_loop(CGROUP_LEVELS, cgroup_step, &cgroup, 0) == CGROUP_LEVELS || !cgroup)
      return NOT_IN_CGROUP;
  }
  if (settings.layout.pid_level)
    return (uint64_t)namespace_id(ADDRESS(task_struct, task, group_leader)) << 32 |
           namespace_id(task);
  if (task == bpf_get_current_task())
    return bpf_get_current_pid_tgid();
  return (uint64_t)FIELD(task_struct, task, tgid) << 32 | (uint32_t)FIELD(task_struct, task, pid);
}

INLINE bool has_tasks(void) {
  return settings.scope <= SCOPE_THREADS;
}

// False unless the task's process is the target's. Even then `*process` can be NULL.
INLINE bool target_find(uint64_t task, struct ids *ids, struct followed_process **process) {
  long both = task_ids(task);
  *ids = (struct ids){(uint64_t)both >> 32, both};
  *process = bpf_map_lookup_elem(&processes, &ids->pid);
  return both != NOT_IN_CGROUP && (*process || !has_tasks());
}

// NULL if there is no room.
INLINE struct followed_process *process_add(uint32_t pid) {
  struct followed_process process = {.salt = bpf_ktime_get_ns(), .is_in_proc = true};
  bpf_map_update_elem(&processes, &pid, &process, BPF_NOEXIST);
  return bpf_map_lookup_elem(&processes, &pid);
}

INLINE bool lists_threads(void) {
  return settings.scope == SCOPE_THREADS ||
         (settings.scope == SCOPE_PROCESSES && !settings.inherits);
}

INLINE bool is_thread_sampled(const struct followed_process *process, uint32_t tid) {
  if (!has_tasks())
    return true;
  // A thread that has been reaped has no id in a pid namespace.
  if (!process || process->awaits_exec || !tid)
    return false;
  if (!lists_threads())
    return true;
  if (bpf_map_lookup_elem(&threads, &tid))
    return settings.scope == SCOPE_THREADS;
  return settings.scope != SCOPE_THREADS;
}

// Reports a new name, which is at `comm` in the kernel.
INLINE void name_report(enum record_type type, struct ids ids, uint64_t comm) {
  struct record_task record;
  header_set(&record.header, type, ids.pid, ids.tid);
  bpf_probe_read_kernel(record.comm, sizeof record.comm, (const void *)comm);
  if (ids.tid)
    ring_write_sideband(&record, sizeof record, sizeof record, type == RECORD_EXEC);
}

// The current task has begun a new program.
INLINE void process_exec(struct followed_process *process, uint32_t pid) {
  if (process)
    *process = (struct followed_process){.mm = (uint64_t)bpf_get_current_task_btf()->mm,
                                         .salt = bpf_ktime_get_ns()};
  bpf_map_delete_elem(&plans, &pid);
}
