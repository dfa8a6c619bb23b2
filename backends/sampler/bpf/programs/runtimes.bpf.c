// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Appends a language runtime's frames to a sample. The verifier's time grows faster than the code,
// so this is compiled once for each RUNTIME_KIND, and loaded when a target needs it. The sampling
// program jumps here, and this one jumps back.
#include "ebpf/arch.h"
#include "workspace.h"

INLINE long runtime_read(void *to, uint32_t size, uint64_t address) {
  return bpf_probe_read_user(to, size, (const void *)address);
}

#include "runtimes/capture.h"

const volatile uint64_t owner_mark; // as the program that jumps here marks its workspace

// Holds the sampling program's.
struct {
  __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
  __uint(max_entries, 1);
  __uint(key_size, sizeof(uint32_t));
  __uint(value_size, sizeof(uint32_t));
  __array(values, struct workspaces);
} workspaces SEC(".maps");

struct jump to_sampler SEC(".maps");

struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(max_entries, 1);
  __uint(key_size, sizeof(uint32_t));
  __uint(value_size, sizeof(struct runtime_memo));
} memo SEC(".maps");

// Returns whether there are more steps.
GLOBAL long runtime_step(struct workspace *work, struct runtime_memo *hints) {
  if (!work || !hints)
    return false;
  uint64_t written = work->progress.written, offset = work->size;
  PIN(written);
  PIN(offset);
  if (written >= RUNTIME_ENTRIES || offset > NATIVE_BYTES)
    return false;
  struct runtime_entry *entries = (struct runtime_entry *)(work->data + (offset & -8ULL));
  return !(runtime_capture_step_of(RUNTIME_KIND, &work->plan, hints, &work->progress,
                                   entries + written) &
           RUNTIME_CAPTURE_LAST);
}

struct walk {
  struct workspace *work;
  struct runtime_memo *hints;
};

static long walk_step(UNUSED uint32_t step, struct walk *walk) {
  return runtime_step(walk->work, walk->hints) ? LOOP_ON : LOOP_END;
}

static long workspace_step(uint32_t index, UNUSED void *context) {
  uint32_t zero = 0;
  void *all = bpf_map_lookup_elem(&workspaces, &zero);
  struct walk walk = {all ? bpf_map_lookup_elem(all, &index) : NULL,
                      bpf_map_lookup_elem(&memo, &zero)};
  struct workspace *work = walk.work;
  if (!work)
    return LOOP_END;
  if (work->owner != (current_owner() ^ owner_mark))
    return LOOP_ON;
  struct runtime_progress *progress = &work->progress;
  __builtin_memset(progress, 0, __builtin_offsetof(struct runtime_progress, block));
  progress->pc = work->sample.registers[REGISTER_PC];
  progress->sp = work->sample.registers[REGISTER_SP];
  progress->fp = work->sample.registers[REGISTER_FP];
  progress->opcode_register = work->sample.registers[REGISTER_PHP_OPCODE];
  progress->arguments[0] = work->sample.registers[REGISTER_FIRST_PARAMETER];
  progress->arguments[1] = work->sample.registers[REGISTER_SECOND_ARGUMENT];
  progress->thread_pointer = work->thread_top;
  progress->tid = work->sample.header.tid;
  progress->pid = work->sample.header.pid;
  bpf_loop(RUNTIME_STEPS, walk_step, &walk, 0);
  work->size += work->sample.runtime_size = progress->written * sizeof(struct runtime_entry);
  return LOOP_END;
}

SEC("perf_event")
int sonde_runtimes(void *context) {
  bpf_loop(MOST_WORKSPACES, workspace_step, NULL, 0);
  bpf_tail_call(context, &to_sampler, 0);
  return 0;
}
