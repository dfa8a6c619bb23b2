// Recognizes V8, and steps over its frames.
#include "runtimes/v8/v8.h"

#include "runtimes/descriptors.h"
#include "runtimes/file.h"
#include "runtimes/memory.h"
#include "runtimes/walk.h"
#include <stdio.h>

#include "runtimes/v8/capture.h"

enum {
  FIRST_WITH_FEEDBACK_SLOT = 12,
  UNCOMPRESSED_SHIFT = 31,
  MOST_FRAME_BYTES = MIB,
};

static const char *const constant_names[V8_CONSTANT_COUNT] = {
    [V8_SMALL_INTEGER_SHIFT] = "v8dbg_SmiShiftSize",
    [V8_TYPE_FUNCTION_INFO] = "v8dbg_type_SharedFunctionInfo__SHARED_FUNCTION_INFO_TYPE",
    [V8_TYPE_SCOPE] = "v8dbg_type_ScopeInfo__SCOPE_INFO_TYPE",
    [V8_TYPE_SCRIPT] = "v8dbg_type_Script__SCRIPT_TYPE",
    [V8_TYPE_BYTECODE] = "v8dbg_type_BytecodeArray__BYTECODE_ARRAY_TYPE",
    [V8_TYPE_CODE] = "v8dbg_type_Code__CODE_TYPE",
    [V8_TYPE_INTERPRETER_DATA] = "v8dbg_type_InterpreterData__INTERPRETER_DATA_TYPE",
    [V8_INFO_LENGTH] = "v8dbg_class_SharedFunctionInfo__length__uint16_t",
    [V8_BYTECODE_DATA] = "v8dbg_class_BytecodeArray__data__uintptr_t",
    [V8_FRAME_WASM] = "v8dbg_frametype_WasmFrame",
};

enum {
  OLD_CODE_HEADER = ARCH_HAS_LINK_REGISTER ? 96 : 128
};

// Those of Node 18 to 24.
static const struct v8_offsets offsets[] = {
    {10, 2, 24, 32, 16, 24, 40, 0, OLD_CODE_HEADER, 2, 6, 7, false},
    {10, 8, 24, 32, 16, 24, 40, 0, OLD_CODE_HEADER, 2, 6, 7, false},
    {11, 3, 24, 32, 16, 24, 56, 32, 0, 2, 6, 7, false},
    {11, 8, 32, 32, 8, 16, 44, 24, 0, 2, 6, 7, false},
    {12, 4, 32, 24, 8, 16, 52, 32, 0, 2, 6, 7, false, 15},
    {12, 9, 32, 24, 8, 16, 52, 32, 0, 2, 6, 7, true, 16},
    {13, 6, 32, 24, 8, 16, 56, 32, 0, 3, 7, 8, true, 17},
};

static uint32_t read_constant(const struct runtime_file *file, struct runtime_symbol symbol) {
  uint32_t value = 0;
  return symbol.address && runtime_file_read(file, &value, sizeof value, symbol.address) ? value
                                                                                         : 0;
}

static void v8_recognize(const struct runtime_file *file, struct runtime_build *build) {
  struct v8_layout *layout = (void *)build->layout;
  uint32_t major = read_constant(file, build->symbols[V8_SYMBOL_MAJOR]);
  uint32_t minor = read_constant(file, build->symbols[V8_SYMBOL_MINOR]);
  snprintf(build->version, sizeof build->version, "with V8 %u.%u", major, minor);
  build->is_embedded = !strstr(file->name, "node");
  for (size_t i = 0; i < ARRAY_SIZE(offsets); i++)
    if (offsets[i].major == major && offsets[i].minor == minor)
      layout->at = offsets[i];
  if (!layout->at.major)
    return;
  struct runtime_symbol symbols[V8_CONSTANT_COUNT] = {0};
  runtime_file_symbols(file, constant_names, V8_CONSTANT_COUNT, false, symbols);
  if (!symbols[0].address)
    runtime_file_symbols(file, constant_names, V8_CONSTANT_COUNT, true, symbols);
  if (!build->symbols[V8_SYMBOL_BYTECODE_SIZES].address)
    runtime_file_symbols(file, &v8_runtime.symbols[V8_SYMBOL_BYTECODE_SIZES], 1, true,
                         &build->symbols[V8_SYMBOL_BYTECODE_SIZES]);
  build->is_known = true;
  build->plan = (struct runtime_plan){RUNTIME_V8, .at[V8_CLOSURE_INFO] = layout->at.closure_info};
  for (size_t i = 0; i < V8_CONSTANT_COUNT; i++) {
    layout->constants[i] = read_constant(file, symbols[i]);
    build->is_known &= layout->constants[i] != 0;
  }
  build->is_known &= layout->constants[V8_SMALL_INTEGER_SHIFT] == UNCOMPRESSED_SHIFT;
}

// 0 if it was not copied, or is below the stack pointer.
static uint64_t slot_of(const struct runtime_cursor *cursor, uint64_t below) {
  const uint64_t *registers = cursor->registers.value;
  uint64_t word = 0;
  if (registers[ARCH_FP] - registers[ARCH_SP] >= below)
    stack_read(cursor->stack, registers[ARCH_FP] - below, 8, &word);
  return word;
}

// The frame's function, if it was noted at the sample, or else its closure.
static uint64_t function_hint(const struct runtime_walk *walk,
                              const struct runtime_cursor *cursor) {
  uint64_t bytecode = slot_of(cursor, V8_BYTECODE_SLOT);
  for (size_t i = 0; cursor->index < 2 * (size_t)V8_NOTED_FRAMES && i < walk->entry_count; i++)
    if (walk->entries[i].object == bytecode &&
        walk->entries[i].extra == cursor->registers.value[ARCH_FP])
      return walk->entries[i].cookie;
  return slot_of(cursor, V8_CLOSURE_SLOT);
}

static const struct runtime_fact *code_fact(struct runtime_walk *walk, uint64_t pc,
                                            unsigned flags) {
  const struct runtime_fact *fact = runtime_ask(walk, V8_QUESTION_CODE, pc, flags);
  return fact && fact->payload_size == sizeof(struct v8_code) ? fact : NULL;
}

static void add_optimized(struct runtime_walk *walk, const struct runtime_fact *fact, size_t host) {
  for (size_t i = 0; i < fact->place_count; i++)
    runtime_add(walk, runtime_fact_places(fact)[i], host);
}

static void add_bytecode(struct runtime_walk *walk, const struct runtime_cursor *cursor,
                         int64_t offset) {
  const struct v8_layout *layout = v8_layout_of(&walk->facts->build);
  uint64_t feedback =
      layout->at.major >= FIRST_WITH_FEEDBACK_SLOT ? V8_FEEDBACK_SLOT : V8_OFFSET_SLOT;
  const struct runtime_fact *fact = runtime_ask_with(
      walk,
      (struct runtime_question){V8_QUESTION_BYTECODE, slot_of(cursor, V8_BYTECODE_SLOT),
                                .hints = {slot_of(cursor, feedback), function_hint(walk, cursor)}});
  if (!fact || !fact->place_count) {
    runtime_add(walk, runtime_unnamed(walk), cursor->index);
    return;
  }
  struct runtime_place place = runtime_fact_places(fact)[0];
  uint32_t line = offset >= 0 ? runtime_line_at(runtime_fact_payload(fact), fact->payload_size,
                                                (uint32_t)offset)
                              : 0;
  place.line = line ? line : place.line;
  runtime_add(walk, place, cursor->index);
}

// A builtin's frame can still hold what an interpreted one left there, and an interpreted one's
// closure can have moved. So one frame that is sound shows where the interpreter's calls return to,
// which goes into the notes. `*is_news` is then set, as frames further in may have been passed
// over.
static bool is_interpreted(struct runtime_walk *walk, const struct runtime_cursor *cursor,
                           bool *is_news) {
  uint64_t bytecode = slot_of(cursor, V8_BYTECODE_SLOT), offset = slot_of(cursor, V8_OFFSET_SLOT);
  uint64_t pc = cursor->registers.pc, *note = runtime_note_for(walk, pc);
  if (!v8_is_object(bytecode) || !offset || !v8_is_integer(offset))
    return false;
  if (note && *note)
    return true;
  if (!runtime_ask_with(walk,
                        (struct runtime_question){
                            V8_QUESTION_INTERPRETER, bytecode, pc, {function_hint(walk, cursor)}}))
    return false;
  *is_news = note && cursor->is_return && !cursor->region->is_jit;
  if (*is_news)
    *note = pc;
  return true;
}

// The frame counts it from the tagged pointer to the bytecode.
static int64_t interpreted_offset(const struct runtime_walk *walk,
                                  const struct runtime_cursor *cursor) {
  return (int64_t)(slot_of(cursor, V8_OFFSET_SLOT) >> 32) + 1 -
         v8_layout_of(&walk->facts->build)->constants[V8_BYTECODE_DATA];
}

// For a frame whose frame pointer is its own. Returns whether the walk must start again.
static bool add_functions(struct runtime_walk *walk, const struct runtime_cursor *cursor,
                          const struct runtime_fact *fact) {
  const struct v8_code *code = fact ? runtime_fact_payload(fact) : NULL;
  bool is_script = v8_is_object(slot_of(cursor, V8_CONTEXT_SLOT)), is_news = false;
  if (code && fact->place_count)
    add_optimized(walk, fact, cursor->index);
  else if (code && code->bytecode && code->bytecode == slot_of(cursor, V8_BYTECODE_SLOT))
    add_bytecode(walk, cursor, code->bytecode_offset);
  else if (is_script && is_interpreted(walk, cursor, &is_news))
    add_bytecode(walk, cursor, interpreted_offset(walk, cursor));
  else if (is_script && cursor->region->is_jit && cursor->is_return && (!code || code->bytecode))
    runtime_add(walk, runtime_unnamed(walk), cursor->index);
  return is_news;
}

static enum runtime_step go_to(struct runtime_cursor *cursor, uint64_t pc, uint64_t sp,
                               uint64_t fp) {
  cursor->registers.pc = pc;
  cursor->registers.value[ARCH_SP] = sp;
  cursor->registers.value[ARCH_FP] = fp;
  cursor->registers.known = UINT64_C(1) << ARCH_SP | UINT64_C(1) << ARCH_FP;
  return RUNTIME_STEP_DONE;
}

// Most builtins, and the handlers of bytecodes, have no frame.
static bool leave_frameless(struct runtime_walk *walk, struct runtime_cursor *cursor,
                            struct machine_rule rule) {
  const uint64_t *registers = cursor->registers.value;
  uint64_t sp = registers[ARCH_SP] + rule.bytes, fp = registers[ARCH_FP];
  uint64_t pc = registers[ARCH_RETURN_ADDRESS];
  if (!rule.is_known || (!rule.keeps_link && !stack_read(cursor->stack, sp - 8, 8, &pc)) ||
      (!rule.keeps_fp && !stack_read(cursor->stack, sp - 16, 8, &fp)) || pc <= UINT16_MAX)
    return false;
  const struct runtime_fact *caller = code_fact(walk, arch_code_address(pc), V8_IS_RETURN);
  if (!caller || !((const struct v8_code *)runtime_fact_payload(caller))->is_return_site)
    return false;
  go_to(cursor, pc, sp, fp);
  return true;
}

static enum runtime_step step_frame(struct runtime_walk *walk, struct runtime_cursor *cursor) {
  const struct v8_layout *layout = v8_layout_of(&walk->facts->build);
  const struct unwind_registers *registers = &cursor->registers;
  uint64_t fp = registers->value[ARCH_FP], pc, caller_fp;
  bool is_jit = cursor->region->is_jit;
  if ((!is_jit && cursor->region->module != walk->module) || !(registers->known >> ARCH_FP & 1) ||
      fp - registers->value[ARCH_SP] > MOST_FRAME_BYTES)
    return RUNTIME_STEP_DECLINED;
  // Other code without rules, such as a cipher's, can have any value for a frame pointer.
  uint64_t marker = slot_of(cursor, V8_CONTEXT_SLOT);
  if (!is_jit && fp != registers->value[ARCH_SP] && !v8_is_object(marker) && marker > UINT8_MAX)
    return RUNTIME_STEP_DECLINED;
  const struct runtime_fact *fact =
      is_jit || !cursor->is_return
          ? code_fact(walk, registers->pc,
                      (cursor->is_return ? V8_IS_RETURN : 0U) | (is_jit ? V8_IS_IN_HEAP : 0U))
          : NULL;
  if (is_jit && marker != 2 * (uint64_t)layout->constants[V8_FRAME_WASM])
    runtime_hide(walk, cursor->index);
  if (fact &&
      leave_frameless(walk, cursor, ((const struct v8_code *)runtime_fact_payload(fact))->rule)) {
    add_optimized(walk, fact, cursor->index);
    return RUNTIME_STEP_DONE;
  }
  if (add_functions(walk, cursor, fact))
    return RUNTIME_STEP_AGAIN;
  if (!stack_read(cursor->stack, fp, 8, &caller_fp) || !stack_read(cursor->stack, fp + 8, 8, &pc))
    return RUNTIME_STEP_CUT;
  // Where C++ enters JavaScript on AArch64, saved registers lie above the frame record.
  cursor->has_loose_sp = ARCH_HAS_LINK_REGISTER;
  return pc ? go_to(cursor, pc, fp + 16, caller_fp) : RUNTIME_STEP_FAILED;
}

const struct runtime v8_runtime = {
    .name = "Node",
    .language = "javascript",
    .versions = "18 to 24",
    .library = "libnode",
    .shows_file = true,
    .symbols = (const char *const[]){[V8_SYMBOL_MAJOR] = "_ZN2v88internal7Version6major_E",
                                     [V8_SYMBOL_MINOR] = "_ZN2v88internal7Version6minor_E",
                                     [V8_SYMBOL_BYTECODE_SIZES] =
                                         "_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE",
                                     NULL},
    .recognize = v8_recognize,
    .answer = v8_answer,
    .step = step_frame,
};
