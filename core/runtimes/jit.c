#include "runtimes/jit.h"

#include "runtimes/machine.h"

enum {
  MOST_CALLER_FRAME_BYTES = 4 * KIB
};

// Whether `fp` can be the frame pointer of the runtime's function that `slot` returns to.
static bool is_callers_fp(const struct runtime_walk *walk, const struct runtime_cursor *cursor,
                          uint64_t slot, uint64_t fp) {
  const struct runtime_build *build = &walk->facts->build;
  uint64_t pc;
  return fp - slot < MOST_CALLER_FRAME_BYTES && stack_read(cursor->stack, fp + 8, 8, &pc) &&
         pc >= build->code_start && pc < build->code_end;
}

// Where the code has saved its caller's frame pointer, or 0 if that is still in its register.
static uint64_t find_saved_fp(const struct runtime_walk *walk, const struct runtime_cursor *cursor,
                              uint64_t slot) {
  uint64_t fp = cursor->registers.value[ARCH_FP], at = slot;
  if (fp == slot - 8)
    return fp;
  while (!is_callers_fp(walk, cursor, slot, fp))
    if ((at -= 8) < cursor->registers.value[ARCH_SP] || !stack_read(cursor->stack, at, 8, &fp))
      return 0;
  return at == slot ? 0 : at;
}

static enum runtime_step return_through(struct runtime_cursor *cursor, uint64_t slot,
                                        uint64_t fp_slot) {
  struct unwind_registers *registers = &cursor->registers;
  if (!stack_read(cursor->stack, slot, 8, &registers->pc))
    return RUNTIME_STEP_CUT;
  if (fp_slot)
    stack_read(cursor->stack, fp_slot, 8, &registers->value[ARCH_FP]);
  registers->value[ARCH_SP] = slot + 8;
  registers->known &= UINT64_C(1) << ARCH_SP | UINT64_C(1) << ARCH_FP;
  return RUNTIME_STEP_DONE;
}

enum runtime_step runtime_leave_jit(struct runtime_walk *walk, struct runtime_cursor *cursor,
                                    const struct runtime_symbol *callers, size_t count,
                                    uint64_t most_bytes) {
  if (ARCH_HAS_LINK_REGISTER || !cursor->region->is_jit)
    return RUNTIME_STEP_DECLINED;
  uint64_t sp = cursor->registers.value[ARCH_SP], pc;
  for (uint64_t slot = sp; slot - sp < most_bytes && stack_read(cursor->stack, slot, 8, &pc);
       slot += 8) {
    bool is_in_caller = false;
    for (size_t i = 0; i < count; i++)
      is_in_caller |= pc - callers[i].address < callers[i].size;
    if (!is_in_caller)
      continue;
    if (runtime_ask(walk, RUNTIME_QUESTION_INDIRECT_CALL, pc, 0))
      return return_through(cursor, slot, find_saved_fp(walk, cursor, slot));
    if (walk->is_waiting)
      return RUNTIME_STEP_WAIT;
  }
  return RUNTIME_STEP_DECLINED;
}

enum runtime_step runtime_leave_trampoline(struct runtime_walk *walk,
                                           struct runtime_cursor *cursor) {
  if (ARCH_HAS_LINK_REGISTER || !cursor->region->is_jit)
    return RUNTIME_STEP_DECLINED;
  const struct runtime_fact *fact =
      runtime_ask(walk, RUNTIME_QUESTION_EPILOGUE, cursor->registers.pc, 0);
  if (!fact || fact->payload_size != sizeof(struct machine_rule))
    return walk->is_waiting ? RUNTIME_STEP_WAIT : RUNTIME_STEP_DECLINED;
  const struct machine_rule *rule = runtime_fact_payload(fact);
  uint64_t slot = cursor->registers.value[ARCH_SP] + rule->bytes - 8;
  return rule->is_known ? return_through(cursor, slot, rule->keeps_fp ? 0 : slot - 8)
                        : RUNTIME_STEP_DECLINED;
}
