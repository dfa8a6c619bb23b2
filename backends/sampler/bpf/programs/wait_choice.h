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

INLINE uint64_t token_take(uint64_t *full_ns, uint64_t now_ns, uint64_t interval_ns,
                           uint64_t burst) {
  uint64_t later_ns = MAX(*full_ns, now_ns) + interval_ns;
  if (later_ns - now_ns > burst * interval_ns)
    return false;
  *full_ns = later_ns;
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
  if (token_take(&tables->sites[hash % SITE_BUCKETS], now_ns, interval_ns,
                 LIMIT_BPF_ALIKE_WAITS_BURST) |
      token_take(&tables->sites[(hash >> 32) % SITE_BUCKETS], now_ns, interval_ns,
                 LIMIT_BPF_ALIKE_WAITS_BURST))
    return true;
  return bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA) < settings.ring_bytes / 2 &&
         token_take(&tables->any_site, now_ns, control.waits.any_interval_ns,
                    LIMIT_BPF_ANY_WAITS_BURST);
}
