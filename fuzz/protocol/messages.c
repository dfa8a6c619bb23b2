#include "fuzz/protocol/messages.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "proto/frame.h"
#include <pb_common.h>
#include <string.h>

enum {
  REMEMBERED = 16,
  DEEPEST = 4,
  LARGEST_STRUCTURE_BYTES = MIB,
};

static const uint64_t boundaries[32] = {
    255,
    256,
    999,
    1024,
    PAGE_BYTES,
    16384,
    16385,
    65536,
    MIB,
    16 * MIB,
    NS_PER_MS,
    100 * NS_PER_MS,
    NS_PER_S,
    INT32_MAX,
    1U << 31,
    UINT32_MAX,
    1ULL << 32,
    INT64_MAX,
    1ULL << 63,
    UINT64_MAX,
    -4096ULL,
    IMAGE_START,
    CODE_START,
    CODE_START + 5,
    CODE_START + 16,
    CODE_START + 21,
    CODE_START + 32,
    CODE_START + 36,
    STACK_START,
    STACK_START + PAGE_BYTES - 8,
    CODE_START - IMAGE_START + 36,
    60 * NS_PER_S,
};

// Names that mean something on the machine of kernel/machine.c.
static const char *const words[32] = {
    "",
    "target",
    "idle",
    "main",
    "work",
    PROGRAM_PATH,
    "cpu-clock",
    "cycles:u",
    "cs",
    "r1a8",
    "sched:*",
    "sched:sched_switch",
    "syscalls",
    "cpu/event=0x3c/",
    "0-1",
    "1",
    "default",
    "second",
    GATOR_PATH,
    "/system.slice/target.service",
    "..",
    "prev_pid == 10",
    "{cycles,cs}:S",
    "syscalls:sys_enter_write",
    "missing",
    "%s%n\n\x1b\xff",
    "sonded",
    "12345678",
    "/",
    "mem:0x401000/8:w",
    "task-clock,cs",
    "*",
};

static struct {
  uint64_t numbers[REMEMBERED];
  struct {
    uint8_t bytes[64];
    size_t size;
  } texts[REMEMBERED];
  size_t number_count, text_count;
} memory;

void messages_forget(void) {
  memset(&memory, 0, sizeof memory);
}

void message_remember(const uint8_t *bytes, size_t size) {
  struct cursor message = cursor_make(bytes, size);
  while (cursor_left(&message)) {
    uint64_t wire_type = cursor_varint(&message) & 7;
    uint64_t value = wire_type == PB_WT_64BIT   ? cursor_u64(&message)
                     : wire_type == PB_WT_32BIT ? cursor_u32(&message)
                                                : cursor_varint(&message);
    const uint8_t *text = wire_type == PB_WT_STRING ? cursor_take(&message, value) : NULL;
    if (text && value <= sizeof memory.texts[0].bytes) {
      size_t slot = memory.text_count++ % REMEMBERED;
      memcpy(memory.texts[slot].bytes, text, value);
      memory.texts[slot].size = value;
    } else if (wire_type != PB_WT_STRING && value >= 0x80) {
      memory.numbers[memory.number_count++ % REMEMBERED] = value;
    }
  }
}

uint64_t script_number(struct cursor *script) {
  uint8_t choice = cursor_u8(script);
  if (choice < 0x80)
    return choice;
  if (choice < 0xc0)
    return boundaries[choice % ARRAY_SIZE(boundaries)] - (choice >= 0xa0);
  if (choice < 0xe0)
    return memory.numbers[(memory.number_count - 1 - choice) % REMEMBERED];
  return cursor_uint(script, choice % 8 + 1U);
}

static void put_varint(struct bytes *out, uint64_t value) {
  uint8_t bytes[VARINT_MAX_BYTES];
  bytes_append(out, bytes, (size_t)(varint_put(bytes, value) - bytes));
}

static void build_text(struct bytes *out, const pb_field_iter_t *field, struct cursor *script) {
  uint8_t choice = cursor_u8(script);
  if (choice < 0x80) {
    const char *word = words[choice % ARRAY_SIZE(words)];
    bytes_append(out, word, strlen(word) + (choice >= 0x40));
  } else if (choice < 0xa0) {
    size_t slot = (memory.text_count - 1 - choice) % REMEMBERED;
    bytes_append(out, memory.texts[slot].bytes, memory.texts[slot].size);
  } else if (choice < 0xb0) {
    // Around the size of the field, with a NUL at the end or none.
    bytes_resize(out, field->data_size - MIN(choice % 8U, field->data_size));
    memset(out->data, cursor_u8(script), out->size - (out->size && choice & 8));
  } else {
    size_t size = MIN(choice - 0xb0U, cursor_left(script));
    bytes_append(out, cursor_take(script, size), size);
  }
}

static void build_fields(struct bytes *out, const pb_msgdesc_t *type, struct cursor *script,
                         unsigned depth);

static void build_field(struct bytes *out, const pb_field_iter_t *field, struct cursor *script,
                        unsigned depth) {
  unsigned kind = PB_LTYPE(field->type);
  uint64_t key = (uint64_t)field->tag << 3;
  if (kind <= PB_LTYPE_SVARINT) {
    put_varint(out, key | PB_WT_VARINT);
    put_varint(out, script_number(script));
  } else if (kind <= PB_LTYPE_FIXED64) {
    put_varint(out, key | (kind == PB_LTYPE_FIXED64 ? PB_WT_64BIT : PB_WT_32BIT));
    bytes_append(out, &(uint64_t){script_number(script)}, kind == PB_LTYPE_FIXED64 ? 8 : 4);
  } else {
    struct bytes value = {0};
    if (PB_LTYPE_IS_SUBMSG(field->type))
      build_fields(&value, field->submsg_desc, script, depth + 1);
    else
      build_text(&value, field, script);
    put_varint(out, key | PB_WT_STRING);
    put_varint(out, value.size);
    bytes_append(out, value.data, value.size);
    bytes_free(&value);
  }
}

// A count, then for each field its place and its value. A high place also fills a list.
static void build_fields(struct bytes *out, const pb_msgdesc_t *type, struct cursor *script,
                         unsigned depth) {
  static _Alignas(16) uint8_t structure[LARGEST_STRUCTURE_BYTES];
  unsigned count = cursor_u8(script) % 8;
  if (!type || !type->field_count || depth > DEEPEST)
    return;
  while (count--) {
    uint8_t choice = cursor_u8(script);
    pb_field_iter_t field;
    pb_field_iter_begin(&field, type, structure);
    for (unsigned place = choice % 64U % type->field_count; place--;)
      pb_field_iter_next(&field);
    struct bytes one = {0};
    build_field(&one, &field, script, depth);
    unsigned copies = choice < 0xc0 ? 1 : field.array_size + cursor_u8(script) % 2U;
    while (copies-- && out->size <= 64 * KIB)
      bytes_append(out, one.data, one.size);
    bytes_free(&one);
  }
}

void message_build(struct bytes *out, const pb_msgdesc_t *type, struct cursor *script) {
  build_fields(out, type, script, 0);
}

bool message_is_sound(const pb_msgdesc_t *type, const uint8_t *bytes, size_t size) {
  static _Alignas(16) uint8_t structure[LARGEST_STRUCTURE_BYTES];
  return type ? message_decode(bytes, size, type, structure) : !size;
}
