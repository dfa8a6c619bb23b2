// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Sends the record of a wait or a waker, with the current task's stacks if they can be had.
#pragma once

#include "sample.h"
#include "wait_cause.h"

// Without a user stack. The agent counts a lost waker when its wait comes.
INLINE void wait_write(struct wait_scratch *scratch) {
  struct record_wait *record = &scratch->record;
  if (ring_write(record, scratch->size, sizeof *record, SHARE_SAMPLES, false) || record->wakee_tid)
    return;
  __sync_fetch_and_add(&control.waits.lost, record->flags / WAIT_IS_LONG & 1);
  __sync_fetch_and_add(&control.waits.lost_ns,
                       record->flags & WAIT_IS_EXACT
                           ? record->header.time_ns - record->since_ns
                           : (record->blocked_count + record->runnable_count) *
                                 control.waits.period_ns);
}

// Sets `scratch->paused` if wait_sample_finish must follow. Returns the runtime whose program must
// add to the sample before that, or RUNTIME_KIND_COUNT.
INLINE uint32_t wait_sample_begin(void *context, struct wait_scratch *scratch,
                                  struct followed_process *process) {
  struct record_wait *record = &scratch->record;
  bpf_get_current_comm(record->comm, record->header.tid ? sizeof record->comm : 1);
  uint32_t index = process ? workspace_claim(record->header.tid) : -1U;
  struct workspace *work = bpf_map_lookup_elem(&workspaces, &index);
  if (!work) {
    wait_write(scratch);
    return RUNTIME_KIND_COUNT;
  }
  work->owner ^= WAIT_OWNER_MARK;
  work->sample.header = record->header;
  work->sample.header.type = RECORD_WAIT_SAMPLE;
  work->sample.workspace = index;
  sample_fill(context, work, process, false);
  uint64_t offset = work->size, size = scratch->size;
  PIN(offset);
  PIN(size);
  if (offset <= NATIVE_BYTES && size <= sizeof *record &&
      !bpf_probe_read_kernel(work->data + offset, size, record))
    work->size += work->sample.kernel_size = size;
  scratch->paused = work->sample.workspace + 1;
  return sample_find_plan(work) ? work->plan.kind : RUNTIME_KIND_COUNT;
}

INLINE void wait_sample_finish(struct wait_scratch *scratch) {
  uint32_t index = scratch->paused - 1;
  struct workspace *work = bpf_map_lookup_elem(&workspaces, &index);
  scratch->paused = 0;
  if (!work || !sample_finish(work))
    wait_write(scratch);
}
