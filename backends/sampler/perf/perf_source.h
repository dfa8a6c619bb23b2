// The source that needs only perf events: the kernel copies the top of the stack into a ring.
#pragma once

#include "profile/source.h"

extern const struct source_type perf_source;
