#include "formats/page_digits.h"

enum {
  DIGIT_BITS = 5,
  DIGIT_CONTINUES = 1 << DIGIT_BITS,

  // The values that are spelled out, in the low bits of the first number.
  HAS_COUNT = 1,
  HAS_TIME = 2,
  HAS_EVENTS = 4,
  FLAG_BITS = 3,
};

void page_put_digits(struct buffer *text, uint64_t number) {
  static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  for (; number >= DIGIT_CONTINUES; number >>= DIGIT_BITS)
    buffer_append_byte(text, (uint8_t)digits[DIGIT_CONTINUES | number % DIGIT_CONTINUES]);
  buffer_append_byte(text, (uint8_t)digits[number]);
}

// -1 for what is no digit.
static int digit_value(int letter) {
  return letter >= 'A' && letter <= 'Z'   ? letter - 'A'
         : letter >= 'a' && letter <= 'z' ? letter - 'a' + 26
         : letter >= '0' && letter <= '9' ? letter - '0' + 52
         : letter == '+'                  ? 62
         : letter == '/'                  ? 63
                                          : -1;
}

uint64_t page_take_digits(struct cursor *text) {
  uint64_t number = 0;
  for (unsigned shift = 0; shift < 64; shift += DIGIT_BITS) {
    int digit = digit_value(cursor_u8(text));
    uint64_t bits = (unsigned)digit % DIGIT_CONTINUES;
    if (digit < 0 || bits > UINT64_MAX >> shift)
      break;
    number |= bits << shift;
    if (digit < DIGIT_CONTINUES)
      return number;
  }
  cursor_fail(text);
  return 0;
}

static uint64_t at_rate(const struct profile_sample *sample, uint64_t rate) {
  uint64_t product;
  return __builtin_mul_overflow(sample->count, rate, &product) ? UINT64_MAX : product;
}

static void learn_rates(const struct profile_sample *sample, struct page_rates *rates) {
  if (sample->count)
    *rates = (struct page_rates){sample->time_ns / sample->count, sample->events / sample->count};
}

void page_put_values(struct buffer *text, uint64_t number, const struct profile_sample *sample,
                     struct page_rates *rates) {
  unsigned flags = (sample->count != 1 ? HAS_COUNT : 0) |
                   (sample->time_ns != at_rate(sample, rates->time_ns) ? HAS_TIME : 0) |
                   (sample->events != at_rate(sample, rates->events) ? HAS_EVENTS : 0);
  page_put_digits(text, number << FLAG_BITS | flags);
  if (flags & HAS_COUNT)
    page_put_digits(text, sample->count);
  if (flags & HAS_TIME)
    page_put_digits(text, sample->time_ns);
  if (flags & HAS_EVENTS)
    page_put_digits(text, sample->events);
  learn_rates(sample, rates);
}

uint64_t page_take_values(struct cursor *text, struct profile_sample *sample,
                          struct page_rates *rates) {
  uint64_t head = page_take_digits(text);
  sample->count = head & HAS_COUNT ? page_take_digits(text) : 1;
  sample->time_ns = head & HAS_TIME ? page_take_digits(text) : at_rate(sample, rates->time_ns);
  sample->events = head & HAS_EVENTS ? page_take_digits(text) : at_rate(sample, rates->events);
  learn_rates(sample, rates);
  return head >> FLAG_BITS;
}
