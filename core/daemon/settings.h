// The settings that are both long options and keys of the configuration file, and their values.
#pragma once

#include "daemon/options.h"

// Limit: the least `state-size`. Past it: less is refused.
#define LIMIT_STATE_MIN_BYTES (1 * MIB)

struct setting_value {
  const char *text;
  const char *file; // NULL for the command line. A relative path starts at this file's folder.
  unsigned line;
};

struct setting {
  const char *name;
  int (*apply)(struct agent_options *options, const struct setting_value *value,
               struct error *error);
  bool is_switch; // takes no value on the command line
  bool is_list;   // each use adds an item
};

enum {
  SETTING_LISTEN,
  SETTING_VERBOSE,
  SETTING_COUNT = 12,
};

extern const struct setting settings[SETTING_COUNT];

int setting_switch_parse(const char *text, bool *is_on, struct error *error);
int setting_memory_budget_parse(const char *text, uint64_t *bytes, struct error *error);
