// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The one ring of all CPUs. Its order is that of cause and effect, so the agent sorts nothing.
#pragma once

#include "ebpf/kernel.h"
#include "records.h"

const volatile struct settings settings;
struct control control;

struct {
  __uint(type, BPF_MAP_TYPE_RINGBUF);
  __uint(max_entries, 1 << 20);
} ring SEC(".maps");

// How full the ring may get, in sixteenths, for each kind of record. A deep stack thus gives way to
// other samples, and those to the sideband.
enum {
  SHARE_PAGES = 12,
  SHARE_SAMPLES = 15,
  SHARE_SIDEBAND = 16,
};

INLINE void header_set(struct record_header *header, enum record_type type, uint32_t pid,
                       uint32_t tid) {
  header->type = type;
  header->flags = 0;
  header->cpu = bpf_get_smp_processor_id();
  header->pid = pid;
  header->tid = tid;
  header->time_ns = bpf_ktime_get_ns();
}

// The flags to write a record with, or 0 if there is no room for it. A wake-up costs as much as
// dozens of samples, so it comes only when the agent has asked for one.
GLOBAL long ring_admit(uint64_t size, uint64_t share, uint64_t is_urgent) {
  uint64_t used = bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA) + size;
  if (used > settings.ring_bytes / 16 * share)
    return 0;
  if (control.wake_bytes && used >= control.wake_bytes)
    control.wake_bytes = 0;
  else if (!(is_urgent & control.wakes_for_sideband))
    return BPF_RB_NO_WAKEUP;
  control.wakes_for_sideband = 0;
  return BPF_RB_FORCE_WAKEUP;
}

INLINE bool ring_write(void *record, uint64_t size, uint64_t most_size, uint64_t share,
                       bool is_urgent) {
  uint64_t flags = ring_admit(size, share, is_urgent);
  PIN(size);
  return flags && size <= most_size && bpf_ringbuf_output(&ring, record, size, flags) == 0;
}

INLINE bool ring_write_sideband(void *record, uint64_t size, uint64_t most_size, bool is_urgent) {
  if (ring_write(record, size, most_size, SHARE_SIDEBAND, is_urgent))
    return true;
  __sync_fetch_and_add(&control.lost_sideband, 1);
  return false;
}
