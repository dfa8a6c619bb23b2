// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Finds what only captures of a cgroup or in a pid namespace need. The kernel searches all of its
// types for each one that a program names, so other captures load faster without these.
#include "ebpf/kernel.h"
#include "records.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct pid {
  unsigned level;
  struct upid {
    int nr;
  } numbers[1];
};

struct css_set {
  struct cgroup *dfl_cgrp;
};

struct cgroup {
  struct cgroup_subsys_state {
    struct cgroup_subsys_state *parent;
  } self;
  struct kernfs_node *kn;
};

struct kernfs_node {
  uint64_t id;
};

#pragma clang attribute pop

// Runs as the process that loads it.
SEC("syscall")
int sonde_layout(struct kernel_layout *layout) {
  uint64_t pid = ADDRESS(task_struct, bpf_get_current_task(), thread_pid);
  layout->pid_level = FIELD(pid, pid, level);
  layout->level_offset = bpf_core_field_offset(struct pid, level);
  layout->upid_offset =
      bpf_core_field_offset(struct pid, numbers) + layout->pid_level * sizeof(struct upid_words);
  layout->pid_namespace =
      kernel_word(pid + layout->upid_offset + __builtin_offsetof(struct upid_words, namespace));
  layout->cgroup_offset = bpf_core_field_offset(struct css_set, dfl_cgrp);
  layout->parent_offset = bpf_core_field_offset(struct cgroup, self.parent);
  layout->node_offset = bpf_core_field_offset(struct cgroup, kn);
  layout->id_offset = bpf_core_field_offset(struct kernfs_node, id);
  return 0;
}
