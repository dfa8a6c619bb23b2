#include "check/trial.h"

#include "base/hash.h"
#include "base/text.h"
#include <stdarg.h>
#include <stdio.h>

struct trial trial_make(const struct subject *subject, const struct rule *rule, uint32_t seed) {
  return (struct trial){subject, hash_bytes(rule->name, strlen(rule->name)) ^ hash_u64(seed)};
}

__attribute__((format(printf, 3, 0))) static void
conclude(struct trial *trial, enum verdict verdict, const char *format, va_list arguments) {
  if (trial->verdict != VERDICT_PASS)
    return;
  trial->verdict = verdict;
  vsnprintf(trial->detail.message, sizeof trial->detail.message, format, arguments);
  text_make_printable(trial->detail.message);
}

bool trial_fail(struct trial *trial, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  conclude(trial, VERDICT_FAIL, format, arguments);
  va_end(arguments);
  return false;
}

bool trial_skip(struct trial *trial, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  conclude(trial, VERDICT_SKIP, format, arguments);
  va_end(arguments);
  return false;
}

uint32_t trial_pick(struct trial *trial, uint32_t low, uint32_t high) {
  return low + (uint32_t)(hash_u64(++trial->random) % ((uint64_t)high - low + 1));
}

void trial_fill(struct trial *trial, uint8_t *bytes, size_t size) {
  for (size_t i = 0; i < size; i++)
    bytes[i] = (uint8_t)trial_pick(trial, 0, UINT8_MAX);
}
