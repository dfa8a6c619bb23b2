// A source whose samples are the occurrences of some trace events: for `sonde trace --stacks`.
#pragma once

#include "profile/source.h"

const struct source_type *tracepoint_source(void);
