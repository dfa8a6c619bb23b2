// The source that stops running threads at each tick.
#pragma once

#include "profile/source.h"
#include "sonde/backend.h"

// The plan's options are the host.
extern const struct source_type interrupt_source;

// For a running capture of this session. Returns 0 or a negative errno.
int interrupt_source_set_period(const struct sonde_session *session, uint32_t capture_id,
                                uint64_t period_ns, struct error *error);
