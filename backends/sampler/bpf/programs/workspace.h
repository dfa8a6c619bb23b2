// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The scratch space of one sample. A large machine has fewer of them than CPUs.
#pragma once

#include "ebpf/kernel.h"
#include "records.h"
#include "runtimes/plan.h"

enum {
  NAME_BYTES = 256,
  MAPLE_NODE_BYTES = 256,
  PAGE_WORDS = STACK_PAGE_BYTES / 8,
  PAGE_BLOCKS = STACK_PAGE_BYTES / STACK_BLOCK_BYTES,
  CHAIN_BYTES = 127 * 8,
  NATIVE_BYTES = 2 * CHAIN_BYTES,
  DATA_BYTES = NATIVE_BYTES + RUNTIME_ENTRIES * sizeof(struct runtime_entry),
};

struct mapping_scratch {
  struct record_mapping record;
  char names[PATH_BYTES + NAME_BYTES];
  uint64_t names_size;
  uint64_t dentry, vfsmount, root_dentry, root_vfsmount;
};

struct vma_search {
  uint64_t address;
  uint64_t vma;  // 0 in a gap
  uint64_t last; // address of the mapping or the gap
  uint64_t node_last;
  uint64_t pivots, index, is_leaf, is_done;
  uint64_t node[MAPLE_NODE_BYTES / 8];
};

struct workspace {
  uint64_t owner;            // 0, or the ids of the task that is being sampled
  uint64_t size, free_pages; // of `data`, and what the areas may still take
  uint64_t main_top, thread_top;
  uint64_t is_home;                           // of the stack that stack_top found
  uint64_t start, end, position;              // of what is left to copy of an area
  uint64_t block, first_changed, changed_end; // in one page of it
  // For a search through pages.
  uint64_t low, high, found, is_for_signal, searched_page, next_page, later_page;
  struct runtime_plan plan;
  struct runtime_progress progress;
  struct vma_search search;
  struct mapping_scratch mapping;
  struct {
    uint64_t room; // a record's header goes just before the first word that is sent
    uint64_t words[PAGE_WORDS];
  } page;
  // An instruction reaches only 32 KiB, so the large arrays come last.
  struct record_sample sample;
  uint8_t data[DATA_BYTES];
  uint64_t hashes[CACHE_PAGES * PAGE_BLOCKS];
};

_Static_assert(sizeof(struct workspace) <= WORKSPACE_BYTES, "the agent sizes memory by this");

struct workspaces {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(map_flags, BPF_F_INNER_MAP);
  __uint(max_entries, 1);
  __uint(key_size, sizeof(uint32_t));
  __uint(value_size, sizeof(struct workspace));
};

// Holds programs to jump to.
struct jump {
  __uint(type, BPF_MAP_TYPE_PROG_ARRAY);
  __uint(max_entries, RUNTIME_KIND_COUNT);
  __uint(key_size, sizeof(uint32_t));
  __uint(value_size, sizeof(uint32_t));
};

// Not 0 even for an idle task.
INLINE uint64_t current_owner(void) {
  return ~bpf_get_current_pid_tgid();
}
