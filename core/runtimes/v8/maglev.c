// Where in the source Maglev's code is. That compiler keeps no table of positions, but it records
// one for each exit to the interpreter, and every check and most calls have an exit.
#include "base/buffer.h"
#include "base/cursor.h"
#include "runtimes/memory.h"
#include "runtimes/v8/v8.h"

enum {
  STREAM_RELOCATIONS = 16,
  SAFEPOINTS_HEADER_BYTES = 16,
  FIRST_WITH_STACK_SLOTS = 13, // at the start of that header
  MOST_FOLLOWED_INSTRUCTIONS = 400,
  LONG_TAG = 3, // a relocation with any other is one byte
};

// Kinds of relocation, counted from that of an exit's offset in the script.
enum {
  MODE_FIRST_POOL = -2,
  MODE_SCRIPT_OFFSET = 0,
  MODE_INLINING,
  MODE_REASON,
  MODE_PC_JUMP = 5,
};

struct exit {
  uint64_t offset;
  struct v8_position position;
};

// Relocations are written from the end of their array backwards. The exits come out in order.
static void read_exits(const struct v8_layout *layout, uint64_t header, struct buffer *exits) {
  size_t size;
  AUTO_FREE uint8_t *bytes = v8_read_bytes(v8_field(header + 1, STREAM_RELOCATIONS), &size);
  for (size_t i = 0; i < size / 2; i++) {
    uint8_t byte = bytes[i];
    bytes[i] = bytes[size - 1 - i];
    bytes[size - 1 - i] = byte;
  }
  struct exit exit = {0};
  for (struct cursor rest = cursor_make(bytes, size); cursor_left(&rest);) {
    uint8_t head = cursor_u8(&rest);
    int mode = (head >> 2) - layout->at.script_offset_mode;
    if ((head & 3) != LONG_TAG) {
      exit.offset += head >> 2;
    } else if (mode == MODE_PC_JUMP) {
      exit.offset += cursor_varint(&rest) << 6;
    } else {
      exit.offset += cursor_u8(&rest);
      int32_t data = mode == MODE_REASON       ? cursor_u8(&rest)
                     : mode >= MODE_FIRST_POOL ? (int32_t)cursor_u32(&rest)
                                               : 0;
      if (mode == MODE_SCRIPT_OFFSET)
        exit.position.offset = data;
      exit.position.inlining = data;
      if (mode == MODE_INLINING && !rest.failed)
        buffer_append(exits, &exit, sizeof exit);
    }
  }
}

static int compare_exits(const void *offset, const void *exit) {
  uint64_t left = *(const uint64_t *)offset, right = ((const struct exit *)exit)->offset;
  return (left > right) - (left < right);
}

static const struct exit *exit_at(const struct buffer *exits, uint64_t offset) {
  return bsearch(&offset, exits->data, exits->size / sizeof(struct exit), sizeof(struct exit),
                 compare_exits);
}

// The offset of the exit for the call that returns to `offset`, or UINT64_MAX. A safepoint is that
// offset, the exit's number and its offset (each plus one), a count, and a mask of registers.
static uint64_t exit_of_call(const struct v8_layout *layout, uint64_t safepoints, uint64_t offset) {
  uint64_t fields =
      runtime_read_word(safepoints + (layout->at.major >= FIRST_WITH_STACK_SLOTS ? 4 : 0));
  uint32_t sizes = (uint32_t)(fields >> 32), pc_bytes = sizes >> 4 & 7,
           index_bytes = sizes >> 7 & 7;
  uint64_t row_bytes = 2 * pc_bytes + index_bytes + 1 + (sizes >> 1 & 7);
  for (uint64_t low = 0, high = sizes & 1 ? (uint32_t)fields : 0; low < high;) {
    uint64_t middle = low + (high - low) / 2;
    uint64_t row = safepoints + SAFEPOINTS_HEADER_BYTES + middle * row_bytes;
    uint64_t found = runtime_read_uint(row, pc_bytes);
    if (found == offset)
      return runtime_read_uint(row + pc_bytes + index_bytes, pc_bytes) - 1;
    if (found < offset)
      low = middle + 1;
    else
      high = middle;
  }
  return UINT64_MAX;
}

// An instruction belongs to the next check or call that it leads to.
struct v8_position v8_maglev_position(const struct v8_layout *layout, uint64_t header,
                                      uint64_t start, uint32_t size, uint64_t pc) {
  AUTO_BUFFER struct buffer exits = {0};
  if (layout->at.script_offset_mode)
    read_exits(layout, header, &exits);
  uint64_t offset = pc - start;
  bool may_follow_call = true;
  for (size_t i = 0; exits.size && offset < size && i < MOST_FOLLOWED_INSTRUCTIONS; i++) {
    const struct exit *exit =
        may_follow_call ? exit_at(&exits, exit_of_call(layout, start + size, offset)) : NULL;
    if (exit || (exit = exit_at(&exits, offset)))
      return exit->position;
    struct instruction instruction = machine_decode(start + offset);
    offset += instruction.length;
    uint64_t target = offset + (uint64_t)(int64_t)instruction.offset;
    may_follow_call = instruction_is_call(instruction);
    if (instruction.operation == OPERATION_JUMP ||
        (instruction.operation == OPERATION_BRANCH && exit_at(&exits, target)))
      offset = target;
    else if (instruction_ends_path(instruction))
      break;
  }
  return (struct v8_position){-1, -1};
}
