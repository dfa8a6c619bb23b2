// What a server's TARGET lets its clients see: the processes that `sonde record` would sample with
// it, and the recorders that sample no others.
#pragma once

#include "profile/profile.h"
#include "proto/agent.pb.h"
#include "recorder/recorders.h"

struct scope_bound {
  sonde_Target target;
  // The server's start, by CLOCK_BOOTTIME as ages are. A pid of TARGET means whoever had it then.
  uint64_t started_ns;
};

static inline bool scope_bound_is_all(const struct scope_bound *bound) {
  return bound->target.all_processes && !bound->target.cpus[0];
}

// Zeroed is empty.
struct scope {
  const struct scope_bound *bound;
  sonde_Process *processes; // those inside, by pid
  size_t count, capacity;
  char cgroup[pb_membersize(sonde_Process, cgroup)]; // that of a cgroup or unit; otherwise ""
};

// Asks the agent for its processes.
int scope_load(struct scope *scope, const struct scope_bound *bound, struct client *client,
               struct error *error);
void scope_free(struct scope *scope);
#define AUTO_SCOPE CLEANUP(scope_free)

// NULL if it is not inside.
const sonde_Process *scope_find(const struct scope *scope, uint32_t pid);
// Turns what a request names, which may be nothing, into a target that is inside. What is outside
// gives -EACCES whether or not it exists.
int scope_narrow(const struct scope *scope, sonde_Target *target, struct error *error);
// The children of a process in a cgroup can leave it. Replaces the profile if it has any such.
void scope_trim(const struct scope *scope, struct profile **profile);

// As recorders_list. The history of each begins where it is all inside.
int scope_list_recorders(const struct scope_bound *bound, struct client *client,
                         struct recorders *recorders, struct error *error);
