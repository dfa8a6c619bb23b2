// Holds a thread that has loaded a library until the library has its probes. This is the agent's
// side; the thread's is sonde_probe_hold.
#pragma once

#include "backends/probe/session.h"

// The cookie of the probe in a process's dynamic loader.
uint64_t probe_holds_cookie(const struct prober *prober, uint32_t pid);
// Before a pass over the ring, which will then have all that the threads held so far have mapped.
struct probe_holds_seen probe_holds_look(const struct prober *prober);
// After it, if their files have their probes: lets those threads go on.
void probe_holds_release(struct prober *prober, struct probe_holds_seen seen);
// Ends a stop that has lasted too long, and says how long the next thread may wait.
void probe_holds_tick(struct prober *prober, uint64_t now_ns);
// Whether the target is a command that is not running, since it waits for its probes.
bool probe_holds_command(const struct prober *prober);
