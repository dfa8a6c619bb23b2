#include "backends/probe/reach.h"

#include "backends/probe/switches.h"

// Limit: branches of a probed function that wait to be followed. Past it: as for too many return
// instructions.
#define LIMIT_PROBE_OPEN_BRANCHES (16 * KIB)
// Limit: callees that are read to prove that one function's calls return. Past it: they are only
// presumed to.
#define LIMIT_PROBE_READ_CALLEES 16U

enum {
  UNKNOWN_HEIGHT = INT32_MIN,
  X86_LOCK = 0xf0,
};

struct path {
  uint64_t at;
  bool is_proven;
  // What the function has put on the stack, and had when it set the frame pointer. x86-64 only.
  int32_t height, fp_height;
  uint8_t first_pushed, last_condition;
  struct switch_state registers;
};

struct walk {
  struct reach *reach;
  bool stays_inside; // of the first part
  unsigned *callee_count;
  struct buffer paths;
  bool has_return, moves_return_address;
};

static bool function_returns(struct code_file *file, uint64_t entry, unsigned *callee_count);

void reach_free(struct reach *reach) {
  while (reach->part_count)
    free(reach->parts[--reach->part_count].bytes);
}

static const char *part_add(struct reach *reach, uint64_t address) {
  struct function_bounds bounds;
  struct elf_part place;
  if (reach->part_count == ARRAY_SIZE(reach->parts) ||
      !code_file_find_bounds(reach->file, address, &bounds) ||
      !elf_file_part_at(reach->file->elf, bounds.start, &place))
    return "the file does not say where it ends";
  size_t size = bounds.end - bounds.start;
  if (size > LIMIT_PROBE_FUNCTION_BYTES)
    return "it is too large";
  uint8_t *bytes = calloc(2, size + 1);
  if (!bytes || file_range_read(&place.bytes, 0, bytes, size) < 0) {
    free(bytes);
    return "its code cannot be read";
  }
  reach->parts[reach->part_count++] =
      (struct code_part){bounds, place.bytes.offset, .bytes = bytes, .marks = bytes + size};
  return NULL;
}

static struct code_part *part_find(struct reach *reach, uint64_t address) {
  for (struct code_part *part = reach->parts; part < reach->parts + reach->part_count; part++)
    if (part_holds(part, address))
      return part;
  return NULL;
}

static void mark(struct code_part *part, uint64_t address, uint8_t marks) {
  if (part && part_holds(part, address))
    part->marks[address - part->bounds.start] |= marks;
}

static bool is_walked(const struct code_part *part, const struct path *path) {
  return part_marks(part, path->at) & (path->is_proven ? MARK_PROVEN : MARK_PROVEN | MARK_PRESUMED);
}

static void jump(struct walk *walk, struct path path, uint64_t target) {
  struct reach *reach = walk->reach;
  if (!part_find(reach, target) && !walk->stays_inside)
    part_add(reach, target);
  struct code_part *part = part_find(reach, target);
  mark(part, target, target <= path.at ? MARK_TARGET | MARK_LOOP : MARK_TARGET);
  path.at = target;
  path.last_condition = 0;
  if (!part || target % ARCH_INSTRUCTION_ALIGNMENT ||
      walk->paths.size >= LIMIT_PROBE_OPEN_BRANCHES * sizeof path)
    reach->has_unknown_exits = true;
  else if (!is_walked(part, &path))
    buffer_append(&walk->paths, &path, sizeof path);
  if (!part && reach->stub_count < REACH_STUBS && code_file_is_in_plt(reach->file, target))
    reach->stubs[reach->stub_count++] = target;
}

// Every case must lie in a function. One that cannot happen may be given the function's end.
static bool jump_by_table(struct walk *walk, const struct code_part *part, const struct path *path,
                          struct instruction instruction) {
  struct code_file *file = walk->reach->file;
  struct switch_table table;
  struct function_bounds bounds;
  uint64_t target;
  if (!switch_state_find_table(&path->registers, part_bytes(part, path->at), instruction, &table))
    return false;
  bool is_inside = false;
  for (size_t i = 0; i < table.count; i++) {
    if (!switch_table_read(&table, file->elf, i, &target) ||
        !(part_holds(part, target) || target == part->bounds.end ||
          code_file_find_bounds(file, target, &bounds)))
      return false;
    is_inside |= part_holds(part, target);
  }
  // A table of other functions may be one that the program changes.
  for (size_t i = 0; is_inside && i < table.count; i++)
    if (switch_table_read(&table, file->elf, i, &target) && target != part->bounds.end)
      jump(walk, *path, target);
  return is_inside;
}

// With its frame still up, a function only jumps within itself.
static void jump_indirectly(struct walk *walk, struct code_part *part, const struct path *path,
                            struct instruction instruction) {
  if (jump_by_table(walk, part, path, instruction))
    return;
  part->has_hidden_paths |= instruction.operation == OPERATION_JUMP_INDIRECT;
  enum stated_frame frame = code_file_frame_at(walk->reach->file, path->at);
  walk->reach->has_unknown_exits |=
      frame != STATED_FRAME && (frame == STATED_NO_FRAME || path->height <= 0);
}

// NOLINTNEXTLINE(misc-no-recursion): by LIMIT_PROBE_READ_CALLEES
static void call(struct walk *walk, struct code_part *part, struct path *path,
                 struct instruction instruction) {
  struct reach *reach = walk->reach;
  uint64_t callee = instruction.operation == OPERATION_CALL ? target_of(path->at, instruction) : 0;
  bool is_listed = !callee;
  for (size_t i = 0; i < reach->call_count; i++)
    is_listed |= reach->calls[i] == callee;
  if (!is_listed && reach->call_count < REACH_CALLS)
    reach->calls[reach->call_count++] = callee;
  part->has_hidden_paths = true;
  // Assembly calls over a table to get its address.
  if (callee > path->at && part_holds(part, callee))
    jump(walk, (struct path){path->at, path->is_proven, UNKNOWN_HEIGHT, UNKNOWN_HEIGHT}, callee);
  // With no frame, no epilogue will prove what follows.
  path->is_proven = path->is_proven && !ARCH_HAS_LINK_REGISTER && callee && !path->height &&
                    function_returns(reach->file, callee, walk->callee_count);
}

static int32_t height_plus(int32_t height, int64_t more) {
  return height == UNKNOWN_HEIGHT || height + more != (int32_t)(height + more)
             ? UNKNOWN_HEIGHT
             : (int32_t)(height + more);
}

// Returns whether the stack pointer moves.
static bool follow_height(struct path *path, struct instruction instruction) {
  bool is_move = instruction.operation == OPERATION_MOVE;
  int32_t from = !is_move                        ? UNKNOWN_HEIGHT
                 : instruction.source == ARCH_SP ? path->height
                 : instruction.source == ARCH_FP ? path->fp_height
                                                 : UNKNOWN_HEIGHT;
  if (instruction_written(instruction) & register_bit(ARCH_FP))
    path->fp_height = height_plus(from, -(int64_t)instruction.offset);
  if (instruction.operation == OPERATION_PUSH) {
    path->first_pushed = path->height ? path->first_pushed : instruction.source;
    path->height = height_plus(path->height, 8);
  } else if (instruction.operation == OPERATION_POP || instruction.operation == OPERATION_LEAVE) {
    path->height =
        height_plus(instruction.operation == OPERATION_POP ? path->height : path->fp_height, -8);
  } else if (instruction_written(instruction) & register_bit(ARCH_SP)) {
    path->first_pushed = path->height ? path->first_pushed : NO_REGISTER;
    path->height = height_plus(from, -(int64_t)instruction.offset);
  } else {
    return false;
  }
  return true;
}

// Moves the height past an instruction. Where there are no unwind rules, the epilogue must undo
// just what the prologue did. With a link register, it must get back the address that a call
// replaced.
static bool ends_epilogue(struct walk *walk, struct path *path, struct instruction instruction) {
  if (ARCH_HAS_LINK_REGISTER)
    return (instruction.operation == OPERATION_LOAD || instruction.operation == OPERATION_MOVE) &&
           instruction_written(instruction) & register_bit(ARCH_RETURN_ADDRESS);
  int32_t before = path->height;
  if (!follow_height(path, instruction) || instruction.operation == OPERATION_PUSH ||
      (path->is_proven && path->height != UNKNOWN_HEIGHT))
    return false;
  struct code_file *file = walk->reach->file;
  if (code_file_frame_at(file, path->at) == STATED_FRAME)
    return code_file_frame_at(file, path->at + instruction.length) == STATED_NO_FRAME;
  // Compilers also push and pop scratch registers to align the stack.
  uint8_t saved =
      operand_bit(path->first_pushed) & arch_preserved_registers ? path->first_pushed : NO_REGISTER;
  return before && !path->height &&
         (saved == NO_REGISTER ||
          saved == (instruction.operation == OPERATION_LEAVE ? ARCH_FP : instruction.destination));
}

// The system calls exit, exit_group and rt_sigreturn.
static bool never_returns(const struct path *path, const uint8_t *bytes,
                          struct instruction instruction) {
  uint64_t number = path->registers.constants[ARCH_HAS_LINK_REGISTER ? 8 : 0];
  return ARCH_HAS_LINK_REGISTER
             ? bytes[3] == 0xd4 && (number == 93 || number == 94 || number == 139)
             : instruction.length == 2 && memcmp(bytes, "\x0f\x05", 2) == 0 &&
                   (number == 60 || number == 231 || number == 15);
}

// After a branch on the opposite condition, one is always taken.
static bool is_always_taken(struct path *path, const uint8_t *bytes,
                            struct instruction instruction) {
  uint8_t last = path->last_condition;
  path->last_condition = instruction.operation != OPERATION_BRANCH ? 0
                         : ARCH_HAS_LINK_REGISTER ? (bytes[3] == 0x54 ? 0x70 | (bytes[0] & 15) : 0)
                         : bytes[0] == 0x0f       ? (uint8_t)(bytes[1] - 0x10)
                         : bytes[0] >> 4 == 7     ? bytes[0]
                                                  : 0;
  return last && (last ^ 1) == path->last_condition;
}

// As does a function that skips arguments which follow its call.
static bool may_touch_return_address(const struct path *path, const uint8_t *bytes,
                                     struct instruction instruction) {
  for (size_t i = 1; !ARCH_HAS_LINK_REGISTER && !path->height && i + 1 < instruction.length; i++)
    if ((bytes[i] & 0xc7) == 0x04 && bytes[i + 1] == 0x24)
      return true;
  return path->height < 0 && path->height != UNKNOWN_HEIGHT;
}

static void mark_instruction(struct walk *walk, struct code_part *part, const struct path *path,
                             struct instruction instruction) {
  mark(part, path->at, MARK_COVERED | (path->is_proven ? MARK_PROVEN : MARK_PRESUMED));
  // glibc jumps over the prefix `lock` where there is one thread.
  bool is_locked = !ARCH_HAS_LINK_REGISTER && *part_bytes(part, path->at) == X86_LOCK;
  for (unsigned i = 1; i < instruction.length; i++)
    mark(part, path->at + i, MARK_COVERED | (path->is_proven && i > is_locked ? MARK_INSIDE : 0));
  uint64_t operand = target_of(path->at, instruction);
  if (instruction.has_rip_operand)
    mark(part_find(walk->reach, operand), operand, MARK_OPERAND);
}

// Returns whether control goes on to the next instruction.
// NOLINTNEXTLINE(misc-no-recursion)
static bool step(struct walk *walk, struct code_part *part, struct path *path) {
  const uint8_t *bytes = part_bytes(part, path->at);
  struct instruction instruction = part_decode(part, path->at);
  if (instruction.operation == OPERATION_INVALID) {
    walk->reach->has_unknown_exits = true;
    return false;
  }
  mark_instruction(walk, part, path, instruction);
  walk->moves_return_address |=
      path->is_proven && may_touch_return_address(path, bytes, instruction);
  if (is_direct_jump(instruction)) {
    struct path taken = *path;
    switch_state_step(&taken.registers, path->at, bytes, instruction, true);
    jump(walk, taken, target_of(path->at, instruction));
  } else if (instruction_is_call(instruction)) {
    call(walk, part, path, instruction);
  } else if (instruction.operation == OPERATION_RETURN && path->is_proven) {
    walk->has_return |= !path->height;
    walk->reach->has_unknown_exits |= path->height > 0;
  } else if (instruction.operation == OPERATION_JUMP_INDIRECT ||
             instruction.operation == OPERATION_JUMP_IMPORTED) {
    jump_indirectly(walk, part, path, instruction);
  } else if (ends_epilogue(walk, path, instruction)) {
    mark(part, path->at + instruction.length, MARK_EPILOGUE);
    path->is_proven = true;
    path->height = 0;
  }
  part->has_hidden_paths |= instruction.operation == OPERATION_TRAP;
  if (instruction_ends_path(instruction) || is_always_taken(path, bytes, instruction) ||
      never_returns(path, bytes, instruction))
    return false;
  switch_state_step(&path->registers, path->at, bytes, instruction, false);
  path->at += instruction.length;
  // Assembly can run on into the next function.
  walk->reach->has_unknown_exits |=
      path->is_proven && !part_holds(part, path->at) && !instruction_is_call(instruction);
  return true;
}

// NOLINTNEXTLINE(misc-no-recursion)
static void follow(struct walk *walk, struct path path) {
  for (;;) {
    struct code_part *part = part_find(walk->reach, path.at);
    while (part && part_holds(part, path.at) && !is_walked(part, &path) && step(walk, part, &path))
      continue;
    if (!walk->paths.size)
      break;
    walk->paths.size -= sizeof path;
    memcpy(&path, walk->paths.data + walk->paths.size, sizeof path);
  }
  walk->reach->has_unknown_exits |= walk->paths.failed;
}

// Presumes an instruction at the start of each gap.
static void sweep(struct walk *walk) {
  struct reach *reach = walk->reach;
  for (size_t i = 0; i < reach->part_count;) {
    struct code_part *part = &reach->parts[i++];
    if (!part->has_hidden_paths || part->is_swept)
      continue;
    part->is_swept = true;
    i = 0;
    for (uint64_t at = part->bounds.start; at < part->bounds.end; at += ARCH_INSTRUCTION_ALIGNMENT)
      if (!(part_marks(part, at) & MARK_COVERED))
        follow(walk, (struct path){at, false, UNKNOWN_HEIGHT, UNKNOWN_HEIGHT});
  }
}

// Whether it is proven to have a way back to the instruction after its call.
// NOLINTNEXTLINE(misc-no-recursion)
static bool function_returns(struct code_file *file, uint64_t entry, unsigned *callee_count) {
  AUTO_FREE struct reach *reach =
      ++*callee_count <= LIMIT_PROBE_READ_CALLEES ? calloc(1, sizeof *reach) : NULL;
  if (!reach)
    return false;
  reach->file = file;
  struct walk walk = {reach, .callee_count = callee_count};
  if (!part_add(reach, entry))
    follow(&walk, (struct path){entry, true, .fp_height = UNKNOWN_HEIGHT});
  buffer_free(&walk.paths);
  reach_free(reach);
  return walk.has_return && !walk.moves_return_address;
}

static const char *walk_function(struct reach *reach, uint64_t address, bool is_holder) {
  const char *problem = part_add(reach, address);
  if (problem)
    return problem;
  uint64_t entry = is_holder ? reach->parts->bounds.start : address;
  if (entry % ARCH_INSTRUCTION_ALIGNMENT ||
      (entry != reach->parts->bounds.start && !code_file_has_symbol(reach->file, entry)))
    return "no function starts at its address";
  struct walk walk = {reach, is_holder, &(unsigned){0}};
  // The cold part of a function starts with that function's frame.
  bool has_frame =
      !ARCH_HAS_LINK_REGISTER && code_file_frame_at(reach->file, entry) == STATED_FRAME;
  reach->parts->has_hidden_paths = is_holder;
  follow(&walk, (struct path){entry, true, has_frame ? UNKNOWN_HEIGHT : 0, UNKNOWN_HEIGHT});
  sweep(&walk);
  buffer_free(&walk.paths);
  return NULL;
}

const char *reach_walk(struct reach *reach, uint64_t entry) {
  return walk_function(reach, entry, false);
}

const char *reach_walk_holder(struct reach *reach, uint64_t address) {
  return walk_function(reach, address, true);
}
