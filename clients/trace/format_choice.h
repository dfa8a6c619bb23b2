// Which format a trace is written in.
#pragma once

#include "trace/writer.h"

// By `name` if that is not NULL, else by extension, in any letter case; "-" is text. NULL, with the
// choices in `error`, if unknown.
const struct trace_format *trace_format_for(const char *name, const char *path,
                                            struct error *error);
