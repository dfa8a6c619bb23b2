// The caches that stand between a walk and the modules' tables.
#pragma once

#include "unwind/rule_cache.h"
#include "unwind/table.h"

// Limit: cached rules of unusual frames. Past it: rules are worked out again.
#define LIMIT_UNWIND_ROW_CACHE_COUNT 256U

struct cached_row {
  uint64_t first_key, key_count;
  struct row row;
};

struct unwinder {
  struct rule_cache rules;
  struct cached_row rows[LIMIT_UNWIND_ROW_CACHE_COUNT];
  uint64_t last_slots[64]; // where the last walk found return addresses, innermost first
  size_t last_slot_count;
  struct compact_rule frame_pointer_rule;
  bool has_learned; // this walk has added to `rules`, so a second try would get further
  bool is_waiting;  // this walk has met a read that would wait, and can trust nothing since
  struct cfi_reader reader;
};

// As table_find_row. The row is valid until the next call.
enum lookup unwinder_row(struct unwinder *unwinder, struct unwind_table *table,
                         enum question question, uint64_t address, const struct row **row);

struct compact_rule unwinder_learn_rule(struct unwinder *unwinder, struct unwind_table *table,
                                        enum question question, uint64_t address);

// COMPACT_MISSING means that the loop needs a turn first.
static inline struct compact_rule unwinder_rule(struct unwinder *unwinder,
                                                struct unwind_table *table, enum question question,
                                                uint64_t address) {
  if (UNLIKELY(!table || !table_covers(table, address)))
    return (struct compact_rule){.kind = COMPACT_NO_RULE};
  const struct compact_rule *rule =
      rule_cache_get(&unwinder->rules, table_key(table, question, address));
  return LIKELY(rule) ? *rule : unwinder_learn_rule(unwinder, table, question, address);
}

// As table_find_number, for any table and address.
uint32_t unwinder_number(struct unwinder *unwinder, struct unwind_table *table,
                         enum question question, uint64_t pc);
