// The walk. It tracks only pc, sp and fp, and starts again tracking every register in the rare
// case that a rule turns out to need another.
#include "unwind/unwind.h"

#include "unwind/code.h"
#include "unwind/unwinder.h"

struct walk {
  struct unwinder *unwinder;
  const struct unwind_input *input;
  struct stack_copy stack;
  struct unwind_registers registers;
  bool is_return;          // the pc is a return address
  bool tracks_all;         // compact rules are not used
  bool has_dropped_values; // a compact rule was used, so other registers are unknown
  bool wants_all;          // and one of them was needed
  bool lacks_answer;       // a guess was judged before the rules that bear on it were found
  enum unwind_end end;
  struct unwind_frame *frames;
  size_t count, capacity;
  const struct unwind_region *recent[4]; // stacks go back and forth between a few modules
  size_t recent_count;
};

static bool region_holds(const struct unwind_region *region, uint64_t address) {
  return address - region->start < region->end - region->start;
}

static const struct unwind_region *walk_region(struct walk *walk, uint64_t address) {
  for (size_t i = 0; i < MIN(walk->recent_count, ARRAY_SIZE(walk->recent)); i++)
    if (region_holds(walk->recent[i], address))
      return walk->recent[i];
  const struct unwind_region *region = walk->input->find_region(walk->input->context, address);
  if (region)
    walk->recent[walk->recent_count++ % ARRAY_SIZE(walk->recent)] = region;
  return region;
}

// Every step returns whether the walk goes on. This ends it.
static bool walk_stop(struct walk *walk, enum unwind_end end) {
  walk->end = end;
  return false;
}

static bool walk_knows_fp(const struct walk *walk) {
  return walk->registers.known & register_bit(ARCH_FP);
}

static bool rule_is_simple(struct compact_rule rule) {
  return rule.kind == COMPACT_FROM_SP || rule.kind == COMPACT_FROM_FP;
}

struct frame {
  uint64_t pc, sp, fp;
  bool knows_fp;
};

static inline struct frame frame_from(const struct unwind_registers *registers) {
  return (struct frame){registers->pc, registers->value[ARCH_SP], registers->value[ARCH_FP],
                        registers->known & register_bit(ARCH_FP)};
}

static inline void frame_store(struct frame frame, struct unwind_registers *registers) {
  registers->pc = frame.pc;
  registers->value[ARCH_SP] = frame.sp;
  registers->value[ARCH_FP] = frame.fp;
  registers->known = register_bit(ARCH_SP) | (frame.knows_fp ? register_bit(ARCH_FP) : 0);
}

// As row_apply, for a simple rule.
static inline enum step frame_step(struct frame *frame, struct compact_rule rule,
                                   const struct stack_copy *stack) {
  bool is_from_fp = rule.kind == COMPACT_FROM_FP;
  if (UNLIKELY(is_from_fp && !frame->knows_fp))
    return STEP_UNKNOWN_REGISTER;
  uint64_t cfa = (is_from_fp ? frame->fp : frame->sp) + rule.cfa_offset;
  if (UNLIKELY(cfa <= frame->sp ||
               !stack_read(stack, cfa - rule.return_slot * UINT64_C(8), 8, &frame->pc)))
    return STEP_OUTSIDE_COPY;
  // A slot below the stack pointer has been popped already.
  uint64_t slot = cfa - rule.fp_slot * UINT64_C(8);
  if (rule.fp_slot && slot >= frame->sp)
    frame->knows_fp = stack_read(stack, slot, 8, &frame->fp);
  frame->sp = cfa;
  return STEP_DONE;
}

// Where a step would lead, before it is trusted.
struct attempt {
  enum step step;
  bool is_signal_frame, is_compact;
  struct unwind_registers registers;
};

static void attempt_row(const struct walk *walk, const struct row *row, uint64_t bias,
                        struct attempt *attempt) {
  attempt->registers = walk->registers;
  attempt->is_signal_frame = row->is_signal_frame;
  attempt->is_compact = false;
  attempt->step = row_apply(row, &walk->stack, bias, &attempt->registers);
  // Only a function that is juggling its stack, such as vfork or longjmp, has no frame at all.
  if (attempt->step == STEP_DONE && walk->is_return && !row->is_signal_frame &&
      attempt->registers.value[ARCH_SP] <= walk->registers.value[ARCH_SP])
    attempt->step = STEP_OUTSIDE_COPY;
}

static void attempt_compact(const struct walk *walk, struct compact_rule rule,
                            struct attempt *attempt) {
  struct frame frame = frame_from(&walk->registers);
  attempt->is_signal_frame = false;
  attempt->is_compact = true;
  attempt->step = frame_step(&frame, rule, &walk->stack);
  frame_store(frame, &attempt->registers);
}

// `rule` is the cached answer to the question, and is neither missing nor COMPACT_NO_RULE.
static void attempt_rule(struct walk *walk, const struct unwind_region *region,
                         enum question question, uint64_t address, struct compact_rule rule,
                         struct attempt *attempt) {
  const struct row *row;
  if (rule_is_simple(rule) && !walk->tracks_all)
    attempt_compact(walk, rule, attempt);
  else if (rule.kind == COMPACT_ROOT)
    attempt->step = STEP_ROOT;
  else if (rule.kind != COMPACT_BAD &&
           unwinder_row(walk->unwinder, region->table, question, address, &row) == LOOKUP_FOUND)
    attempt_row(walk, row, region->bias, attempt);
  else
    attempt->step = STEP_BAD;
}

static bool walk_commit(struct walk *walk, const struct attempt *attempt) {
  switch (attempt->step) {
  case STEP_DONE:
    break;
  case STEP_ROOT:
    return walk_stop(walk, UNWIND_WHOLE);
  case STEP_OUTSIDE_COPY:
    return walk_stop(walk, UNWIND_STACK_CUT);
  case STEP_UNKNOWN_REGISTER:
    walk->wants_all = walk->has_dropped_values;
    return walk_stop(walk, UNWIND_NO_RULE);
  case STEP_BAD:
    return walk_stop(walk, UNWIND_BAD_RULE);
  }
  if (attempt->is_compact)
    frame_store(frame_from(&attempt->registers), &walk->registers);
  else
    walk->registers = attempt->registers;
  walk->has_dropped_values |= attempt->is_compact;
  walk->is_return = !attempt->is_signal_frame;
  return true;
}

// Code that cannot be read, as JIT code cannot, is taken to have made an indirect call.
static enum return_site walk_return_site(struct walk *walk, uint64_t pc) {
  bool is_surely_data = pc < 4096 || pc > INT64_MAX || pc - walk->stack.start < walk->stack.size;
  const struct unwind_region *region = is_surely_data ? NULL : walk_region(walk, pc - 1);
  if (!region)
    return RETURN_SITE_NONE;
  if (!region->table)
    return RETURN_SITE_INDIRECT_CALL;
  return unwinder_number(walk->unwinder, region->table, QUESTION_RETURN_SITE, pc - region->bias);
}

static bool attempt_is_plausible(struct walk *walk, const struct attempt *attempt) {
  return attempt->step == STEP_DONE &&
         (attempt->is_signal_frame ||
          walk_return_site(walk, attempt->registers.pc) != RETURN_SITE_NONE);
}

// Whether the stack between the stack pointer and the frame pointer holds what looks like a return
// address, in which case the frame pointer may be a caller's.
static bool frame_may_hide_caller(struct walk *walk, bool only_indirect) {
  struct frame frame = frame_from(&walk->registers);
  if (frame.fp - frame.sp > LIMIT_UNWIND_FRAME_CHECK_BYTES)
    return true;
  for (uint64_t slot = frame.sp, word = 0; slot < frame.fp; slot += 8) {
    stack_read(&walk->stack, slot, 8, &word);
    enum return_site site = walk_return_site(walk, word);
    if (site != RETURN_SITE_NONE && !(only_indirect && site == RETURN_SITE_DIRECT_CALL))
      return true;
  }
  return false;
}

static enum compact_kind walk_rule_kind(struct walk *walk, enum question question,
                                        uint64_t address) {
  const struct unwind_region *region = walk_region(walk, address);
  if (!region)
    return COMPACT_NO_RULE;
  struct compact_rule rule =
      unwinder_rule(walk->unwinder, region->table, question, address - region->bias);
  walk->lacks_answer |= rule.kind == COMPACT_MISSING;
  return (enum compact_kind)rule.kind;
}

// Compiled code reaches JIT code by an indirect call. If the frame pointer leads to such a call,
// the return address of a direct one on top of the stack is left from an earlier callee.
static bool is_stale_in_jit_frame(struct walk *walk, enum return_site site, uint64_t pc) {
  struct frame frame = frame_from(&walk->registers);
  uint64_t caller;
  return site == RETURN_SITE_DIRECT_CALL &&
         walk_rule_kind(walk, QUESTION_RULE, pc - 1) != COMPACT_NO_RULE && frame.knows_fp &&
         frame.fp > frame.sp && stack_read(&walk->stack, frame.fp + 8, 8, &caller) &&
         walk_return_site(walk, caller) == RETURN_SITE_INDIRECT_CALL;
}

static bool step_by_frame_pointer(struct walk *walk, bool is_jit) {
  struct frame frame = frame_from(&walk->registers);
  struct attempt attempt;
  struct row row;
  row.start = row.end = 0;
  // Interrupted JIT code may be a leaf without a frame, or at either end of a function.
  if (is_jit && !walk->is_return && !(frame.knows_fp && frame.fp == frame.sp)) {
    arch_frameless_row(&walk->registers, &walk->stack, &row);
    attempt_row(walk, &row, 0, &attempt);
    enum return_site site =
        attempt.step == STEP_DONE ? walk_return_site(walk, attempt.registers.pc) : RETURN_SITE_NONE;
    if (site != RETURN_SITE_NONE && !is_stale_in_jit_frame(walk, site, attempt.registers.pc))
      return walk_commit(walk, &attempt);
  }
  if (!frame.knows_fp || frame.fp < frame.sp || frame.fp % 8)
    return walk_stop(walk, UNWIND_NO_RULE);
  if (walk->tracks_all) {
    arch_frame_pointer_row(&row);
    attempt_row(walk, &row, 0, &attempt);
  } else {
    attempt_compact(walk, walk->unwinder->frame_pointer_rule, &attempt);
  }
  if (attempt.step != STEP_DONE) {
    bool is_near = frame.fp - walk->stack.start < walk->stack.size + LIMIT_UNWIND_FRAME_CHECK_BYTES;
    return walk_stop(walk, is_near ? UNWIND_STACK_CUT : UNWIND_NO_RULE);
  }
  enum return_site site = walk_return_site(walk, attempt.registers.pc);
  // JIT code keeps frames as a rule, and they are full of stale addresses. But compiled code that
  // seems to call it directly is more likely a caller further up.
  bool is_doubtful =
      !is_jit || (site == RETURN_SITE_DIRECT_CALL &&
                  walk_rule_kind(walk, QUESTION_RULE, attempt.registers.pc - 1) != COMPACT_NO_RULE);
  if (site == RETURN_SITE_NONE || (is_doubtful && frame_may_hide_caller(walk, is_jit)))
    return walk_stop(walk, UNWIND_NO_RULE);
  return walk_commit(walk, &attempt);
}

static bool step_without_rule(struct walk *walk, const struct unwind_region *region) {
  uint64_t pc = walk->registers.pc - region->bias;
  enum question question = walk->is_return ? QUESTION_DEDUCED_CALLER_RULE : QUESTION_DEDUCED_RULE;
  struct compact_rule rule = unwinder_rule(walk->unwinder, region->table, question, pc);
  if (rule.kind == COMPACT_MISSING)
    return walk_stop(walk, UNWIND_AGAIN);
  if (rule.kind == COMPACT_NO_RULE)
    return step_by_frame_pointer(walk, region->is_jit);
  struct attempt attempt;
  attempt_rule(walk, region, question, pc, rule, &attempt);
  if (attempt.step == STEP_DONE && !attempt_is_plausible(walk, &attempt))
    return step_by_frame_pointer(walk, false);
  // Nothing calls a trampoline, so the byte before it belongs to something else.
  if (walk->is_return && (attempt.step == STEP_ROOT || rule.kind == COMPACT_NEEDS_ROW) &&
      walk_return_site(walk, walk->registers.pc) >= RETURN_SITE_SIGNAL)
    walk->frames[walk->count - 1].address = pc;
  return walk_commit(walk, &attempt);
}

// A blocked thread's frame pointer is unknown until a frame restores it.
static void attempt_with_deduced_fp(struct walk *walk, const struct unwind_region *region,
                                    uint64_t address, struct compact_rule rule,
                                    struct attempt *attempt) {
  uint32_t size = unwinder_number(walk->unwinder, region->table, QUESTION_FRAME_SIZE,
                                  walk->registers.pc - region->bias);
  if (!size)
    return;
  walk->registers.value[ARCH_FP] = walk->registers.value[ARCH_SP] + size - 1;
  walk->registers.known |= register_bit(ARCH_FP);
  attempt_rule(walk, region, QUESTION_RULE, address, rule, attempt);
  if (attempt->step == STEP_DONE && !attempt_is_plausible(walk, attempt))
    attempt->step = STEP_UNKNOWN_REGISTER;
}

// OpenSSL's SHA-2 code keeps its caller's stack pointer in the red zone, which is not copied. It
// has another copy in its frame: the first word that points to a return address just above.
static void attempt_with_guessed_red_zone(struct walk *walk, const struct unwind_region *region,
                                          struct compact_rule rule, struct attempt *attempt) {
  struct stack_copy *stack = &walk->stack;
  uint64_t end = stack->start + LIMIT_UNWIND_FRAME_CHECK_BYTES, word, target;
  for (uint64_t slot = stack->start; slot < end && stack_read(stack, slot, 8, &word); slot += 8) {
    if (word <= slot || word >= end || !stack_read(stack, word, 8, &target) ||
        walk_return_site(walk, target) == RETURN_SITE_NONE)
      continue;
    stack->red_zone_guess = word;
    attempt_rule(walk, region, QUESTION_RULE, walk->frames[0].address, rule, attempt);
    stack->red_zone_guess = 0;
    if (attempt->step == STEP_DONE && attempt->registers.pc != target)
      attempt->step = STEP_OUTSIDE_COPY;
    return;
  }
}

// Everything that the fast loop leaves out.
static __attribute__((noinline)) bool
step_slowly(struct walk *walk, const struct unwind_region *region, struct compact_rule rule) {
  if (rule.kind == COMPACT_MISSING)
    return walk_stop(walk, UNWIND_AGAIN);
  if (rule.kind == COMPACT_NO_RULE)
    return step_without_rule(walk, region);
  struct unwind_frame *frame = &walk->frames[walk->count - 1];
  struct attempt attempt;
  attempt_rule(walk, region, QUESTION_RULE, frame->address, rule, &attempt);
  if (attempt.step == STEP_UNKNOWN_REGISTER && !walk_knows_fp(walk))
    attempt_with_deduced_fp(walk, region, frame->address, rule, &attempt);
  if (attempt.step == STEP_OUTSIDE_COPY && walk->count == 1 && rule.kind == COMPACT_NEEDS_ROW)
    attempt_with_guessed_red_zone(walk, region, rule, &attempt);
  if (attempt.step == STEP_DONE && attempt.is_signal_frame && walk->is_return &&
      walk_return_site(walk, walk->registers.pc) == RETURN_SITE_SIGNAL)
    frame->address++;
  return walk_commit(walk, &attempt);
}

// Steps through frames with simple rules while they stay in `region`, the first of them being
// known to. Returns whether the walk goes on.
static bool walk_through_region(struct walk *walk, const struct unwind_region *region) {
  const struct unwind_region local = *region;
  const struct stack_copy stack = walk->stack;
  struct frame frame = frame_from(&walk->registers);
  uint64_t address = frame.pc - walk->is_return;
  struct unwinder *unwinder = walk->unwinder;
  size_t count = walk->count, slot_count = unwinder->last_slot_count, steps = 0;
  struct compact_rule rule;
  bool is_stuck;
  do {
    walk->frames[count++] = (struct unwind_frame){local.module, address - local.bias};
    rule = unwinder_rule(unwinder, local.table, QUESTION_RULE, address - local.bias);
    is_stuck =
        !rule_is_simple(rule) || walk->tracks_all || frame_step(&frame, rule, &stack) != STEP_DONE;
    if (UNLIKELY(is_stuck))
      break;
    steps++;
    if (slot_count < ARRAY_SIZE(unwinder->last_slots))
      unwinder->last_slots[slot_count++] = frame.sp - 8;
    address = frame.pc - 1;
  } while (region_holds(&local, address) && count < walk->capacity);
  walk->count = count;
  unwinder->last_slot_count = slot_count;
  if (steps) {
    frame_store(frame, &walk->registers);
    walk->is_return = walk->has_dropped_values = true;
  }
  return !is_stuck || step_slowly(walk, region, rule);
}

static void walk_run(struct walk *walk) {
  const struct unwind_registers *first = &walk->input->registers;
  walk->registers.pc = first->pc;
  walk->registers.known = first->known;
  memcpy(walk->registers.value, first->value, ARCH_REGISTER_COUNT * sizeof *first->value);
  walk->is_return = walk->has_dropped_values = walk->wants_all = false;
  walk->count = 0;
  walk->end = UNWIND_TOO_DEEP;
  while (walk->count < walk->capacity) {
    const struct unwind_region *region = walk_region(walk, walk->registers.pc - walk->is_return);
    if (!region) {
      if (walk->count == 0)
        walk->frames[walk->count++] = (struct unwind_frame){NULL, walk->registers.pc};
      // Coroutine libraries end a stack with a return address of zero. Only a rule can have led
      // here, as a guess is checked before it is taken.
      walk->end = walk->is_return && !walk->registers.pc ? UNWIND_WHOLE : UNWIND_NO_MAPPING;
      return;
    }
    if (!walk_through_region(walk, region))
      return;
  }
}

// The exit call that ends glibc's clone is its last instruction, so a thread in that call is seen
// under the rules of what comes next. Those lead nowhere, and then the code itself is asked.
static bool walk_began_at_root(struct walk *walk) {
  return walk_rule_kind(walk, QUESTION_DEDUCED_RULE, walk->input->registers.pc) == COMPACT_ROOT;
}

// The copy is cold, and each read of it waits for the one before. Outer frames seldom change from
// one sample to the next, so those reads can all be started at once.
static void prefetch_stack(struct unwinder *unwinder, const struct stack_copy *stack) {
  for (size_t offset = 0; offset < MIN(stack->size, 256); offset += 64)
    __builtin_prefetch(stack->bytes + offset);
  for (size_t i = 0; i < unwinder->last_slot_count; i++)
    if (unwinder->last_slots[i] - stack->start < stack->size)
      __builtin_prefetch(stack->bytes + (unwinder->last_slots[i] - stack->start));
  unwinder->last_slot_count = 0;
}

enum unwind_end unwinder_walk(struct unwinder *unwinder, const struct unwind_input *input,
                              struct unwind_frame *frames, size_t capacity, size_t *count) {
  struct walk walk; // not zeroed: most of it is registers, which are copied next
  walk.unwinder = unwinder;
  walk.input = input;
  walk.stack =
      (struct stack_copy){input->stack, input->registers.value[ARCH_SP], input->stack_size};
  prefetch_stack(unwinder, &walk.stack);
  walk.tracks_all = walk.lacks_answer = false;
  walk.frames = frames;
  walk.capacity = capacity;
  walk.recent_count = 0;
  unwinder->reader.work = 0;
  unwinder->has_learned = false;
  walk_run(&walk);
  if (walk.wants_all) {
    walk.tracks_all = true;
    walk_run(&walk);
  }
  if (walk.count == 1 && (walk.end == UNWIND_STACK_CUT || walk.end == UNWIND_NO_MAPPING) &&
      walk_began_at_root(&walk))
    walk.end = UNWIND_WHOLE;
  *count = walk.count;
  return walk.lacks_answer ? UNWIND_AGAIN : walk.end;
}
