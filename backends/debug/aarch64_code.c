#include "backends/debug/aarch64_code.h"

enum {
  INSTRUCTION_BYTES = 4,
  // How far a load may be from its store, and a retry's target from the load.
  SPAN_BYTES = 16 * INSTRUCTION_BYTES,
  // After the store: a test of its result, and the branch back.
  RETRY_BYTES = 2 * INSTRUCTION_BYTES,
};

_Static_assert(2 * SPAN_BYTES + RETRY_BYTES < SEQUENCE_REACH_BYTES, "a sequence must be in reach");

// bl; blr and its forms that authenticate.
bool aarch64_is_call(uint32_t instruction) {
  return (instruction & 0xfc000000) == 0x94000000 || (instruction & 0xfefff000) == 0xd63f0000;
}

bool aarch64_is_system_call(uint32_t instruction) {
  return (instruction & 0xffe0001f) == 0xd4000001;
}

bool aarch64_is_trap(uint32_t instruction) {
  return (instruction & 0xffe0001f) == 0xd4200000;
}

// Of one register, or of a pair. The pair's encoding with a smaller size is casp.
static bool is_exclusive(uint32_t instruction) {
  return (instruction & 0x3fa00000) == 0x08000000 || (instruction & 0xbfa00000) == 0x88200000;
}

static bool is_load(uint32_t exclusive) {
  return exclusive >> 22 & 1;
}

// A call, a jump through a register, or an exception.
static bool goes_anywhere(uint32_t instruction) {
  return aarch64_is_call(instruction) || (instruction & 0xfe000000) == 0xd6000000 ||
         (instruction & 0xff000000) == 0xd4000000;
}

struct window {
  uint64_t address;
  struct cursor code;
};

// Outside the window it is a trap, which ends any search.
static uint32_t instruction_at(const struct window *window, uint64_t address) {
  struct cursor code = window->code;
  cursor_take(&code, address - window->address);
  uint32_t instruction = cursor_u32(&code);
  return code.failed ? 0xd4200000 : instruction;
}

// 0 if it is not a direct branch.
static uint64_t branch_target(const struct window *window, uint64_t address) {
  static const struct {
    uint32_t mask, value;
    unsigned shift, bits;
  } forms[] = {
      {0xfc000000, 0x14000000, 0, 26}, // b
      {0xff000000, 0x54000000, 5, 19}, // b.cond
      {0x7e000000, 0x34000000, 5, 19}, // cbz, cbnz
      {0x7e000000, 0x36000000, 5, 14}, // tbz, tbnz
  };
  uint32_t instruction = instruction_at(window, address);
  for (size_t i = 0; i < ARRAY_SIZE(forms); i++)
    if ((instruction & forms[i].mask) == forms[i].value) {
      uint64_t sign = UINT64_C(1) << (forms[i].bits - 1);
      uint64_t field = instruction >> forms[i].shift & (2 * sign - 1);
      return address + ((field ^ sign) - sign) * INSTRUCTION_BYTES;
    }
  return 0;
}

// The nearest exclusive instruction from `address` on, or back, if it is of the kind wanted; or 0.
static uint64_t exclusive_find(const struct window *window, uint64_t address, bool wants_load) {
  for (uint64_t distance = 0; distance < SPAN_BYTES; distance += INSTRUCTION_BYTES) {
    uint64_t at = wants_load ? address - distance : address + distance;
    uint32_t instruction = instruction_at(window, at);
    if (is_exclusive(instruction) && is_load(instruction) == wants_load)
      return at;
    if (goes_anywhere(instruction) || (is_exclusive(instruction) && distance))
      break;
  }
  return 0;
}

// A thread that stopped after the load is sure to fail, so its retry belongs to the same step.
static void sequence_add_retry(struct sequence *sequence, const struct window *window) {
  for (uint64_t at = sequence->end; at < sequence->end + RETRY_BYTES; at += INSTRUCTION_BYTES) {
    uint64_t target = branch_target(window, at);
    if (target && sequence->start - target <= SPAN_BYTES) {
      *sequence = (struct sequence){target, at + INSTRUCTION_BYTES};
      return;
    }
  }
}

static bool sequence_add_exit(struct sequence *sequence, uint64_t target) {
  if (!target || (target >= sequence->start && target < sequence->end) ||
      sequence_has_exit(sequence, target))
    return true;
  if (sequence->exit_count == SEQUENCE_EXITS)
    return false;
  sequence->exits[sequence->exit_count++] = target;
  return true;
}

static bool sequence_find_exits(struct sequence *sequence, const struct window *window) {
  for (uint64_t at = sequence->start; at < sequence->end; at += INSTRUCTION_BYTES)
    if (goes_anywhere(instruction_at(window, at)) ||
        !sequence_add_exit(sequence, branch_target(window, at)))
      return false;
  return sequence_add_exit(sequence, sequence->end);
}

struct sequence aarch64_sequence_at(uint64_t pc, uint64_t address, struct cursor code) {
  const struct window window = {address, code};
  uint64_t load = exclusive_find(&window, pc, true);
  uint64_t store = load ? exclusive_find(&window, load, false) : 0;
  if (store < pc)
    return (struct sequence){0};
  struct sequence sequence = {load, store + INSTRUCTION_BYTES};
  if (pc != load)
    sequence_add_retry(&sequence, &window);
  return sequence_find_exits(&sequence, &window) ? sequence : (struct sequence){0};
}
