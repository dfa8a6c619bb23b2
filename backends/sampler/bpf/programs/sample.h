// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// One sample of the current task: its registers and its stacks.
#pragma once

#include "go.h"

struct workspaces workspaces SEC(".maps");

struct claim {
  uint32_t first, index;
};

static long claim_step(uint32_t step, struct claim *claim) {
  uint32_t index = (claim->first + step) & (settings.workspace_count - 1);
  struct workspace *work = bpf_map_lookup_elem(&workspaces, &index);
  if (!work || __sync_val_compare_and_swap(&work->owner, 0, current_owner()))
    return LOOP_ON;
  claim->index = index;
  return LOOP_END;
}

// Returns an index, which is out of range if all are busy. A thread tries the same one first each
// time, as that one's cache holds its stack.
INLINE uint32_t workspace_claim(uint32_t tid) {
  struct claim claim = {tid, settings.workspace_count};
  bpf_loop(settings.workspace_count, claim_step, &claim, 0);
  return claim.index;
}

// Returns whether frame pointers could lead beyond what was copied.
INLINE bool stacks_copy(struct workspace *work, struct followed_process *process) {
  const struct task_struct *task = bpf_get_current_task_btf();
  uint64_t sp = work->sample.registers[REGISTER_SP], signal_stack = task->sas_ss_sp;
  if (sp - signal_stack < task->sas_ss_size &&
      !(sp = signal_stack_copy(work, sp, signal_stack, signal_stack + task->sas_ss_size)))
    return true;
  if (may_be_go(process) && go_stacks_copy(work, sp))
    return process->is_go = true;
  uint64_t top = stack_top(work, sp);
  area_copy(work, sp, top);
  if (work->is_home)
    return work->sample.header.flags & SAMPLE_IS_CUT;
  work->sample.header.flags |= SAMPLE_IS_CUT;
  home_stack_copy(work, sp, top);
  return true;
}

// Returns what stacks_copy does.
GLOBAL long user_state_copy(struct workspace *work, struct followed_process *process) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct mm_struct *mm = task->mm;
  if (!work)
    return false;
  struct record_sample *sample = &work->sample;
  sample->runtime_size = sample->area_count = work->size = 0;
  sample->cache_epoch = control.cache_epoch;
  __builtin_memset(sample->present, 0, sizeof sample->present);
  work->free_pages = CACHE_PAGES;
  if (!process || !mm || task->flags & (PF_KTHREAD | PF_IO_WORKER))
    return false;
  bpf_probe_read_kernel(work->sample.registers, REGISTER_WORDS * 8,
                        (const void *)bpf_task_pt_regs(task));
  sample->header.flags = SAMPLE_HAS_USER | scan_mappings(work, process);
  if (is_32_bit(work->sample.registers)) {
    work->sample.header.flags |= SAMPLE_IS_32_BIT;
    return false;
  }
  work->main_top = mm->start_stack + 16;
  work->thread_top = thread_pointer(task);
  return stacks_copy(work, process);
}

// Never runs. If a recent verifier first meets this helper after paths have joined, it verifies the
// whole program again, so a program that copies chains begins with this.
INLINE void chain_declare(void *context) {
  if (control.cache_epoch == UINT64_MAX)
    bpf_get_stack(context, &control, 0, 0);
}

INLINE uint16_t chain_copy(void *context, struct workspace *work, uint64_t flags) {
  uint64_t offset = work->size;
  PIN(offset);
  long size =
      offset > NATIVE_BYTES ? 0 : bpf_get_stack(context, work->data + offset, CHAIN_BYTES, flags);
  size &= ~(size >> 63);
  work->size += size;
  return size;
}

// The record's header, weight and workspace have been set.
INLINE void sample_fill(void *context, struct workspace *work, struct followed_process *process,
                        bool wants_kernel_frames) {
  struct record_sample *sample = &work->sample;
  sample->chain_size =
      user_state_copy(work, process) ? chain_copy(context, work, BPF_F_USER_STACK) : 0;
  sample->kernel_size = wants_kernel_frames ? chain_copy(context, work, 0) : 0;
}

// Returns whether the process has a runtime, whose plan is then in the workspace.
INLINE bool sample_find_plan(struct workspace *work) {
  const struct runtime_plan *plan = control.has_plans && work->sample.header.flags & SAMPLE_HAS_USER
                                        ? bpf_map_lookup_elem(&plans, &work->sample.header.pid)
                                        : NULL;
  return plan && !bpf_probe_read_kernel(&work->plan, sizeof work->plan, plan);
}

// Returns whether it was sent.
INLINE bool sample_finish(struct workspace *work) {
  // A function's name is read from the target, where it may not last.
  bool is_urgent = work->sample.runtime_size && work->progress.has_new_function;
  bool is_sent = !(work->sample.header.flags & SAMPLE_IS_LOST) &&
                 ring_write(&work->sample, sizeof work->sample + work->size,
                            sizeof work->sample + DATA_BYTES, SHARE_SAMPLES, is_urgent);
  if (!is_sent && work->sample.header.type == RECORD_SAMPLE)
    __sync_fetch_and_add(&control.lost_samples, 1);
  // Only now: the agent's cache must not change between a sample's pages and its record.
  __sync_lock_test_and_set(&work->owner, 0);
  return is_sent;
}
