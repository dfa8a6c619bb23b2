// Takes each call that the probes have seen.
#pragma once

#include "backends/probe/session.h"

// As probe_mode.record.
int heap_event_record(struct prober *prober, const struct probe_note *probed,
                      struct raw_sample *raw);
