#include "unwind/flow.h"

// Limit: instructions followed in code with no rules. Past it: the analysis stops.
#define LIMIT_UNWIND_ANALYSIS_STEPS 8192U
// Limit: branches that an analysis of code has yet to follow. Past it: further ones are left out.
#define LIMIT_UNWIND_ANALYSIS_PATH_COUNT 192U
// Limit: the search back for a function's start. Past it: it stops.
#define LIMIT_UNWIND_PROLOGUE_SEARCH_BYTES (4 * KIB)

enum {
  TARGET_SLOTS = 2048,
  WORK_PER_STEP = 12,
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

static struct instruction search_decode(struct search *search, uint64_t pc) {
  search->steps++;
  *search->code->work += WORK_PER_STEP;
  return arch_decode(code_at(search->code, pc));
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
  for (unsigned number = 0; number < GENERAL_REGISTER_COUNT; number++)
    path.registers[number] = (struct value){.kind = VALUE_REGISTER, .base = (uint8_t)number};
  if (is_return)
    path_execute(&path, (struct instruction){.operation = OPERATION_CALL, .source = NO_REGISTER});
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
      enum confidence confidence = arch_row_from_exit(search->code, &path, instruction, &candidate);
      if (confidence > best) {
        best = confidence;
        *row = candidate;
      }
    }
    has_more = search_advance(search, &path, instruction);
  }
  return best;
}

// Takes `start` for the start of the function if `pc` can be reached from it, and if what runs
// before any call keeps to the ABI. The middle of a function does not.
static enum confidence follow_from_entry(struct search *search, uint64_t start, uint64_t pc,
                                         struct row *row) {
  bool is_reached = false, has_evidence = false;
  struct path path;
  search_start(search, start, false);
  for (bool has_more = search_take(search, &path); has_more;) {
    if (path.pc == pc && !is_reached)
      is_reached = arch_row_from_entry(&path, row);
    if (path.has_called && is_reached)
      break;
    struct instruction instruction = search_decode(search, path.pc);
    enum conduct conduct = arch_conduct(&path, instruction);
    bool is_wrong = conduct == CONDUCT_WRONG;
    if (is_wrong && !path.has_called)
      return CONFIDENCE_NONE;
    is_wrong |= path.is_after_call && instruction.operation == OPERATION_NOP;
    has_evidence |= conduct == CONDUCT_RIGHT && !path.has_called;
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
  first += -first % ARCH_INSTRUCTION_ALIGNMENT;
  bool may_start = pc - first <= LIMIT_UNWIND_PROLOGUE_SEARCH_BYTES;
  for (uint64_t at = may_start ? first : pc - LIMIT_UNWIND_PROLOGUE_SEARCH_BYTES;
       at + is_return <= pc;) {
    struct instruction instruction = search_decode(search, at);
    if (may_start && ARCH_INSTRUCTION_ALIGNMENT == 1 &&
        code_matches(search->code, at, "", 1)) // zeros between sections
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
  enum rule_kind return_kind = row->registers[ARCH_RETURN_ADDRESS].kind;
  if ((return_kind != RULE_CFA && return_kind != RULE_UNSET) || row->cfa.is_address ||
      !(frame & register_bit(row->cfa.base)))
    return pc + 1;
  while (end - pc < 128) {
    struct instruction instruction = search_decode(search, end);
    uint64_t written = instruction_written(instruction);
    if (instruction.operation != OPERATION_MOVE && instruction.operation != OPERATION_LOAD &&
        instruction.operation != OPERATION_OTHER)
      break;
    // What follows a system call may have a row of its own, as in clone.
    if ((written & arch_preserved_registers) || (written & frame) ||
        arch_is_system_call(search->code, end))
      break;
    end += instruction.length;
  }
  return MAX(end, pc + 1);
}

bool flow_deduce_row(struct code *code, uint64_t pc, bool is_return, struct row *row) {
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

bool flow_deduce_frame_size(struct code *code, uint64_t start, uint64_t end, uint64_t pc,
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

bool flow_deduce_calling_row(struct code *code, uint64_t start, struct row *row) {
  struct search search;
  search.code = code;
  search.steps = LIMIT_UNWIND_ANALYSIS_STEPS / 2;
  struct path path;
  search_start(&search, start, false);
  for (bool has_more = search_take(&search, &path); has_more && !path.has_called;) {
    struct instruction instruction = search_decode(&search, path.pc);
    if (instruction_is_call(instruction) && arch_conduct(&path, instruction) == CONDUCT_RIGHT) {
      if (!value_is_original(path.registers[ARCH_FP])) // so that the row does not count from it
        path.registers[ARCH_FP].kind = VALUE_UNKNOWN;
      return arch_row_from_entry(&path, row) && row->cfa.base == ARCH_SP;
    }
    has_more = search_advance(&search, &path, instruction);
  }
  return false;
}
