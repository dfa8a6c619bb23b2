#include "debug/scalar.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

union number {
  uint64_t bits;
  float narrow;
  double wide;
};

static uint64_t size_mask(unsigned size) {
  return size >= 8 ? UINT64_MAX : (UINT64_C(1) << size * 8) - 1;
}

// With the fewest digits that give the same number back.
static void float_write(union number number, bool is_narrow, struct buffer *out) {
  char text[64];
  for (int digits = is_narrow ? FLT_DIG : DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
    snprintf(text, sizeof text, "%.*g", digits, is_narrow ? number.narrow : number.wide);
    if (is_narrow ? strtof(text, NULL) == number.narrow : strtod(text, NULL) == number.wide)
      break;
  }
  buffer_append_text(out, text);
}

void scalar_write(struct scalar_type type, uint64_t bits, struct buffer *out) {
  uint64_t mask = size_mask(type.size);
  bits &= mask;
  if (type.kind == SCALAR_FLOAT)
    float_write((union number){bits}, type.size == sizeof(float), out);
  else if (type.kind == SCALAR_POINTER)
    buffer_printf(out, "0x%" PRIx64, bits);
  else if (type.kind == SCALAR_BOOLEAN && bits <= 1)
    buffer_append_text(out, bits ? "true" : "false");
  else if (type.kind == SCALAR_SIGNED && bits > mask / 2)
    buffer_printf(out, "-%" PRIu64, -bits & mask);
  else
    buffer_printf(out, "%" PRIu64, bits);
}

static int float_parse(bool is_narrow, const char *text, uint64_t *bits, struct error *error) {
  union number number = {0};
  char *end;
  errno = 0;
  if (is_narrow)
    number.narrow = strtof(text, &end);
  else
    number.wide = strtod(text, &end);
  if (end == text || *end)
    return ERROR(error, -EINVAL, "'%s' is not a number", text);
  if (errno == ERANGE && isinf(is_narrow ? number.narrow : number.wide))
    return ERROR(error, -ERANGE, "%s is too large for its type", text);
  *bits = number.bits;
  return 0;
}

int scalar_parse(struct scalar_type type, const char *text, uint64_t *bits, struct error *error) {
  if (type.kind == SCALAR_FLOAT)
    return float_parse(type.size == sizeof(float), text, bits, error);
  if (type.kind == SCALAR_BOOLEAN)
    text = strcasecmp(text, "true") == 0 ? "1" : strcasecmp(text, "false") == 0 ? "0" : text;
  bool is_negative = text[0] == '-';
  const char *digits = text + is_negative;
  bool is_hexadecimal = strncasecmp(digits, "0x", 2) == 0;
  char *end;
  errno = 0;
  uint64_t magnitude = strtoull(digits, &end, is_hexadecimal ? 16 : 10),
           mask = size_mask(type.size);
  if (!isdigit((unsigned char)digits[0]) || *end)
    return ERROR(error, -EINVAL, "'%s' is not a whole number", text);
  uint64_t most = type.kind == SCALAR_BOOLEAN ? 1 : mask;
  if (type.kind == SCALAR_SIGNED && (is_negative || !is_hexadecimal))
    most = mask / 2 + is_negative;
  else if (is_negative)
    most = 0;
  if (errno == ERANGE || magnitude > most)
    return ERROR(error, -ERANGE, "%s does not fit a %u-byte %s", text, type.size,
                 type.kind == SCALAR_SIGNED ? "signed number" : "unsigned number");
  *bits = (is_negative ? -magnitude : magnitude) & mask;
  return 0;
}
