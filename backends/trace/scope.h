// Which threads a capture's instances record. Runs in the helper.
#pragma once

#include "backends/trace/control.h"

// Limits the instances to the order's threads, and to their descendants if it says so.
// `cgroup_fd` is -1 unless the target is a cgroup.
int scope_apply(const struct trace_order *order, int cgroup_fd, const int *instances, size_t count,
                struct error *error);
// Sends the names of the threads that scope_apply found.
void scope_name_threads(const struct trace_order *order);
