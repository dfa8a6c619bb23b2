#include "cli/filters.h"

#include "base/clock.h"
#include "base/text.h"
#include "recorder/moment.h"
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

enum {
  DAY_S = 24 * 60 * 60,
  FIRST_UNIX_TIME_S = 100000000, // no capture lasts for three years
};

void filters_free(struct filters *filters) {
  for (size_t i = 0; i < ARRAY_SIZE(filters->patterns); i++)
    if (filters->patterns[i].is_given)
      regfree(&filters->patterns[i].compiled);
}

static uint64_t distance_from(const struct profile_info *info, uint64_t unix_ns) {
  uint64_t end_ns = info->start_unix_ns + info->duration_ns;
  return unix_ns < info->start_unix_ns ? info->start_unix_ns - unix_ns
                                       : unix_ns - MIN(unix_ns, end_ns);
}

// A duration is never zero, so its unit is tried on a 1.
static bool is_zero_time(const char *text) {
  size_t zeros = strspn(text, "0.");
  char one[16];
  snprintf(one, sizeof one, "1%s", text + zeros);
  return text[0] == '0' && !isdigit((unsigned char)text[zeros]) &&
         duration_parse(one, &(uint64_t){0}, &(struct error){0}) == 0;
}

// A bare time counts from the profile's start, and a time ago from its end. A time of day is the
// one nearest to it.
static int time_parse(const char *text, const struct profile_info *info, uint64_t *since_ns,
                      struct error *error) {
  *since_ns = 0;
  if (is_zero_time(text) ||
      (duration_parse(text, since_ns, error) == 0 && *since_ns < FIRST_UNIX_TIME_S * NS_PER_S))
    return 0;
  uint64_t end_ns = info->start_unix_ns + info->duration_ns, unix_ns, later_ns;
  if (moment_parse(text, end_ns, &unix_ns, error) < 0)
    return -EINVAL;
  if (strchr(text, ':') && !info->start_unix_ns)
    return ERROR(error, -EINVAL,
                 "it does not say when it began; count from its start, as in --from 2.5");
  if (strchr(text, ':') && moment_parse(text, end_ns + DAY_S * NS_PER_S, &later_ns, error) == 0 &&
      distance_from(info, later_ns) < distance_from(info, unix_ns))
    unix_ns = later_ns;
  *since_ns = unix_ns - MIN(unix_ns, info->start_unix_ns);
  return 0;
}

static int take_time(const char **time, struct error *error) {
  *time = optarg;
  return time_parse(optarg, &(struct profile_info){.start_unix_ns = clock_read_ns(CLOCK_REALTIME)},
                    &(uint64_t){0}, error);
}

static int take_pattern(struct filters *filters, int option, const regex_t **pattern,
                        struct error *error) {
  __auto_type slot = &filters->patterns[option - OPTION_FOCUS];
  if (slot->is_given)
    return ERROR(error, -EINVAL, "give each filter once; 'a|b' matches either");
  int code = regcomp(&slot->compiled, optarg, REG_EXTENDED);
  char cause[128];
  regerror(code, &slot->compiled, cause, sizeof cause);
  slot->is_given = code == 0;
  *pattern = &slot->compiled;
  return code ? ERROR(error, -EINVAL, "'%s' is not a regular expression: %s", optarg, cause) : 0;
}

int rows_parse(const char *text, size_t *rows, struct error *error) {
  uint64_t count;
  if (text_to_u64(text, UINT32_MAX, &count) < 0)
    return ERROR(error, -EINVAL, "--rows takes a whole number, not '%s'", text);
  *rows = count ? (size_t)count : SIZE_MAX;
  return 0;
}

int filters_parse(struct filters *filters, int option, struct error *error) {
  struct profile_filter *filter = &filters->filter;
  filter->parse_time = time_parse;
  switch (option) {
  case OPTION_FOCUS:
    return take_pattern(filters, option, &filter->focus, error);
  case OPTION_IGNORE:
    return take_pattern(filters, option, &filter->ignore, error);
  case OPTION_THREAD:
    return take_pattern(filters, option, &filter->thread, error);
  case OPTION_FROM:
    return take_time(&filter->from, error);
  case OPTION_TO:
    return take_time(&filter->to, error);
  default:
    return OPTION_NOT_TAKEN;
  }
}
