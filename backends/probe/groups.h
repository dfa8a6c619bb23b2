// Moves each group of probes between its states, as its policy and the governor say.
#pragma once

#include "backends/probe/session.h"

// Charges the hits since the last call, and sets the alarms for the next.
void probe_groups_tick(struct prober *prober, uint64_t now_ns);
// Whether each is in a state in which it could stay.
bool probe_groups_are_settled(const struct prober *prober);
