// Steps over the JVM's interpreted, compiled and stub frames, and names them.
#include "runtimes/hotspot/hotspot.h"

#include "runtimes/descriptors.h"
#include "runtimes/walk.h"

// An interpreted frame, in bytes below its frame pointer.
enum {
  SENDER_SP_SLOT = 8,
  LAST_SP_SLOT = 16, // not zero while it calls a method
  METHOD_SLOT = 24,
};

enum {
  // DWARF numbers. The interpreter keeps its place in the bytecode in a register. On x86-64 the
  // same one holds the caller's stack pointer during a call, and the return address at its end.
  BYTECODE_REGISTER = ARCH_HAS_LINK_REGISTER ? 22 : 13,
  X86_RAX = 0,
  X86_RBX = 3,
  X86_R13 = 13,
  MOST_ARGUMENT_BYTES = 64 * KIB, // with the callee's variables
  MOST_STUB_FRAME_BYTES = 8 * KIB,
  STUB_SEARCH_BYTES = 512,
};

struct java_step {
  struct runtime_walk *walk;
  const struct hotspot_layout *layout;
  struct runtime_cursor *cursor;
  uint64_t pc, sp, fp;
  bool lacks_stack;
};

// 0 if it is not known.
static uint64_t register_value(const struct java_step *step, unsigned number) {
  const struct unwind_registers *registers = &step->cursor->registers;
  return registers->known >> number & 1 ? registers->value[number] : 0;
}

static uint64_t stack_word(struct java_step *step, uint64_t address) {
  uint64_t word = 0;
  step->lacks_stack |= !stack_read(step->cursor->stack, address, 8, &word) &&
                       address - step->sp < MOST_ARGUMENT_BYTES;
  return word;
}

static uint64_t return_address_at(struct java_step *step, uint64_t slot) {
  return arch_code_address(stack_word(step, slot));
}

static bool is_just_above_sp(const struct java_step *step, uint64_t address) {
  return address - step->sp < MOST_ARGUMENT_BYTES;
}

static bool go_to(struct java_step *step, uint64_t pc, uint64_t sp, uint64_t fp) {
  struct unwind_registers *registers = &step->cursor->registers;
  if (sp < step->sp)
    return false;
  registers->pc = pc;
  registers->value[ARCH_SP] = sp;
  registers->value[ARCH_FP] = fp;
  registers->known = UINT64_C(1) << ARCH_SP | UINT64_C(1) << ARCH_FP;
  return true;
}

// Java's frames return to nothing but generated code.
static bool go_to_java(struct java_step *step, uint64_t pc, uint64_t sp, uint64_t fp) {
  return hotspot_heap_of(step->layout, pc) && go_to(step, pc, sp, fp);
}

static const struct runtime_fact *code_fact(struct java_step *step, uint64_t pc, bool is_return) {
  const struct runtime_fact *fact =
      hotspot_heap_of(step->layout, pc)
          ? runtime_ask(step->walk, HOTSPOT_QUESTION_CODE, pc, is_return)
          : NULL;
  return fact && fact->payload_size == sizeof(struct hotspot_code) ? fact : NULL;
}

// NULL unless a call returns to `pc`, outside the interpreter.
static const struct hotspot_code *return_site(struct java_step *step, uint64_t pc) {
  const struct runtime_fact *fact =
      hotspot_range_holds(step->layout->interpreter, pc) ? NULL : code_fact(step, pc, true);
  const struct hotspot_code *code = fact ? runtime_fact_payload(fact) : NULL;
  return code && code->is_return_site ? code : NULL;
}

static bool can_return_to(struct java_step *step, uint64_t pc) {
  return hotspot_range_holds(step->layout->interpreter, pc) || return_site(step, pc);
}

static void add_functions(struct java_step *step, const struct runtime_fact *fact) {
  for (size_t i = 0; i < fact->place_count; i++)
    runtime_add(step->walk, runtime_fact_places(fact)[i], step->cursor->index);
}

static uint64_t bytecode_slot(const struct hotspot_layout *layout) {
  return layout->major == 8 ? 56 : ARCH_HAS_LINK_REGISTER ? 72 : 64;
}

// What holds the caller's stack pointer as a method is entered.
static uint64_t entering_sender_sp(const struct java_step *step) {
  return register_value(step, ARCH_HAS_LINK_REGISTER && step->layout->major >= 19 ? 19 : 13);
}

// On AArch64 an interpreted callee's frame overlaps the unused part of its caller's operand stack,
// so the caller's stack pointer can be below it. Such a caller needs only its frame pointer.
static uint64_t outside_callee(const struct java_step *step, uint64_t pc, uint64_t sender_sp,
                               uint64_t callee_end) {
  bool may_overlap =
      ARCH_HAS_LINK_REGISTER &&
      (hotspot_range_holds(step->layout->interpreter, pc) || pc == step->layout->call_stub_return);
  return may_overlap && callee_end - sender_sp < MOST_ARGUMENT_BYTES ? callee_end : sender_sp;
}

// The innermost frame may be half built, or half taken down. Its time then goes to its caller.
static bool leave_partial_frame(struct java_step *step) {
  bool is_entering = hotspot_range_holds(step->layout->method_entries, step->pc);
  uint64_t sp = step->sp, fp = step->fp;
  if (ARCH_HAS_LINK_REGISTER) {
    uint64_t link = arch_code_address(register_value(step, ARCH_RETURN_ADDRESS));
    uint64_t sender_sp = outside_callee(step, link, entering_sender_sp(step), sp);
    return is_entering && is_just_above_sp(step, sender_sp) &&
           (!is_just_above_sp(step, fp) || stack_word(step, fp - LAST_SP_SLOT)) &&
           go_to_java(step, link, sender_sp, fp);
  }
  uint64_t sender_sp = is_entering ? entering_sender_sp(step) : register_value(step, X86_RBX);
  if (is_entering && fp - sp <= bytecode_slot(step->layout))
    return go_to_java(step, stack_word(step, fp + 8),
                      fp == sp ? sender_sp : stack_word(step, fp - SENDER_SP_SLOT),
                      stack_word(step, fp));
  if (!is_just_above_sp(step, sender_sp))
    return false;
  uint64_t pushed = stack_word(step, sp);
  uint64_t popped = register_value(step, is_entering ? X86_RAX : X86_R13);
  if (can_return_to(step, pushed))
    return go_to(step, pushed, sender_sp, fp);
  return can_return_to(step, popped) && go_to(step, popped, sender_sp, fp);
}

static bool step_interpreted(struct java_step *step) {
  if (!step->cursor->is_return && leave_partial_frame(step))
    return true;
  uint64_t fp = step->fp, method = stack_word(step, fp - METHOD_SLOT);
  uint64_t pc = return_address_at(step, fp + 8);
  uint64_t sender_sp = outside_callee(step, pc, stack_word(step, fp - SENDER_SP_SLOT), fp + 16);
  if (fp < step->sp || !method || method % 8 || sender_sp <= fp ||
      !hotspot_heap_of(step->layout, pc))
    return false;
  const struct runtime_fact *fact = runtime_ask(step->walk, HOTSPOT_QUESTION_METHOD, method, 0);
  if (fact && fact->payload_size >= sizeof(struct hotspot_range)) {
    const struct hotspot_range *code = runtime_fact_payload(fact);
    uint64_t at = step->cursor->is_return ? 0 : register_value(step, BYTECODE_REGISTER);
    if (!hotspot_range_holds(*code, at))
      at = stack_word(step, fp - bytecode_slot(step->layout));
    uint32_t line = hotspot_range_holds(*code, at)
                        ? runtime_line_at(code + 1, fact->payload_size - sizeof *code,
                                          (uint32_t)(at - code->start))
                        : 0;
    if (fact->place_count)
      runtime_add(step->walk, (struct runtime_place){runtime_fact_places(fact)->function, line},
                  step->cursor->index);
  } else if (!step->walk->is_waiting) {
    runtime_add(step->walk, runtime_unnamed(step->walk), step->cursor->index);
  }
  return go_to(step, pc, sender_sp, stack_word(step, fp));
}

static uint64_t return_address_by(struct java_step *step, struct machine_rule rule) {
  return rule.keeps_link ? arch_code_address(register_value(step, ARCH_RETURN_ADDRESS))
                         : return_address_at(step, step->sp + rule.bytes - 8);
}

static bool step_by(struct java_step *step, struct machine_rule rule) {
  uint64_t sp = step->sp + rule.bytes;
  return (rule.bytes || rule.keeps_link) &&
         go_to_java(step, return_address_by(step, rule), sp,
                    rule.keeps_fp ? step->fp : stack_word(step, sp - 16));
}

static const struct machine_rule frameless = {ARCH_HAS_LINK_REGISTER ? 0 : 8, true, true,
                                              ARCH_HAS_LINK_REGISTER};

// An adapter between the interpreter and compiled code moves the return address, and the stack
// pointer, to make room for the arguments. The interpreter needs only its frame pointer.
static bool step_dispatch(struct java_step *step) {
  uint64_t pc = return_address_by(step, frameless);
  bool is_in_place = can_return_to(step, pc);
  if (!is_in_place &&
      (ARCH_HAS_LINK_REGISTER || !can_return_to(step, pc = register_value(step, X86_RAX))))
    return false;
  const struct hotspot_code *caller = return_site(step, pc);
  if (!caller || caller->kind != HOTSPOT_COMPILED)
    return go_to(step, pc, step->sp + frameless.bytes, step->fp);
  uint64_t candidates[] = {is_in_place ? step->sp + frameless.bytes : 0, entering_sender_sp(step),
                           step->sp};
  for (size_t i = 0; i < ARRAY_SIZE(candidates); i++)
    if (is_just_above_sp(step, candidates[i]) &&
        can_return_to(step, return_address_at(step, candidates[i] + caller->rule.bytes - 8)))
      return go_to(step, pc, candidates[i], step->fp);
  return false;
}

static bool is_called_by(struct java_step *step, const struct hotspot_code *stub,
                         struct machine_rule rule) {
  uint64_t pc = return_address_by(step, rule);
  const struct hotspot_code *caller = return_site(step, pc);
  int64_t target = caller ? (int64_t)(pc - step->pc) + caller->call_target : 0;
  return caller && caller->call_target && target >= stub->blob_start && target < stub->blob_end;
}

// Most stubs say nothing of their frame. A return address is believed if its call leads here.
static bool step_stub(struct java_step *step, const struct hotspot_code *code) {
  if (code->rule.is_known && can_return_to(step, return_address_by(step, code->rule)))
    return step_by(step, code->rule);
  bool is_innermost = !step->cursor->is_return;
  bool has_fp = step->fp - step->sp < MOST_STUB_FRAME_BYTES;
  struct machine_rule by_fp = {(uint32_t)(step->fp - step->sp) + 16, true};
  if (is_innermost && (!ARCH_HAS_LINK_REGISTER || step->fp != step->sp) &&
      is_called_by(step, code, frameless))
    return step_by(step, frameless);
  if (has_fp && is_called_by(step, code, by_fp))
    return step_by(step, by_fp);
  for (struct machine_rule rule = {16, true, true};
       rule.bytes <= (has_fp ? MIN(by_fp.bytes, STUB_SEARCH_BYTES) : STUB_SEARCH_BYTES);
       rule.bytes += 8)
    if (is_called_by(step, code, rule))
      return step_by(step, rule);
  if (is_innermost &&
      hotspot_range_holds(step->layout->interpreter, return_address_by(step, frameless)))
    return step_by(step, frameless);
  uint64_t pc = has_fp ? return_address_by(step, by_fp) : 0;
  return pc && (!hotspot_heap_of(step->layout, pc) || can_return_to(step, pc)) &&
         go_to(step, pc, step->fp + 16, stack_word(step, step->fp));
}

static bool step_generated(struct java_step *step) {
  bool is_return = step->cursor->is_return;
  const struct runtime_fact *fact = code_fact(step, step->pc, is_return);
  const struct hotspot_code *code = fact ? runtime_fact_payload(fact) : NULL;
  if (code && code->kind == HOTSPOT_DEOPTIMIZED) {
    is_return = true;
    fact = code_fact(step, return_address_at(step, step->sp + code->original_pc_offset), true);
    code = fact ? runtime_fact_payload(fact) : NULL;
  }
  // A virtual thread whose older frames are still in the heap ends here too.
  if (!code || (is_return && !code->is_return_site))
    return false;
  if (code->kind == HOTSPOT_COMPILED || step->walk->shows_native)
    add_functions(step, fact);
  if (code->kind == HOTSPOT_COMPILED)
    return step_by(step, code->rule);
  return code->kind == HOTSPOT_DISPATCH && !is_return ? step_dispatch(step) : step_stub(step, code);
}

static enum runtime_step hotspot_step(struct runtime_walk *walk, struct runtime_cursor *cursor) {
  if (!cursor->region->is_jit)
    return RUNTIME_STEP_DECLINED;
  if (!runtime_is_attached(walk))
    return walk->is_waiting ? RUNTIME_STEP_WAIT : RUNTIME_STEP_DECLINED;
  struct java_step step = {walk, hotspot_layout_of(&walk->facts->build), cursor,
                           cursor->registers.pc};
  if (!hotspot_heap_of(step.layout, step.pc))
    return RUNTIME_STEP_DECLINED;
  step.sp = register_value(&step, ARCH_SP);
  step.fp = register_value(&step, ARCH_FP);
  runtime_hide(walk, cursor->index);
  bool is_done;
  if (step.pc == step.layout->call_stub_return)
    is_done = go_to(&step, return_address_at(&step, step.fp + 8), step.fp + 16,
                    stack_word(&step, step.fp)) &&
              cursor->registers.pc;
  else if (hotspot_range_holds(step.layout->interpreter, step.pc))
    is_done = step_interpreted(&step);
  else
    is_done = step_generated(&step);
  if (is_done)
    return RUNTIME_STEP_DONE;
  if (walk->is_waiting)
    return RUNTIME_STEP_WAIT;
  return step.lacks_stack ? RUNTIME_STEP_CUT : RUNTIME_STEP_FAILED;
}

// The version is known only once the JVM has started.
static void hotspot_recognize(const struct runtime_file *file UNUSED, struct runtime_build *build) {
  build->is_known = true;
}

static bool hotspot_answer(const struct runtime_build *build,
                           const struct runtime_question *question, struct runtime_answer *answer) {
  const struct hotspot_layout *layout = hotspot_layout_of(build);
  return question->type == HOTSPOT_QUESTION_METHOD
             ? hotspot_answer_method(layout, question->object, answer)
             : hotspot_answer_code(layout, question->object, question->cookie, answer);
}

const struct runtime hotspot_runtime = {
    .name = "Java",
    .language = "java",
    .versions = "HotSpot 8 to 25",
    .library = "libjvm",
    .symbols = hotspot_symbols,
    .recognize = hotspot_recognize,
    .attach = hotspot_attach,
    .answer = hotspot_answer,
    .step = hotspot_step,
};
