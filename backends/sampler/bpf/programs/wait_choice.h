// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Which waits are worth a stack.
#pragma once

#include "ring.h"
#include "wait_cause.h"

INLINE int64_t random_part(void) {
  return (int64_t)bpf_get_prandom_u32() << (DRAW_BITS - 32);
}

INLINE void draw_begin(struct draw *draw) {
  draw->until_tick = random_part();
  draw->after_tick = (1LL << DRAW_BITS) - draw->until_tick;
}

// How many ticks fall in a wait that is shorter than a stretch. The ticks do not depend on the
// waits, so each wait's expected weight is its length.
INLINE uint32_t draw_ticks(struct draw *draw, uint64_t length_ns) {
  draw->until_tick -= length_ns * control.waits.parts_a_ns;
  uint32_t count = 0;
#pragma unroll
  for (; count < 2 && draw->until_tick < 0; count++) {
    int64_t passed = draw->until_tick + draw->after_tick;
    draw_begin(draw);
    draw->until_tick += passed;
  }
  return count;
}

enum {
  ALIKE_BURST_MS = 1000 * LIMIT_BPF_ALIKE_WAITS_BURST / LIMIT_BPF_ALIKE_WAITS_HZ,
  ANY_BURST_MS = 1000 * LIMIT_BPF_ANY_WAITS_BURST / LIMIT_BPF_ANY_WAITS_HZ,
};

// A bucket's depth is a time, so that it stays the same when the agent changes the interval.
INLINE uint64_t token_take(uint64_t *full_ns, uint64_t now_ns, uint64_t interval_ns,
                           uint64_t depth_ms) {
  uint64_t from_ns = MAX(*full_ns, now_ns);
  if (from_ns - now_ns > depth_ms * 1000000)
    return false;
  *full_ns = from_ns + interval_ns;
  return true;
}

// Whether to keep a long wait. A flood of waits in one place and of one length must not crowd out
// the unusual one, so each such kind has its own tokens. A kind has two buckets, as it may share
// either with a flood.
GLOBAL long is_worth_keeping(uint64_t site, uint64_t length_ns, uint64_t now_ns) {
  struct wait_tables *tables = shared_tables();
  if (!tables)
    return false;
#pragma unroll
  for (int shift = 1; shift < 64; shift *= 2)
    length_ns |= length_ns >> shift;
  uint64_t hash = mix(mix(site, 0), length_ns), interval_ns = control.waits.alike_interval_ns;
  if (token_take(&tables->sites[hash % SITE_BUCKETS], now_ns, interval_ns, ALIKE_BURST_MS) |
      token_take(&tables->sites[(hash >> 32) % SITE_BUCKETS], now_ns, interval_ns, ALIKE_BURST_MS))
    return true;
  return bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA) < settings.ring_bytes / 2 &&
         token_take(&tables->any_site, now_ns, control.waits.any_interval_ns, ANY_BURST_MS);
}
