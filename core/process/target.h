// What a capture looks at: a request's target checked against the machine, and watched for exit.
#pragma once

#include "base/error.h"
#include "process/procfs.h"
#include "proto/request_limits.h"
#include "proto/target.pb.h"

enum target_kind {
  TARGET_TASKS,
  TARGET_CGROUP,
  TARGET_SYSTEM,
};

struct target_process {
  struct target *target;
  uint32_t pid;
  int pidfd;
  struct sonde_job *exit_job;
};

struct target {
  enum target_kind kind;
  bool at_exec, inherit, has_chosen_cpus;
  struct target_process processes[LIMIT_TARGET_IDS];
  size_t process_count;
  uint32_t tids[LIMIT_TARGET_IDS]; // if there are any, the other threads are left out
  size_t tid_count;
  int cgroup_fd;
  struct cpu_list cpus, usable_cpus; // those chosen, and all that could have been

  char name[pb_membersize(sonde_Target, name)];
  struct proc_ids search;
  size_t live_processes, live_tids;
  void (*exited)(void *context);
  void *context;
};

int target_new(const sonde_Target *request, struct target **target, struct error *error);
void target_free(struct target *target);

// Looks for the processes of a target given by name. -EAGAIN: call again in a later turn.
int target_search(struct target *target, struct error *error);

// `exited` runs once all the target's processes have. A cgroup or the system never exits.
int target_watch(struct target *target, void (*exited)(void *context), void *context);
// Not every kernel has a descriptor for one thread, so the backend reports their exits.
void target_thread_exited(struct target *target, uint32_t tid);

bool target_has_thread(const struct target *target, uint32_t tid);
// Whether it is a cgroup that is no longer there.
bool target_is_removed(const struct target *target);
