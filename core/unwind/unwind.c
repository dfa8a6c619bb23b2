#include "unwind/unwind.h"

#include "unwind/rule_cache.h"
#include "unwind/table.h"
#include <sys/mman.h>

struct unwinder {
  struct rule_cache rules;
  struct cfi_reader reader;
};

struct unwinder *unwinder_new(void) {
  struct unwinder *unwinder =
      mmap(NULL, sizeof *unwinder, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (unwinder == MAP_FAILED)
    return NULL;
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

enum unwind_end unwinder_walk(struct unwinder *unwinder, const struct unwind_input *input,
                              struct unwind_frame *frames, size_t capacity, size_t *count) {
  struct unwind_registers registers = input->registers;
  uint64_t *sp = &registers.value[ARCH_SP], *fp = &registers.value[ARCH_FP];
  struct stack_copy stack = {input->stack, *sp, input->stack_size};
  const struct unwind_region *region = NULL;
  bool is_return = false;
  for (*count = 0; *count < capacity;) {
    uint64_t address = registers.pc - is_return;
    if (!region || address < region->start || address >= region->end)
      region = input->find_region(input->context, address);
    if (!region) {
      if (!*count)
        frames[(*count)++] = (struct unwind_frame){NULL, address};
      return UNWIND_NO_MAPPING;
    }
    address -= region->bias;
    frames[(*count)++] = (struct unwind_frame){region->module, address};
    struct compact_rule rule = {.kind = COMPACT_NO_RULE};
    struct row row;
    if (region->table && table_covers(region->table, address)) {
      uint64_t key = table_key(region->table, KEY_RULE, address);
      rule = rule_cache_get(&unwinder->rules, key);
      if (rule.kind == COMPACT_MISSING || rule.kind == COMPACT_NEEDS_ROW) {
        enum lookup found = table_find_row(region->table, &unwinder->reader, address, &row);
        if (found == LOOKUP_BAD)
          return UNWIND_BAD_RULE;
        bool is_missing = rule.kind == COMPACT_MISSING;
        rule = found == LOOKUP_FOUND ? compact_rule_from_row(&row)
                                     : (struct compact_rule){.kind = COMPACT_NO_RULE};
        if (is_missing)
          rule_cache_put(&unwinder->rules, key, address - row.start, row.end - address, rule);
      }
    }
    is_return = true;
    if (rule.kind == COMPACT_ROOT)
      return UNWIND_WHOLE;
    if (rule.kind == COMPACT_NEEDS_ROW) {
      enum step step = row_apply(&row, &stack, region->bias, &registers);
      if (step != STEP_DONE)
        return step == STEP_OUTSIDE_COPY ? UNWIND_STACK_CUT : UNWIND_NO_RULE;
      is_return = !row.is_signal_frame;
      continue;
    }
    if (rule.kind == COMPACT_NO_RULE) {
      if (*fp < *sp || *fp % 8 || *fp - stack.start >= stack.size)
        return UNWIND_NO_RULE;
      rule = (struct compact_rule){
          .kind = COMPACT_FROM_FP, .return_slot = 1, .fp_slot = 2, .cfa_offset = 16};
    }
    uint64_t cfa = (rule.kind == COMPACT_FROM_SP ? *sp : *fp) + rule.cfa_offset;
    if (cfa <= *sp)
      return UNWIND_BAD_RULE;
    if (!stack_read(&stack, cfa - rule.return_slot * UINT64_C(8), 8, &registers.pc))
      return UNWIND_STACK_CUT;
    if (rule.fp_slot)
      stack_read(&stack, cfa - rule.fp_slot * UINT64_C(8), 8, fp);
    *sp = cfa;
    registers.known = register_bit(ARCH_SP) | register_bit(ARCH_FP);
  }
  return UNWIND_TOO_DEEP;
}
