#include "backends/probe/exits.h"

#include "backends/probe/setjmps.h"

enum {
  NEARBY_INSTRUCTIONS = 16,
  PROLOGUE_INSTRUCTIONS = 8,
  GROWTH_INSTRUCTIONS = 80, // Go saves and restores the arguments around its call of morestack
  EVIDENCE_INSTRUCTIONS = 256,
  GO_FLAG_ASSEMBLY = 4,
};

static bool is_proven(const struct code_part *part, uint64_t at) {
  return (part_marks(part, at) & (MARK_PROVEN | MARK_INSIDE)) == MARK_PROVEN;
}

// A return instruction that is not proven gets no probe, and is an unknown exit.
static void find_exits(const struct reach *reach, uint64_t entry, struct function_shape *shape) {
  for (const struct code_part *part = reach->parts; part < reach->parts + reach->part_count; part++)
    for (uint64_t at = part->bounds.start; at < part->bounds.end; at++) {
      if (!(part_marks(part, at) & (MARK_PROVEN | MARK_PRESUMED)) ||
          part_decode(part, at).operation != OPERATION_RETURN)
        continue;
      if (!is_proven(part, at) || (part_marks(part, at) & MARK_OPERAND && at != entry) ||
          shape->exit_count == LIMIT_PROBE_EXITS)
        shape->has_unknown_exits = true;
      else
        shape->exits[shape->exit_count++] =
            (struct function_exit){part_offset(part, at), part != reach->parts};
    }
}

// Whether the kernel can be trusted to run it elsewhere. Some take vector instructions for
// branches, and on AArch64 a step between an exclusive load and its store would make the store fail
// for ever.
static bool is_steppable(const uint8_t *bytes, struct instruction instruction) {
  if (instruction.operation == OPERATION_INVALID || instruction.operation == OPERATION_TRAP)
    return false;
  if (ARCH_HAS_LINK_REGISTER)
    return (bytes[3] & 0x3f) != 0x08 && (bytes[3] != 0xd5 || bytes[2] == 0x03) && bytes[3] != 0xd4;
  bool is_system_call = bytes[0] == 0x0f && bytes[1] == 0x05;
  // Segment prefixes pad long no-ops.
  bool has_segment = (bytes[0] & 0xe7) == 0x26 || instruction.length > 9;
  return bytes[0] != 0xc4 && bytes[0] != 0xc5 && bytes[0] != 0x62 && bytes[0] != 0xf0 &&
         !is_system_call && !(has_segment && (bytes[0] == 0x66 || (bytes[0] & 0xe7) == 0x26));
}

static bool is_stack_growth(const struct code_part *part, uint64_t at) {
  bool has_call = false;
  for (size_t i = 0; i < GROWTH_INSTRUCTIONS && part_holds(part, at); i++) {
    struct instruction instruction = part_decode(part, at);
    if (instruction.operation >= OPERATION_BRANCH)
      return has_call && instruction.operation == OPERATION_JUMP &&
             target_of(at, instruction) == part->bounds.start;
    has_call |= instruction.operation == OPERATION_CALL;
    at += MAX(instruction.length, 1U);
  }
  return false;
}

// A Go function starts again once its stack has grown, so its calls are counted after that check.
static uint64_t skip_stack_check(const struct code_part *part) {
  uint64_t after = part->bounds.start, at = after;
  for (size_t i = 0; i < PROLOGUE_INSTRUCTIONS && part_holds(part, at); i++) {
    struct instruction instruction = part_decode(part, at);
    if (instruction.operation == OPERATION_BRANCH &&
        is_stack_growth(part, target_of(at, instruction)))
      after = at + instruction.length;
    else if (instruction.operation >= OPERATION_CALL ||
             instruction.operation == OPERATION_INVALID ||
             instruction.operation == OPERATION_PUSH ||
             instruction_written(instruction) & register_bit(ARCH_SP))
      break;
    at += instruction.length;
  }
  return after;
}

static bool is_emulated(struct instruction instruction) {
  return (instruction.operation == OPERATION_PUSH && instruction.source != NO_REGISTER) ||
         is_direct_jump(instruction) || instruction.operation == OPERATION_CALL;
}

// A system call, or one with the prefix of a repeated or locked instruction.
static bool may_take_long(const uint8_t *bytes, struct instruction instruction) {
  bool is_landing_pad = instruction.length == 4 && memcmp(bytes, "\xf3\x0f\x1e", 3) == 0;
  return !is_landing_pad && (bytes[0] == 0xf0 || bytes[0] == 0xf3 || bytes[0] == 0xcd ||
                             (bytes[0] == 0x0f && bytes[1] == 0x05));
}

// It stops before an instruction with one of `stop_marks`, and chooses none before `least`. With
// `keeps_frame`, no saved register changes on the way, nor the stack pointer.
static bool find_nearby(const struct code_part *part, uint64_t first, uint64_t least,
                        bool keeps_frame, uint8_t stop_marks, struct nearby_site *site) {
  uint64_t at = first;
  int32_t frame_bytes = 0;
  bool is_join = false;
  *site = (struct nearby_site){0};
  for (size_t i = 0; i < NEARBY_INSTRUCTIONS && part_holds(part, at); i++) {
    const uint8_t *bytes = part_bytes(part, at);
    struct instruction instruction = part_decode(part, at);
    uint8_t marks = part_marks(part, at);
    if (!(marks & (MARK_PROVEN | MARK_PRESUMED)) || marks & MARK_INSIDE ||
        (at != first && marks & stop_marks))
      break;
    is_join |= marks & MARK_TARGET;
    if (at >= least && is_steppable(bytes, instruction) &&
        (!site->offset || is_emulated(instruction)))
      *site = (struct nearby_site){part_offset(part, at), (uint8_t)(at - first),
                                   (uint16_t)frame_bytes, is_join};
    bool grows_frame = !keeps_frame && instruction.operation == OPERATION_MOVE &&
                       instruction.destination == ARCH_SP && instruction.source == ARCH_SP &&
                       instruction.offset < 0 && instruction.offset > frame_bytes - UINT16_MAX;
    uint64_t kept = register_bit(ARCH_SP) | (keeps_frame ? arch_preserved_registers : 0);
    if (instruction.operation == OPERATION_INVALID || instruction.operation == OPERATION_PUSH ||
        instruction.operation == OPERATION_POP || instruction.operation == OPERATION_LEAVE ||
        instruction.operation >= OPERATION_CALL || (ARCH_HAS_LINK_REGISTER && at >= least) ||
        may_take_long(bytes, instruction) ||
        (instruction_written(instruction) & kept && !grows_frame))
      break;
    frame_bytes -= grows_frame ? instruction.offset : 0;
    at += instruction.length;
  }
  return site->offset;
}

static bool choose_entry(const struct code_part *part, uint64_t entry,
                         struct function_shape *shape) {
  uint64_t first = part->bounds.is_go ? skip_stack_check(part) : entry;
  shape->may_loop = part_marks(part, first) & MARK_TARGET;
  struct nearby_site site;
  bool is_found =
      is_proven(part, first) && find_nearby(part, first, first, true, MARK_TARGET, &site);
  shape->entry_offset = is_found ? site.offset : 0;
  return is_found && find_nearby(part, first, first, false, MARK_TARGET, &shape->quick_entry);
}

const char *function_shape_find(struct code_file *file, uint64_t address,
                                struct function_shape *shape) {
  CLEANUP(reach_free) struct reach reach = {file};
  const char *problem = reach_walk(&reach, address);
  const struct function_bounds *bounds = &reach.parts->bounds;
  *shape = (struct function_shape){.is_go = bounds->is_go,
                                   .has_unknown_exits = reach.has_unknown_exits,
                                   .stub_count = reach.stub_count,
                                   .call_count = reach.call_count};
  if (problem)
    return problem;
  memcpy(shape->stubs, reach.stubs, sizeof shape->stubs);
  memcpy(shape->calls, reach.calls, sizeof shape->calls);
  find_exits(&reach, address, shape);
  if (shape->is_go && bounds->go_flags & (GO_FLAG_ASSEMBLY | GO_FLAG_TOP_FRAME | GO_FLAG_WRITES_SP))
    return "it is Go assembly, which may change stacks or goroutines";
  return choose_entry(reach.parts, address, shape)
             ? NULL
             : "the kernel cannot safely step its first instructions";
}

static bool follows_call(const struct code_part *part, uint64_t address) {
  for (uint64_t length = 2; length <= 8; length++)
    if (part_marks(part, address - length) & (MARK_PROVEN | MARK_PRESUMED)) {
      struct instruction instruction = part_decode(part, address - length);
      if (instruction.length == length && instruction_is_call(instruction))
        return true;
    }
  return false;
}

// cmp, test, or arithmetic with a constant.
static bool is_comparison(const uint8_t *bytes) {
  bytes += (bytes[0] & 0xf0) == 0x40;
  return (bytes[0] >= 0x38 && bytes[0] <= 0x3d) || (bytes[0] >= 0x80 && bytes[0] <= 0x85) ||
         (bytes[0] & 0xfe) == 0xa8;
}

// What data would hardly do by chance: lead to the start of a function, or to one of this one's
// instructions, at once or after a comparison.
static bool is_evidence(struct code_file *file, const struct code_part *part, uint64_t previous,
                        uint64_t at) {
  struct instruction instruction = part_decode(part, at);
  uint64_t target = target_of(at, instruction);
  struct function_bounds bounds;
  if (instruction.operation != OPERATION_CALL && !is_direct_jump(instruction))
    return false;
  if (!part_holds(part, target) || target == part->bounds.start)
    return code_file_is_in_plt(file, target) ||
           (code_file_find_bounds(file, target, &bounds) && bounds.start == target);
  return !(part_marks(part, target) & MARK_INSIDE) &&
         (ARCH_HAS_LINK_REGISTER ||
          (instruction.operation == OPERATION_JUMP && instruction.offset < 0) ||
          (previous && is_comparison(part_bytes(part, previous))));
}

// The first address after a call from which on the bytes are surely code, or 0. Data could run into
// code that something jumps to, so evidence from there on says nothing about what came before.
static uint64_t find_code(struct code_file *file, const struct code_part *part, uint64_t address) {
  uint64_t least = address, at = address, previous = 0;
  for (size_t i = 0; i < EVIDENCE_INSTRUCTIONS && part_holds(part, at); i++) {
    struct instruction instruction = part_decode(part, at);
    uint8_t marks = part_marks(part, at);
    if (marks & (MARK_INSIDE | MARK_OPERAND) || instruction.operation == OPERATION_INVALID)
      return 0;
    if (marks & MARK_TARGET && previous && !(marks & MARK_EPILOGUE))
      least = at;
    if (marks & MARK_PROVEN || is_evidence(file, part, previous, at))
      return least;
    if (instruction.operation > OPERATION_JUMP)
      break;
    previous = instruction.operation == OPERATION_JUMP ? 0 : at;
    at = previous ? at + instruction.length : target_of(at, instruction);
  }
  return 0;
}

static bool find_resumption(struct code_file *file, const struct code_part *part, uint64_t address,
                            struct nearby_site *site) {
  uint64_t least = follows_call(part, address) ? find_code(file, part, address) : 0;
  return least && find_nearby(part, address, least, false, MARK_LOOP, site) &&
         (!site->frame_bytes || find_nearby(part, address, least, true, MARK_LOOP, site)) &&
         (ARCH_HAS_LINK_REGISTER || !site->is_join || !part_calls_setjmp(file, part));
}

size_t code_file_find_resumptions(struct code_file *file, const uint64_t *addresses, size_t count,
                                  struct nearby_site *sites) {
  size_t found = 0;
  for (size_t i = 0; i < count;) {
    CLEANUP(reach_free) struct reach reach = {file};
    bool is_walked = !reach_walk_holder(&reach, addresses[i]);
    do
      found += is_walked && find_resumption(file, reach.parts, addresses[i], &sites[found]);
    while (++i < count && part_holds(reach.parts, addresses[i]));
  }
  return found;
}
