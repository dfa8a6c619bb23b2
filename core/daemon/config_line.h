// The syntax of one line of the configuration file.
#pragma once

#include "base/error.h"

struct config_line {
  enum {
    CONFIG_LINE_BLANK,
    CONFIG_LINE_SECTION, // [name value]
    CONFIG_LINE_SETTING, // name = value
  } kind;
  const char *name; // in lower case, with '-' for '_'
  const char *value;
};

// Cuts the next line off `*rest`, which becomes NULL after the last. LF, CRLF and CR end a line.
char *config_line_take(char **rest);
// Parses in place. `line->kind` is set also on failure.
int config_line_parse(char *text, struct config_line *line, struct error *error);
