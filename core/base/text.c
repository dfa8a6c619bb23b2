#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

void text_copy(char *out, size_t out_size, const char *text) {
  size_t length = strnlen(text, out_size - 1);
  memmove(out, text, length);
  out[length] = 0;
}

// The length of the printable character at `bytes`, or 0.
static size_t printable_length(const unsigned char *bytes) {
  if (bytes[0] < 0x80)
    return bytes[0] >= 0x20 && bytes[0] != 0x7f;
  if (bytes[0] < 0xc2 || bytes[0] > 0xf4)
    return 0;
  size_t length = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
  uint32_t code = bytes[0] & (0x7fU >> length);
  for (size_t i = 1; i < length; i++) {
    if ((bytes[i] & 0xc0) != 0x80)
      return 0;
    code = code << 6 | (bytes[i] & 0x3fU);
  }
  static const uint32_t lowest[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};
  bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  bool breaks_line = code == 0x2028 || code == 0x2029;
  bool is_illegal_in_xml = code == 0xfffe || code == 0xffff;
  if (code < lowest[length] || code > 0x10ffff || is_surrogate || breaks_line || is_illegal_in_xml)
    return 0;
  return length;
}

void text_make_printable(char *text) {
  while (*text) {
    size_t length = printable_length((const unsigned char *)text);
    if (!length)
      *text++ = '?';
    text += length;
  }
}

static bool starts_character(char byte) {
  return (byte & 0xc0) != 0x80;
}

size_t text_count_characters(const char *text) {
  size_t count = 0;
  for (; *text; text++)
    count += starts_character(*text);
  return count;
}

size_t text_prefix_size(const char *text, size_t count) {
  size_t size = 0;
  while (text[size] && !(starts_character(text[size]) && count-- == 0))
    size++;
  return size;
}

char *text_trim(char *text) {
  if (text_starts_with(text, "\xef\xbb\xbf"))
    text += 3;
  while (isspace((unsigned char)*text))
    text++;
  size_t length = strlen(text);
  while (length && isspace((unsigned char)text[length - 1]))
    text[--length] = 0;
  return text;
}

bool text_starts_with(const char *text, const char *prefix) {
  return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends_with(const char *text, const char *suffix) {
  size_t length = strlen(text), suffix_length = strlen(suffix);
  return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

int text_to_u64(const char *text, uint64_t max, uint64_t *value) {
  if (!isdigit((unsigned char)*text))
    return -EINVAL;
  char *end;
  errno = 0;
  unsigned long long parsed = strtoull(text, &end, 10);
  if (*end)
    return -EINVAL;
  if (errno || parsed > max)
    return -ERANGE;
  *value = parsed;
  return 0;
}

void text_from_bytes_hex(char *out, const uint8_t *bytes, size_t size) {
  for (size_t i = 0; i < size; i++) {
    *out++ = "0123456789abcdef"[bytes[i] >> 4];
    *out++ = "0123456789abcdef"[bytes[i] & 15];
  }
  *out = 0;
}
