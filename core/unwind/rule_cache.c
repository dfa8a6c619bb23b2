#include "unwind/rule_cache.h"

// The word below the CFA in which a register is saved, or 0 if no compact rule can say.
static unsigned rule_slot(const struct rule *rule) {
  if (rule->kind != RULE_CFA || !rule->is_address || rule->offset >= 0 || rule->offset % 8 ||
      rule->offset < -8 * SLOT_MASK)
    return 0;
  return (unsigned)(-rule->offset / 8);
}

static bool rule_keeps_value(const struct rule *rule) {
  return rule->kind == RULE_UNSET || rule->kind == RULE_SAME;
}

struct compact_rule compact_rule_from_row(const struct row *row) {
  const struct rule *cfa = &row->cfa, *fp = &row->registers[ARCH_FP];
  const struct rule *return_address = &row->registers[row->return_register];
  if (return_address->kind == RULE_UNDEFINED)
    return (struct compact_rule){.kind = COMPACT_ROOT};
  unsigned return_slot = rule_slot(return_address), fp_slot = rule_slot(fp);
  bool is_leaf = ARCH_HAS_LINK_REGISTER && row->return_register == ARCH_RETURN_ADDRESS &&
                 rule_keeps_value(return_address) && cfa->base == ARCH_SP;
  if (cfa->kind != RULE_REGISTER || cfa->is_address ||
      (cfa->base != ARCH_SP && cfa->base != ARCH_FP) || cfa->offset < (is_leaf ? 0 : 1) ||
      cfa->offset > CFA_OFFSET_MASK || (!return_slot && !is_leaf) ||
      (!fp_slot && !rule_keeps_value(fp)) || row->registers[ARCH_SP].kind != RULE_UNSET ||
      row->is_signal_frame || row->is_clone_return || row->has_left_stack || row->has_loose_cfa ||
      (row->in_red_zone & register_bit(ARCH_FP)))
    return (struct compact_rule){.kind = COMPACT_NEEDS_ROW};
  return (struct compact_rule){
      .kind = is_leaf                ? COMPACT_LEAF
              : cfa->base == ARCH_SP ? COMPACT_FROM_SP
                                     : COMPACT_FROM_FP,
      .return_slot = return_slot & SLOT_MASK,
      .fp_slot = fp_slot & SLOT_MASK,
      .cfa_offset = (unsigned)cfa->offset & CFA_OFFSET_MASK,
  };
}

static struct cached_rule *set_find_free(struct cached_rule *set) {
  for (size_t way = 0; way < RULE_CACHE_WAYS; way++)
    if (!set[way].rule.length)
      return &set[way];
  return NULL;
}

void rule_cache_put(struct rule_cache *cache, uint64_t key, uint64_t before, uint64_t after,
                    struct compact_rule rule) {
  before = MIN(before, UINT64_C(1) << RULE_CACHE_WIDE_SHIFT);
  after = MIN(after, UINT64_C(1) << RULE_CACHE_WIDE_SHIFT);
  rule.length = (before + after) & SLOT_MASK;
  bool is_wide = rule.length > 1 << RULE_CACHE_NARROW_SHIFT;
  struct cached_rule *wide = cache->sets[rule_cache_wide_set(key)];
  struct cached_rule *narrow = cache->sets[rule_cache_narrow_set(key)];
  struct cached_rule *entry = is_wide ? set_find_free(wide) : NULL;
  if (!entry)
    entry = set_find_free(narrow);
  if (!entry) {
    // A choice that looks random, so that no cycle of keys can defeat it.
    uint64_t choice = (++cache->evictions * UINT64_C(0x9e3779b97f4a7c15)) >> 56;
    entry = &(is_wide && (choice & RULE_CACHE_WAYS) ? wide : narrow)[choice % RULE_CACHE_WAYS];
  }
  *entry = (struct cached_rule){.key = key - before, .rule = rule};
}
