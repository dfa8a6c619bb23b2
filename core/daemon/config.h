// The configuration file: `key = value` lines, comments and [recorder ID] sections.
#pragma once

#include "daemon/options.h"
#include "daemon/problems.h"

// What the system service reads.
#define SYSTEM_CONFIG_PATH "/etc/sonde/sonded.conf"

// Both add to `options`. `overridden` has a bit for each of `settings` that the command line gave:
// the file's values for those are checked, and then left out.
void config_read(uint32_t overridden, struct agent_options *options, struct problems *problems);
// Changes `text`, which has a terminator after its `size` bytes.
void config_parse(char *text, size_t size, uint32_t overridden, struct agent_options *options,
                  struct problems *problems);
