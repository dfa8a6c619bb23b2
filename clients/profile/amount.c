#include "profile/amount.h"

#include "base/text.h"
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static struct amount scaled(double value, double step, const char *const units[4]) {
  int unit = 0;
  for (; unit < 3 && value >= step; unit++)
    value /= step;
  struct amount amount;
  int decimals = !unit || value >= 100 ? 0 : value >= 10 ? 1 : 2;
  snprintf(amount.text, sizeof amount.text, "%.*f %s", decimals, value, units[unit]);
  return amount;
}

static struct amount with_commas(uint64_t count) {
  struct amount amount = {0};
  char digits[24], *out = amount.text;
  int length = snprintf(digits, sizeof digits, "%" PRIu64, count);
  for (int i = 0; i < length; i++) {
    if (i && (length - i) % 3 == 0)
      *out++ = ',';
    *out++ = digits[i];
  }
  return amount;
}

struct amount amount_in(const char *unit, double value) {
  if (strcmp(unit, "nanoseconds") == 0)
    return scaled(value, 1000, (const char *const[]){"ns", "µs", "ms", "s"});
  if (strcmp(unit, "bytes") == 0)
    return scaled(value, 1024, (const char *const[]){"B", "KiB", "MiB", "GiB"});
  if (value >= 1000 || value == floor(value))
    return with_commas((uint64_t)fmin(value + 0.5, 1e19));
  struct amount amount;
  snprintf(amount.text, sizeof amount.text, "%g", value);
  return amount;
}

PRINTF_LIKE(2) static void append(struct amount *amount, const char *format, ...) {
  size_t length = strlen(amount->text);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(amount->text + length, sizeof amount->text - length, format, arguments);
  va_end(arguments);
  text_make_printable(amount->text); // it may have been cut inside a character
}

static struct amount of_count(const struct profile *profile, uint64_t count) {
  const char *unit = profile_info(profile)->count_unit;
  uint32_t scale = profile_weight_scale(profile);
  struct amount amount =
      strcmp(unit, "count") == 0 ? with_commas(count) : amount_in(unit, (double)count / scale);
  if (profile_counts_samples(profile))
    append(&amount, count == scale ? " sample" : " samples");
  return amount;
}

struct amount amount_of(const struct profile *profile, uint64_t weight) {
  const char *event = profile_info(profile)->event_name;
  if (!*event)
    return of_count(profile, weight);
  struct amount amount = with_commas(weight);
  append(&amount, " %s", event);
  return amount;
}

struct amount amount_of_total(const struct profile *profile) {
  const struct profile_info *info = profile_info(profile);
  const struct profile_sample *sums = profile_sums(profile);
  struct amount amount = of_count(profile, sums->count);
  if (!profile_counts_samples(profile))
    append(&amount, " of %s", info->count_name);
  if (*info->event_name)
    append(&amount, " of %s", amount_of(profile, sums->events).text);
  if (*info->time_name && sums->time_ns)
    append(&amount, ", %s of %s time", amount_in("nanoseconds", (double)sums->time_ns).text,
           strcmp(info->time_name, "cpu") == 0 ? "CPU" : info->time_name);
  return amount;
}
