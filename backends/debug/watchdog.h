// A small child of the tracer. If the tracer itself is killed, it takes the breakpoints and
// watchpoints out of the debugged process.
#pragma once

#include "backends/debug/site_table.h"

#define WATCHDOG_NAME "sonde-watchdog"

// Returns a descriptor, or a negative errno. Once that is closed, the watchdog undoes whatever the
// table still lists, and exits.
int watchdog_start(uint32_t pid, const struct site_table *table, int memory_fd);
// Whether one has yet to be reaped.
bool watchdog_is_running(void);
