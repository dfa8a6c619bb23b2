// Deduces a frame's layout by running x86-64 code on symbols: each value is what some register held
// at the start, plus a constant, or what memory held at such an address.
#include "unwind/x86_64_decode.h"

enum {
  STORE_COUNT = 16,
  TARGET_SLOTS = 2048,
  WORK_PER_STEP = 12,
  UNKNOWN_DEPTH = INT32_MIN,
  // A base that stands for a stack pointer of unknown value, so that pushes can still be popped.
  LOST_SP = UINT8_MAX,
};

enum value_kind {
  VALUE_UNKNOWN,
  VALUE_REGISTER,     // base + offset
  VALUE_LOADED,       // memory[base + offset] + addend
  VALUE_LOADED_TWICE, // memory[memory[base + offset] + addend], behind a saved stack pointer
};

struct value {
  uint8_t kind, base;
  int16_t addend;
  int32_t offset;
};

struct path {
  uint64_t pc;
  struct value registers[X86_REGISTER_COUNT];
  // A call that never returns can be followed by another function, so all after one is suspect.
  bool has_called;
  bool has_crossed_padding; // just after a call, which is how functions that end in one are parted
  bool is_after_call;
  uint8_t lost_count;
  struct value sp_at_call; // the highest
  size_t store_count;
  struct {
    struct value address, value;
  } stores[STORE_COUNT];
};

// Explores every path from an address, those that cross no call first.
struct search {
  struct code *code;
  size_t steps;
  bool is_partial;     // a path was given up for lack of room
  bool has_conflict;   // two paths met with different stack pointers
  size_t target_count; // the branch targets seen, and the stack's depth at each
  struct {
    uint32_t pc;
    int32_t depth;
  } targets[TARGET_SLOTS];
  size_t fresh_count, called_count; // two stacks, one at each end of `waiting`
  struct path waiting[LIMIT_UNWIND_ANALYSIS_PATH_COUNT];
};

static struct value value_plus(struct value value, int32_t offset) {
  if (value.kind == VALUE_LOADED)
    return __builtin_add_overflow(value.addend, offset, &value.addend)
               ? (struct value){VALUE_UNKNOWN}
               : value;
  if (offset != 0 && (value.kind != VALUE_REGISTER ||
                      __builtin_add_overflow(value.offset, offset, &value.offset) ||
                      value.offset < INT32_MIN / 4 || value.offset > INT32_MAX / 4))
    return (struct value){VALUE_UNKNOWN};
  return value;
}

static bool value_is_from(struct value value, unsigned base) {
  return value.kind == VALUE_REGISTER && value.base == base;
}

static bool value_equals(struct value a, struct value b) {
  return value_is_from(a, b.base) && b.kind == VALUE_REGISTER && a.offset == b.offset;
}

static bool is_preserved(unsigned number) {
  return arch_preserved_registers & register_bit(number);
}

// Whether this is what a preserved register held at the start.
static bool value_is_original(struct value value) {
  return value.kind == VALUE_REGISTER && value.offset == 0 && is_preserved(value.base);
}

static int32_t path_depth(const struct path *path) {
  struct value sp = path->registers[ARCH_SP];
  return value_is_from(sp, ARCH_SP) ? -sp.offset : UNKNOWN_DEPTH;
}

static struct value path_load(const struct path *path, struct value address) {
  for (size_t i = 0; i < path->store_count; i++)
    if (value_equals(path->stores[i].address, address))
      return path->stores[i].value;
  address.kind = address.kind == VALUE_REGISTER ? VALUE_LOADED
                 : address.kind == VALUE_LOADED ? VALUE_LOADED_TWICE
                                                : VALUE_UNKNOWN;
  return address;
}

// Stores that cannot be the saving of a register are dropped, unless they overwrite one.
static void path_store(struct path *path, struct value address, struct value value, bool is_push) {
  size_t i = 0;
  while (i < path->store_count && !value_equals(path->stores[i].address, address))
    i++;
  if (i == path->store_count) {
    bool is_on_stack = value_is_from(address, ARCH_SP) || value_is_from(address, ARCH_FP);
    if (i == STORE_COUNT || !(is_push || (is_on_stack && value_is_original(value))))
      return;
    path->store_count++;
  }
  path->stores[i].address = address;
  path->stores[i].value = value;
}

static void path_pop(struct path *path, uint8_t destination) {
  struct value *sp = &path->registers[ARCH_SP], value = path_load(path, *sp);
  *sp = value_plus(*sp, 8);
  if (destination != X86_NO_REGISTER)
    path->registers[destination] = value;
}

static void path_forget(struct path *path, uint64_t mask) {
  for (mask &= register_bit(X86_REGISTER_COUNT) - 1; mask; mask &= mask - 1)
    path->registers[__builtin_ctzll(mask)].kind = VALUE_UNKNOWN;
}

static void path_execute(struct path *path, struct instruction instruction) {
  struct value *registers = path->registers, source = {VALUE_UNKNOWN};
  if (instruction.source != X86_NO_REGISTER)
    source = registers[instruction.source];
  path->has_crossed_padding |= path->is_after_call && instruction.operation == OPERATION_NOP;
  path->is_after_call = instruction_is_call(instruction);
  switch (instruction.operation) {
  case OPERATION_PUSH:
    if (registers[ARCH_SP].kind != VALUE_REGISTER) // each such stack is far from the others
      registers[ARCH_SP] = (struct value){
          .kind = VALUE_REGISTER, .base = LOST_SP, .offset = path->lost_count++ << 20};
    registers[ARCH_SP] = value_plus(registers[ARCH_SP], -8);
    return path_store(path, registers[ARCH_SP], source, true);
  case OPERATION_POP:
    return path_pop(path, instruction.destination);
  case OPERATION_LEAVE:
    registers[ARCH_SP] = registers[ARCH_FP];
    return path_pop(path, ARCH_FP);
  case OPERATION_MOVE:
    registers[instruction.destination] = value_plus(source, instruction.offset);
    return;
  case OPERATION_LOAD:
    registers[instruction.destination] = path_load(path, value_plus(source, instruction.offset));
    return;
  case OPERATION_STORE:
    return path_store(path, value_plus(registers[instruction.destination], instruction.offset),
                      source, false);
  case OPERATION_CALL:
  case OPERATION_CALL_INDIRECT:
    path->has_called = true;
    if (!value_is_from(path->sp_at_call, registers[ARCH_SP].base) ||
        path->sp_at_call.offset < registers[ARCH_SP].offset)
      path->sp_at_call = registers[ARCH_SP];
    return path_forget(path, ~(arch_preserved_registers | register_bit(ARCH_SP)));
  default:
    return path_forget(path, instruction.written);
  }
}

static struct instruction search_decode(struct search *search, uint64_t pc) {
  search->steps++;
  *search->code->work += WORK_PER_STEP;
  return x86_decode(code_at(search->code, pc));
}

// Whether a path has been to `pc` before. With `is_target`, records that this one has.
static bool search_has_seen(struct search *search, const struct path *path, uint64_t pc,
                            bool is_target) {
  size_t slot = ((uint32_t)pc * 0x9e3779b1U >> 16) % TARGET_SLOTS;
  for (; search->targets[slot].pc; slot = (slot + 1) % TARGET_SLOTS) {
    if (search->targets[slot].pc == (uint32_t)pc) {
      search->has_conflict |= search->targets[slot].depth != path_depth(path);
      return true;
    }
  }
  if (!is_target)
    return false;
  if (search->target_count == TARGET_SLOTS * 3 / 4) {
    search->is_partial = true;
    return true;
  }
  search->target_count++;
  search->targets[slot].pc = (uint32_t)pc;
  search->targets[slot].depth = path_depth(path);
  return false;
}

static void search_queue(struct search *search, const struct path *path, uint64_t pc) {
  if (search_has_seen(search, path, pc, true))
    return;
  if (search->fresh_count + search->called_count == ARRAY_SIZE(search->waiting)) {
    search->is_partial = true;
    return;
  }
  size_t index = path->has_called ? ARRAY_SIZE(search->waiting) - ++search->called_count
                                  : search->fresh_count++;
  search->waiting[index] = *path;
  search->waiting[index].pc = pc;
}

static void search_start(struct search *search, uint64_t pc, bool is_return) {
  memset(search->targets, 0, sizeof search->targets);
  search->target_count = search->fresh_count = search->called_count = 0;
  search->is_partial = search->has_conflict = false;
  search->steps += 8;
  struct path path = {0};
  for (unsigned number = 0; number < X86_REGISTER_COUNT; number++)
    path.registers[number] = (struct value){.kind = VALUE_REGISTER, .base = (uint8_t)number};
  if (is_return)
    path_execute(&path,
                 (struct instruction){.operation = OPERATION_CALL, .source = X86_NO_REGISTER});
  search_queue(search, &path, pc);
}

static bool search_take(struct search *search, struct path *path) {
  if (search->fresh_count)
    *path = search->waiting[--search->fresh_count];
  else if (search->called_count)
    *path = search->waiting[ARRAY_SIZE(search->waiting) - search->called_count--];
  else
    return false;
  search->is_partial |= search->steps >= LIMIT_UNWIND_ANALYSIS_STEPS;
  return search->steps < LIMIT_UNWIND_ANALYSIS_STEPS;
}

// Runs the instruction at the path's pc, then moves to the next, on this path or another. False
// when there are no more.
static bool search_advance(struct search *search, struct path *path,
                           struct instruction instruction) {
  bool had_called = path->has_called;
  path_execute(path, instruction);
  path->pc += instruction.length;
  if (instruction.operation == OPERATION_BRANCH || instruction.operation == OPERATION_JUMP)
    search_queue(search, path, path->pc + (uint64_t)instruction.offset);
  if (path->has_called != had_called || search->steps >= LIMIT_UNWIND_ANALYSIS_STEPS)
    search_queue(search, path, path->pc);
  else if (!instruction_ends_path(instruction) && !search_has_seen(search, path, path->pc, false))
    return true;
  return search_take(search, path);
}

static struct rule rule_for_value(struct value value, struct value cfa) {
  if (value.kind == VALUE_LOADED_TWICE && cfa.kind == VALUE_LOADED && value.base == cfa.base &&
      value.offset == cfa.offset)
    return rule_saved_at(value.addend - cfa.addend);
  if (value.kind == VALUE_UNKNOWN || value.kind == VALUE_LOADED_TWICE || value.addend ||
      value.base == LOST_SP)
    return (struct rule){.kind = RULE_UNDEFINED};
  if (value.kind == VALUE_LOADED && value_is_from(cfa, value.base))
    return rule_saved_at(value.offset - cfa.offset);
  struct rule rule = rule_register(value.base, value.offset);
  rule.is_address = value.kind == VALUE_LOADED;
  return rule;
}

// The caller's stack pointer, given the stack pointer at a return and the address returned to.
static struct value cfa_at_exit(struct value sp, struct value target) {
  struct value slot = {VALUE_UNKNOWN};
  if (target.kind == VALUE_LOADED_TWICE && sp.kind == VALUE_LOADED)
    slot = sp;
  // This is not `sp` in a callee that pops its arguments, and so has moved its return address.
  if (target.kind == VALUE_LOADED && !target.addend &&
      (target.base != ARCH_SP || target.offset >= 0))
    slot = (struct value){.kind = VALUE_REGISTER, .base = target.base, .offset = target.offset};
  // vfork keeps its return address in a register, and pushes it last.
  if (target.kind == VALUE_REGISTER && !target.offset && !is_preserved(target.base) &&
      value_is_from(sp, ARCH_SP) && sp.offset == -8)
    slot = sp;
  return value_plus(slot, 8);
}

// How well the end of a path shows the way out of the function.
enum confidence {
  CONFIDENCE_NONE,
  CONFIDENCE_WEAK,
  CONFIDENCE_STRONG,
};

static enum confidence row_from_exit(struct search *search, const struct path *path,
                                     enum operation operation, struct row *row) {
  struct value sp = path->registers[ARCH_SP];
  // The head of a PLT jumps to the loader with two words pushed.
  if (operation == OPERATION_JUMP_IMPORTED &&
      code_matches(search->code, path->pc - 6, "\xff\x35", 2))
    sp = value_plus(sp, 16);
  struct value target = path_load(path, sp), cfa = cfa_at_exit(sp, target);
  // A stack pointer loaded from anywhere but the stack is a jump to some other frame.
  if (cfa.kind == VALUE_UNKNOWN || cfa.base == LOST_SP ||
      (cfa.kind == VALUE_LOADED && cfa.base != ARCH_SP && cfa.base != ARCH_FP))
    return CONFIDENCE_NONE;
  row_clear(row);
  row->cfa = rule_register(cfa.base, cfa.offset);
  row->cfa.is_address = cfa.kind == VALUE_LOADED;
  row->cfa_addend = cfa.addend;
  row->registers[ARCH_RETURN_ADDRESS] = rule_for_value(target, cfa);
  for (unsigned number = 0; number < X86_REGISTER_COUNT; number++) {
    struct value value = path->registers[number];
    if (!is_preserved(number) || (value_is_original(value) && value.base == number))
      continue;
    row->registers[number] = rule_for_value(value, cfa);
    if (value.kind == VALUE_LOADED && value.base == ARCH_SP && value.offset < 0)
      row->in_red_zone |= register_bit(number);
  }
  // An indirect jump may be a switch. A call made with nothing on the stack more likely never
  // returns, and the path has run on through the next function.
  bool may_be_switch = operation == OPERATION_JUMP_INDIRECT && !value_is_from(cfa, ARCH_FP);
  bool may_have_strayed = path->has_crossed_padding || (cfa.kind == VALUE_REGISTER &&
                                                        value_is_from(path->sp_at_call, cfa.base) &&
                                                        cfa.offset - path->sp_at_call.offset <= 8);
  return may_be_switch || may_have_strayed ? CONFIDENCE_WEAK : CONFIDENCE_STRONG;
}

static enum confidence follow_to_exit(struct search *search, uint64_t pc, bool is_return,
                                      struct row *row) {
  enum confidence best = CONFIDENCE_NONE;
  struct path path;
  search_start(search, pc, is_return);
  for (bool has_more = search_take(search, &path); has_more && best != CONFIDENCE_STRONG;) {
    struct instruction instruction = search_decode(search, path.pc);
    enum operation operation = instruction.operation;
    if (operation == OPERATION_RETURN || operation == OPERATION_JUMP_INDIRECT ||
        operation == OPERATION_JUMP_IMPORTED) {
      struct row candidate = {.start = row->start, .end = row->end};
      enum confidence confidence = row_from_exit(search, &path, operation, &candidate);
      if (confidence > best) {
        best = confidence;
        *row = candidate;
      }
    }
    has_more = search_advance(search, &path, instruction);
  }
  return best;
}

// `path` began at the function's first instruction.
static bool row_from_entry(const struct path *path, struct row *row) {
  struct value fp = path->registers[ARCH_FP], saved_fp = path_load(path, fp);
  bool has_frame =
      value_is_from(fp, ARCH_SP) && fp.offset == -8 && value_is_from(saved_fp, ARCH_FP);
  unsigned base = has_frame ? ARCH_FP : ARCH_SP;
  // Code that aligns the stack pointer first copies it to another register.
  for (unsigned other = 0; !value_is_from(path->registers[base], ARCH_SP); base = other++)
    if (other == X86_REGISTER_COUNT)
      return false;
  if (base == ARCH_SP && path_depth(path) < 0)
    return false;
  row_clear(row);
  row->cfa = rule_register(base, 8 - path->registers[base].offset);
  row->registers[ARCH_RETURN_ADDRESS] = rule_saved_at(-8);
  for (unsigned number = 0; number < X86_REGISTER_COUNT; number++) {
    struct value value = path->registers[number];
    if (is_preserved(number) && !(value_is_original(value) && value.base == number))
      row->registers[number].kind = RULE_UNDEFINED;
  }
  for (size_t i = path->store_count; i-- > 0;) {
    struct value address = path->stores[i].address, value = path->stores[i].value;
    if (value_is_from(address, ARCH_SP) && value_is_original(value))
      row->registers[value.base] = rule_saved_at(address.offset - 8);
  }
  return true;
}

// Takes `start` for the start of the function if `pc` can be reached from it, and if what runs
// before any call keeps to the ABI: aligned calls, balanced returns. The middle of a function does
// not, because the stack there is already aligned.
static enum confidence follow_from_entry(struct search *search, uint64_t start, uint64_t pc,
                                         struct row *row) {
  bool is_reached = false, has_evidence = false;
  struct path path;
  search_start(search, start, false);
  for (bool has_more = search_take(search, &path); has_more;) {
    if (path.pc == pc && !is_reached)
      is_reached = row_from_entry(&path, row);
    if (path.has_called && is_reached)
      break;
    struct instruction instruction = search_decode(search, path.pc);
    int32_t depth = path_depth(&path);
    bool is_call = instruction_is_call(instruction);
    bool is_test = depth != UNKNOWN_DEPTH && (is_call || instruction.operation == OPERATION_RETURN);
    bool is_wrong =
        is_test ? (is_call ? depth % 16 != 8 : depth != 0) : depth < 0 && depth != UNKNOWN_DEPTH;
    if (is_wrong && !path.has_called)
      return CONFIDENCE_NONE;
    is_wrong |= path.is_after_call && instruction.operation == OPERATION_NOP;
    has_evidence |= is_test && !path.has_called;
    has_more = is_wrong ? search_take(search, &path) : search_advance(search, &path, instruction);
  }
  return !is_reached          ? CONFIDENCE_NONE
         : has_evidence       ? CONFIDENCE_STRONG
         : search->is_partial ? CONFIDENCE_NONE
                              : CONFIDENCE_WEAK;
}

// Tries each instruction before `pc` that nothing need fall into, nearest first. Decoding that
// starts at a wrong byte falls into step after a few instructions.
static enum confidence follow_from_unknown_entry(struct search *search, uint64_t pc, bool is_return,
                                                 struct row *row) {
  uint64_t first, end, starts[128];
  size_t count = 0;
  elf_file_code_range(search->code->file, &first, &end);
  bool may_start = pc - first <= LIMIT_UNWIND_PROLOGUE_SEARCH_BYTES;
  for (uint64_t at = may_start ? first : pc - LIMIT_UNWIND_PROLOGUE_SEARCH_BYTES;
       at + is_return <= pc;) {
    struct instruction instruction = search_decode(search, at);
    if (may_start && code_matches(search->code, at, "", 1)) // zeros between sections
      instruction = (struct instruction){.operation = OPERATION_NOP, .length = 1};
    if (may_start && instruction.operation != OPERATION_NOP &&
        instruction.operation != OPERATION_TRAP)
      starts[count++ % ARRAY_SIZE(starts)] = at;
    may_start = instruction_ends_path(instruction) || instruction_is_call(instruction) ||
                (may_start && instruction.operation == OPERATION_NOP);
    if (__builtin_add_overflow(at, instruction.length, &at))
      break;
  }
  enum confidence best = CONFIDENCE_NONE;
  for (size_t i = count; i > 0 && count - i < ARRAY_SIZE(starts) && best != CONFIDENCE_STRONG;
       i--) {
    struct row candidate = {.start = row->start, .end = row->end};
    enum confidence confidence =
        follow_from_entry(search, starts[(i - 1) % ARRAY_SIZE(starts)], pc, &candidate);
    if (confidence != CONFIDENCE_NONE) {
      best = confidence;
      *row = candidate;
    }
  }
  return best;
}

// Where the instructions from `pc` first do something that could change its row.
static uint64_t plain_run_end(struct search *search, uint64_t pc, const struct row *row) {
  uint64_t end = pc, frame = register_bit(ARCH_SP) | register_bit(ARCH_FP);
  if (row->registers[ARCH_RETURN_ADDRESS].kind != RULE_CFA || row->cfa.is_address ||
      !(frame & register_bit(row->cfa.base)))
    return pc + 1;
  while (end - pc < 128) {
    struct instruction instruction = search_decode(search, end);
    uint64_t written = instruction.written;
    if (instruction.operation == OPERATION_MOVE || instruction.operation == OPERATION_LOAD)
      written = register_bit(instruction.destination);
    else if (instruction.operation != OPERATION_OTHER)
      break;
    // What follows a system call may have a row of its own, as in clone.
    if ((written & arch_preserved_registers) || (written & frame) ||
        code_matches(search->code, end, "\x0f\x05", 2))
      break;
    end += instruction.length;
  }
  return MAX(end, pc + 1);
}

bool x86_follow_flow(struct code *code, uint64_t pc, bool is_return, struct row *row) {
  struct search search;
  search.code = code;
  search.steps = LIMIT_UNWIND_ANALYSIS_STEPS / 2; // each way gets half
  enum confidence confidence = follow_to_exit(&search, pc, is_return, row);
  if (confidence == CONFIDENCE_STRONG) {
    row->end = is_return ? pc + 1 : plain_run_end(&search, pc, row);
    return true;
  }
  struct row other = {.start = row->start, .end = row->end};
  search.steps = LIMIT_UNWIND_ANALYSIS_STEPS / 2;
  if (follow_from_unknown_entry(&search, pc, is_return, &other) <= confidence)
    return confidence != CONFIDENCE_NONE;
  *row = other;
  return true;
}

bool arch_deduce_frame_size(struct code *code, uint64_t start, uint64_t end, uint64_t pc,
                            uint32_t *size) {
  struct search search;
  search.code = code;
  search.steps = 0;
  struct path path, at_switch = {0};
  bool is_reached = false;
  search_start(&search, start, false);
  for (bool has_more = search_take(&search, &path); has_more;) {
    bool is_inside = path.pc >= start && path.pc < end;
    struct value fp = path.registers[ARCH_FP];
    int32_t depth = path_depth(&path);
    if (depth == UNKNOWN_DEPTH) // alloca, or alignment of the stack
      return false;
    if (path.pc == pc) {
      if (!value_is_from(fp, ARCH_SP) || depth + fp.offset < 0 ||
          (is_reached && *size != (uint32_t)(depth + fp.offset)))
        return false;
      *size = (uint32_t)(depth + fp.offset);
      is_reached = true;
    }
    struct instruction instruction = search_decode(&search, path.pc);
    if (is_inside && instruction.operation == OPERATION_JUMP_INDIRECT && depth > 0)
      at_switch = path;
    // The cases of a switch are reached by no direct jump, and each follows the end of a path.
    if (is_inside && at_switch.pc && instruction_ends_path(instruction)) {
      uint64_t next = path.pc + instruction.length;
      bool had_conflict = search.has_conflict;
      for (struct instruction padding;
           next < end && search.steps < LIMIT_UNWIND_ANALYSIS_STEPS &&
           (padding = search_decode(&search, next)).operation == OPERATION_NOP;)
        next += padding.length;
      search_queue(&search, &at_switch, next);
      search.has_conflict = had_conflict;
    }
    has_more =
        is_inside ? search_advance(&search, &path, instruction) : search_take(&search, &path);
  }
  return is_reached && !search.has_conflict && !search.is_partial;
}
