// How much of the target's time earns its probes a budget.
#pragma once

#include "backends/probe/session.h"

// Of the time since the last tick.
uint64_t probe_earning_ns(struct prober *prober, uint64_t now_ns);
// How long the target has run. For a command, 0.
uint64_t probe_target_age_ns(const struct prober *prober);
