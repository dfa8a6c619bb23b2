#include "base/quantity.h"

#include "base/text.h"
#include <errno.h>
#include <string.h>

struct unit {
  const char *name;
  double scale;
};

// 0 for anything but a plain decimal number and one of `units`, which end with an empty entry.
static uint64_t quantity_parse(const char *text, const struct unit *units) {
  char copy[64], *suffix;
  if (strlen(text) >= sizeof copy)
    return 0;
  TEXT_COPY(copy, text);
  char *number = text_trim(copy);
  double amount = strtod(number, &suffix);
  if (suffix == number || suffix != number + strspn(number, "0123456789."))
    return 0;
  for (; units->name; units++)
    if (strcasecmp(text_trim(suffix), units->name) == 0) {
      double rounded = amount * units->scale + 0.5;
      return rounded < 9e18 ? (uint64_t)rounded : 0;
    }
  return 0;
}

int duration_parse(const char *text, uint64_t *duration_ns, struct error *error) {
  static const struct unit units[] = {{"", 1e9},     {"s", 1e9},     {"ms", 1e6}, {"us", 1e3},
                                      {"µs", 1e3},   {"ns", 1},      {"m", 60e9}, {"min", 60e9},
                                      {"h", 3600e9}, {"d", 86400e9}, {0}};
  uint64_t value = quantity_parse(text, units);
  if (!value)
    return ERROR(error, -EINVAL,
                 "'%s' is not a time above zero, such as 2, 0.5, 500ms, 30s, 5m or 1h", text);
  *duration_ns = value;
  return 0;
}

int rate_parse(const char *text, uint32_t *hz, struct error *error) {
  uint64_t value;
  if (text_to_u64(text, LIMIT_SAMPLE_RATE_HZ, &value) < 0 || !value)
    return ERROR(error, -EINVAL,
                 "'%s' is not a rate; give a whole number of samples a second, from 1 to %u", text,
                 LIMIT_SAMPLE_RATE_HZ);
  *hz = (uint32_t)value;
  return 0;
}

int bytes_parse(const char *text, uint64_t *bytes, struct error *error) {
  static const struct unit units[] = {
      {"", 1},        {"B", 1},       {"K", 0x1p10},   {"KB", 0x1p10},  {"KiB", 0x1p10},
      {"Ki", 0x1p10}, {"M", 0x1p20},  {"MB", 0x1p20},  {"MiB", 0x1p20}, {"Mi", 0x1p20},
      {"G", 0x1p30},  {"GB", 0x1p30}, {"GiB", 0x1p30}, {"Gi", 0x1p30},  {0}};
  uint64_t value = quantity_parse(text, units);
  if (!value)
    return ERROR(error, -EINVAL, "'%s' is not a size above zero, such as 512K, 64M or 1G", text);
  *bytes = value;
  return 0;
}

int cpu_share_parse(const char *text, uint32_t *ppm, struct error *error) {
  static const struct unit units[] = {{"", PPM_PER_PERCENT}, {"%", PPM_PER_PERCENT}, {0}};
  uint64_t value = quantity_parse(text, units);
  if (value < LIMIT_CPU_BUDGET_MIN_PPM || value > PPM_PER_WHOLE)
    return ERROR(error, -EINVAL,
                 "'%s' is not a share of one core from %g%% to 100%%, such as 1%% or 0.5%%", text,
                 (double)LIMIT_CPU_BUDGET_MIN_PPM / PPM_PER_PERCENT);
  *ppm = (uint32_t)value;
  return 0;
}
