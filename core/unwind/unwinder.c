#include "unwind/unwinder.h"

#include "base/hash.h"
#include "unwind/code.h"
#include <sys/mman.h>

struct unwinder *unwinder_new(void) {
  // Fresh pages are zero, aligned, and cost nothing until they are touched.
  struct unwinder *unwinder =
      mmap(NULL, sizeof *unwinder, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (unwinder == MAP_FAILED)
    return NULL;
  struct row row = {0};
  arch_frame_pointer_row(&row);
  unwinder->frame_pointer_rule = compact_rule_from_row(&row);
  unwinder->reader.blocks = block_cache_new();
  if (unwinder->reader.blocks)
    return unwinder;
  unwinder_free(unwinder);
  return NULL;
}

void unwinder_free(struct unwinder *unwinder) {
  if (!unwinder)
    return;
  block_cache_free(unwinder->reader.blocks);
  munmap(unwinder, sizeof *unwinder);
}

static enum lookup find_row(struct unwinder *unwinder, struct unwind_table *table,
                            enum question question, uint64_t address, struct row *row) {
  unwinder->reader.work += 256; // the search, which may read the file
  enum lookup found = table_find_row(table, &unwinder->reader, question, address, row);
  unwinder->is_waiting |= table_would_wait(table);
  return found;
}

enum lookup unwinder_row(struct unwinder *unwinder, struct unwind_table *table,
                         enum question question, uint64_t address, const struct row **row) {
  uint64_t key = table_key(table, question, address);
  struct cached_row *cached = &unwinder->rows[hash_u64(key / 32) % ARRAY_SIZE(unwinder->rows)];
  *row = &cached->row;
  if (key - cached->first_key < cached->key_count)
    return LOOKUP_FOUND;
  // Rows evict one another, so a walk that needs too many might never finish however often it
  // was tried.
  if (unwinder->reader.work > 4 * LIMIT_UNWIND_WALK_WORK_BYTES)
    return LOOKUP_BAD;
  cached->key_count = 0;
  enum lookup found = find_row(unwinder, table, question, address, &cached->row);
  if (found == LOOKUP_FOUND) {
    cached->first_key = table_key(table, question, cached->row.start);
    cached->key_count = cached->row.end - cached->row.start;
  }
  return found;
}

struct compact_rule unwinder_learn_rule(struct unwinder *unwinder, struct unwind_table *table,
                                        enum question question, uint64_t address) {
  struct row row;
  bool is_over_budget = unwinder->reader.work > LIMIT_UNWIND_WALK_WORK_BYTES;
  enum lookup found = is_over_budget && unwinder->has_learned
                          ? LOOKUP_AGAIN
                          : find_row(unwinder, table, question, address, &row);
  unwinder->has_learned = true;
  if (found == LOOKUP_AGAIN)
    return (struct compact_rule){.kind = COMPACT_MISSING};
  struct compact_rule rule = {.kind = found == LOOKUP_BAD ? COMPACT_BAD : COMPACT_NO_RULE};
  if (found == LOOKUP_FOUND)
    rule = compact_rule_from_row(&row);
  rule_cache_put(&unwinder->rules, table_key(table, question, address), address - row.start,
                 row.end - address, rule);
  return rule;
}

uint32_t unwinder_number(struct unwinder *unwinder, struct unwind_table *table,
                         enum question question, uint64_t pc) {
  if (!table || !table_covers(table, pc))
    return 0;
  uint64_t key = table_key(table, question, pc);
  const struct compact_rule *known = rule_cache_get(&unwinder->rules, key);
  if (known)
    return known->cfa_offset;
  uint32_t number = table_find_number(table, &unwinder->reader, question, pc);
  if (table_would_wait(table)) {
    unwinder->is_waiting = true;
    return 0;
  }
  struct compact_rule answer = {.kind = COMPACT_NUMBER};
  answer.cfa_offset = (number <= CFA_OFFSET_MASK ? number : 0) & CFA_OFFSET_MASK;
  rule_cache_put(&unwinder->rules, key, 0, 1, answer);
  return answer.cfa_offset;
}
