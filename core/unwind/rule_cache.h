// Rules in 64 bits, cached by range of keys. Nearly every row is "the CFA is sp or fp plus a
// constant, and the return address and fp are saved near it", which is all that a walk needs.
#pragma once

#include "unwind/row.h"

// Limit: cached rules. Past it: rules are worked out again.
#define LIMIT_UNWIND_RULE_CACHE_BYTES (512 * KIB)

enum compact_kind {
  COMPACT_MISSING, // not known yet
  COMPACT_FROM_SP,
  COMPACT_FROM_FP,
  COMPACT_LEAF, // from sp, with the return address still in the link register
  COMPACT_ROOT,
  COMPACT_NEEDS_ROW,
  COMPACT_NO_RULE,
  COMPACT_BAD,
  COMPACT_NUMBER, // not a rule: another answer about the address, in `cfa_offset`
};

enum {
  SLOT_MASK = (1 << 12) - 1,
  CFA_OFFSET_MASK = (1 << 24) - 1,
};

struct compact_rule {
  uint64_t length : 12; // of the range of keys; set by the cache
  uint64_t kind : 4;
  uint64_t return_slot : 12; // in words below the CFA
  uint64_t fp_slot : 12;     // likewise; 0 if fp is unchanged
  uint64_t cfa_offset : 24;
};

struct compact_rule compact_rule_from_row(const struct row *row);

struct cached_rule {
  uint64_t key;
  struct compact_rule rule;
};

enum {
  RULE_CACHE_WAYS = 4, // one cache line
  RULE_CACHE_SETS = LIMIT_UNWIND_RULE_CACHE_BYTES / (RULE_CACHE_WAYS * sizeof(struct cached_rule)),
  RULE_CACHE_WIDE_SHIFT = 8,
  RULE_CACHE_NARROW_SHIFT = 3,
};

// A key has two sets. The wide one is shared with the 256 keys around it, so that one entry serves
// many scattered addresses. The narrow one takes the short rows of prologues, and any overflow.
struct rule_cache {
  _Alignas(64) struct cached_rule sets[RULE_CACHE_SETS][RULE_CACHE_WAYS];
  uint64_t evictions;
};

static inline size_t rule_cache_wide_set(uint64_t key) {
  return (key >> RULE_CACHE_WIDE_SHIFT) % RULE_CACHE_SETS;
}

static inline size_t rule_cache_narrow_set(uint64_t key) {
  return (((key >> RULE_CACHE_NARROW_SHIFT) * UINT64_C(0x9e3779b97f4a7c15)) >> 40) %
         RULE_CACHE_SETS;
}

// NULL if there is none. The rule is valid until the next rule_cache_put.
static inline const struct compact_rule *rule_cache_get(const struct rule_cache *cache,
                                                        uint64_t key) {
  const struct cached_rule *set = cache->sets[rule_cache_wide_set(key)];
  for (size_t way = 0; way < RULE_CACHE_WAYS; way++)
    if (key - set[way].key < set[way].rule.length)
      return &set[way].rule;
  set = cache->sets[rule_cache_narrow_set(key)];
  for (size_t way = 0; way < RULE_CACHE_WAYS; way++)
    if (key - set[way].key < set[way].rule.length)
      return &set[way].rule;
  return NULL;
}

// The rule holds from `before` keys before `key` up to, but not at, `after` keys after it.
void rule_cache_put(struct rule_cache *cache, uint64_t key, uint64_t before, uint64_t after,
                    struct compact_rule rule);
