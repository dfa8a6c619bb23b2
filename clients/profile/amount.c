#include "profile/amount.h"

#include "base/text.h"
#include <inttypes.h>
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

static struct amount of_time(double time_ns) {
  return scaled(time_ns, 1000, (const char *const[]){"ns", "µs", "ms", "s"});
}

struct amount amount_of(const struct profile *profile, uint64_t count) {
  const char *unit = profile_info(profile)->count_unit;
  if (strcmp(unit, "nanoseconds") == 0)
    return of_time((double)count);
  if (strcmp(unit, "bytes") == 0)
    return scaled((double)count, 1024, (const char *const[]){"B", "KiB", "MiB", "GiB"});

  struct amount amount = {0};
  char digits[24], *out = amount.text;
  int length = snprintf(digits, sizeof digits, "%" PRIu64, count);
  for (int i = 0; i < length; i++) {
    if (i && (length - i) % 3 == 0)
      *out++ = ',';
    *out++ = digits[i];
  }
  if (profile_counts_samples(profile))
    snprintf(out, 16, count == 1 ? " sample" : " samples");
  return amount;
}

struct amount amount_of_total(const struct profile *profile) {
  const struct profile_info *info = profile_info(profile);
  struct amount amount = amount_of(profile, profile_total(profile));
  char *end = amount.text + strlen(amount.text);
  size_t room = sizeof amount.text - strlen(amount.text);
  double time_ns = 0;
  for (uint32_t i = 0, count = profile_sizes(profile).samples; i < count; i++)
    time_ns += (double)profile_sample(profile, i)->time_ns;
  if (!profile_counts_samples(profile))
    snprintf(end, room, " of %s", info->count_name);
  else if (*info->time_name && time_ns > 0)
    snprintf(end, room, ", %s of %s time", of_time(time_ns).text,
             strcmp(info->time_name, "cpu") == 0 ? "CPU" : info->time_name);
  else if (*info->event_name)
    snprintf(end, room, " of %s", info->event_name);
  text_make_printable(amount.text); // it may have been cut inside a character
  return amount;
}
