#include "debug/choice.h"

#include "lib/processes.h"
#include <errno.h>

enum {
  COMM_LENGTH = 15
};

int choice_check(const sonde_Target *target, char *const *command, struct error *error) {
  if (target->cgroup[0] || target->unit[0] || target->all_processes || target->cpus[0] ||
      target->no_inherit)
    return ERROR(error, -EINVAL,
                 "this command stops whole processes; choose with -p, -t or --name");
  if (target_is_set(target) && command[0])
    return ERROR(error, -EINVAL, "unexpected argument '%s' after the target", command[0]);
  if (!target_is_set(target) && !command[0])
    return ERROR(error, -EINVAL, "name a target, such as -p PID or --name COMM");
  return target_check(target, command, error);
}

static int add_if_named(void *context, const sonde_Process *process) {
  sonde_Target *target = context;
  if (strncmp(process->comm, target->name, COMM_LENGTH) != 0 ||
      (process->state[0] == 'Z' && process->threads <= 1))
    return 0;
  if (target->pids_count == ARRAY_SIZE(target->pids))
    return -E2BIG;
  target->pids[target->pids_count++] = process->pid;
  return 0;
}

int choice_resolve(struct client *client, sonde_Target *target, struct error *error) {
  for (size_t i = 0; i < target->tids_count; i++)
    target->pids[target->pids_count++] = target->tids[i];
  if (!target->name[0])
    return 0;
  int result = processes_list(client, add_if_named, target, error);
  if (result == 0 && !target->pids_count)
    return ERROR(error, -ESRCH, "no process is named '%s'; `sonde ps` lists them", target->name);
  return result;
}
