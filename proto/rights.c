#include "proto/rights.h"

#include "base/text.h"
#include <errno.h>
#include <string.h>

static const char *const names[RIGHT_COUNT] = {"status", "profile", "trace",
                                               "debug",  "execute", "probe"};

int rights_parse(const char *list, uint32_t *rights, struct error *error) {
  char copy[256], *rest = copy;
  if (strlen(list) >= sizeof copy)
    return ERROR(error, -EINVAL, "a list of rights can have at most %zu bytes", sizeof copy - 1);
  TEXT_COPY(copy, list);
  for (char *word; (word = strsep(&rest, ","));) {
    word = text_trim(word);
    unsigned bit = 0;
    while (bit < RIGHT_COUNT && strcasecmp(word, names[bit]) != 0)
      bit++;
    if (bit == RIGHT_COUNT) {
      char all[RIGHTS_TEXT_BYTES];
      return ERROR(error, -EINVAL, "'%s' is not a right; the rights are %s", word,
                   rights_format(RIGHTS_ALL, all));
    }
    *rights |= 1U << bit;
  }
  return 0;
}

const char *rights_format(uint32_t rights, char out[static RIGHTS_TEXT_BYTES]) {
  char *end = out;
  *end = 0;
  for (unsigned bit = 0; bit < RIGHT_COUNT; bit++)
    if (rights & 1U << bit)
      end = stpcpy(stpcpy(end, end == out ? "" : ","), names[bit]);
  return out;
}
