#include "bridges/gdb/packet.h"

#include "base/text.h"

enum {
  INTERRUPT = 3,
  ESCAPE = '}',
  ESCAPE_FLIP = 0x20,
  // `*N` repeats the byte before it N - RUN_BASE times.
  RUN_BASE = 29,
  SHORTEST_RUN = 3,
  LONGEST_RUN = '~' - RUN_BASE,
  TRAILER_BYTES = 3, // '#' and the checksum
};

static int digit_value(uint8_t digit) {
  if (digit >= '0' && digit <= '9')
    return digit - '0';
  digit |= 'a' - 'A';
  return digit >= 'a' && digit <= 'f' ? digit - 'a' + 10 : -1;
}

static int byte_value(const uint8_t digits[2]) {
  int high = digit_value(digits[0]), low = digit_value(digits[1]);
  return high < 0 || low < 0 ? -1 : high << 4 | low;
}

static uint8_t checksum(const uint8_t *bytes, size_t size) {
  unsigned sum = 0;
  for (size_t i = 0; i < size; i++)
    sum += bytes[i];
  return (uint8_t)sum;
}

enum packet_kind packet_take(struct buffer *input, struct buffer *body) {
  while (input->size && input->data[0] != '$') {
    uint8_t byte = input->data[0];
    buffer_consume(input, 1);
    if (byte == INTERRUPT || byte == '-')
      return byte == INTERRUPT ? PACKET_INTERRUPT : PACKET_RESEND;
  }
  const uint8_t *end = input->size ? memchr(input->data, '#', input->size) : NULL;
  size_t length = end ? (size_t)(end - input->data) : input->size;
  if (length > LIMIT_GDB_PACKET_BYTES + 1)
    return PACKET_TOO_LONG;
  if (!end || length + TRAILER_BYTES > input->size)
    return PACKET_INCOMPLETE;
  buffer_clear(body);
  buffer_append(body, input->data + 1, length - 1);
  bool is_whole = byte_value(end + 1) == checksum(input->data + 1, length - 1);
  buffer_consume(input, length + TRAILER_BYTES);
  return is_whole ? PACKET_WHOLE : PACKET_CORRUPT;
}

// How many times the byte at `start` is repeated after it, as far as one code can say.
static size_t run_length(const struct buffer *body, size_t start) {
  size_t length = 0;
  while (length < LONGEST_RUN && start + length + 1 < body->size &&
         body->data[start + length + 1] == body->data[start])
    length++;
  while (length + RUN_BASE == '#' || length + RUN_BASE == '$' || length + RUN_BASE == ESCAPE)
    length--;
  return length < SHORTEST_RUN ? 0 : length;
}

static void frame_append(struct buffer *out, const struct buffer *body, bool compresses) {
  uint8_t *start = buffer_reserve(out, 1 + 2 * body->size), *at = start;
  if (!start)
    return;
  *at++ = '$';
  for (size_t i = 0; i < body->size; i++) {
    uint8_t byte = body->data[i];
    bool is_special = byte == '$' || byte == '#' || byte == '*' || byte == ESCAPE;
    if (is_special)
      *at++ = ESCAPE;
    *at++ = is_special ? byte ^ ESCAPE_FLIP : byte;
    size_t run = is_special || !compresses ? 0 : run_length(body, i);
    if (run) {
      *at++ = '*';
      *at++ = (uint8_t)(run + RUN_BASE);
      i += run;
    }
  }
  out->size += (size_t)(at - start);
  buffer_printf(out, "#%02x", checksum(start + 1, (size_t)(at - start) - 1));
}

void packet_append(struct buffer *out, const struct buffer *body) {
  frame_append(out, body, false);
}

void packet_append_reply(struct buffer *out, const struct buffer *body) {
  frame_append(out, body, true);
}

bool packet_accept(struct cursor *body, const char *text) {
  size_t size = strlen(text);
  return size <= cursor_left(body) && memcmp(body->at, text, size) == 0 && cursor_take(body, size);
}

void packet_expect(struct cursor *body, const char *text) {
  if (!packet_accept(body, text))
    cursor_fail(body);
}

uint64_t packet_number(struct cursor *body) {
  uint64_t value = 0;
  bool is_valid = cursor_left(body) && digit_value(*body->at) >= 0;
  for (; is_valid && cursor_left(body) && digit_value(*body->at) >= 0; body->at++) {
    is_valid = !(value >> 60);
    value = value << 4 | (uint64_t)digit_value(*body->at);
  }
  if (!is_valid)
    cursor_fail(body);
  return is_valid ? value : 0;
}

void packet_hex(struct cursor *body, struct buffer *out) {
  while (cursor_left(body) >= 2 && byte_value(body->at) >= 0)
    buffer_append_byte(out, (uint8_t)byte_value(cursor_take(body, 2)));
}

void packet_binary(struct cursor *body, struct buffer *out) {
  while (cursor_left(body)) {
    uint8_t byte = cursor_u8(body);
    buffer_append_byte(out, byte == ESCAPE ? cursor_u8(body) ^ ESCAPE_FLIP : byte);
  }
}

static uint32_t packet_id(struct cursor *body) {
  uint64_t id = packet_accept(body, "-1") ? 0 : packet_number(body);
  if (id > UINT32_MAX)
    cursor_fail(body);
  return (uint32_t)id;
}

uint32_t packet_thread(struct cursor *body) {
  if (!packet_accept(body, "p"))
    return packet_id(body);
  packet_id(body);
  return packet_accept(body, ".") ? packet_id(body) : 0;
}

void packet_put_hex(struct buffer *out, const void *bytes, size_t size) {
  uint8_t *room = buffer_reserve(out, 2 * size + 1);
  if (!room)
    return;
  text_from_bytes_hex((char *)room, bytes, size);
  out->size += 2 * size;
}
