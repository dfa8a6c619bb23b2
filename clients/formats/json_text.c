#include "formats/json_text.h"

#include "base/text.h"

enum {
  NUMBER_BYTES = 20
};

void json_put_number(struct buffer *out, uint64_t number) {
  static const char pairs[] = "00010203040506070809101112131415161718192021222324"
                              "25262728293031323334353637383940414243444546474849"
                              "50515253545556575859606162636465666768697071727374"
                              "75767778798081828384858687888990919293949596979899";
  char digits[2 * NUMBER_BYTES] = {0}, *end = digits + NUMBER_BYTES, *at = end;
  do {
    at -= 2;
    memcpy(at, pairs + number % 100 * 2, 2);
    number /= 100;
  } while (number);
  at += *at == '0';
  // A copy of fixed size, of which only the digits are kept.
  size_t before = out->size;
  json_put_raw(out, at, NUMBER_BYTES);
  out->size = MIN(out->size, before + (size_t)(end - at));
}

void json_put_microseconds(struct buffer *out, uint64_t ns) {
  json_put_number(out, ns / 1000);
  const char decimals[] = {'.', (char)('0' + ns / 100 % 10), (char)('0' + ns / 10 % 10),
                           (char)('0' + ns % 10)};
  json_put_raw(out, decimals, sizeof decimals);
}

static bool is_plain(char byte) {
  return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\';
}

// Returns how many bytes it took.
static size_t put_special(struct buffer *out, const char *text, size_t size) {
  size_t length = 0;
  while (length < size && (text[length] & 0x80))
    length++;
  if (length) {
    size_t start = out->size;
    buffer_append(out, text, length);
    buffer_text(out);
    if (!out->failed)
      text_make_printable((char *)out->data + start);
    return length;
  }
  if (*text == '"' || *text == '\\')
    buffer_printf(out, "\\%c", *text);
  else
    buffer_printf(out, "\\u%04x", (unsigned)*text);
  return 1;
}

void json_put_text(struct buffer *out, const char *text, size_t size) {
  json_put(out, "\"");
  for (size_t at = 0; at < size;) {
    size_t start = at;
    while (at < size && is_plain(text[at]))
      at++;
    json_put_raw(out, text + start, at - start);
    if (at < size)
      at += put_special(out, text + at, size - at);
  }
  json_put(out, "\"");
}
