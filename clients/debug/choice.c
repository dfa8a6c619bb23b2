#include "debug/choice.h"

#include "proto/agent.pb.h"
#include "proto/record.h"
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

struct search {
  sonde_Target *target;
  struct buffer pending;
};

static int search_take(void *context, uint64_t type, struct cursor payload) {
  sonde_Target *target = context;
  sonde_Process process;
  if (type != sonde_ProcessRecord_PROCESS_RECORD_PROCESS)
    return 0;
  if (!record_decode(payload, sonde_Process_fields, &process))
    return -EPROTO;
  if (strncmp(process.comm, target->name, COMM_LENGTH) != 0 ||
      (process.state[0] == 'Z' && process.threads <= 1))
    return 0;
  if (target->pids_count == ARRAY_SIZE(target->pids))
    return -E2BIG;
  target->pids[target->pids_count++] = process.pid;
  return 0;
}

static int search_received(void *context, const uint8_t *data, size_t size) {
  struct search *search = context;
  return record_feed(&search->pending, data, size, search_take, search->target);
}

int choice_resolve(struct client *client, sonde_Target *target, struct error *error) {
  for (size_t i = 0; i < target->tids_count; i++)
    target->pids[target->pids_count++] = target->tids[i];
  if (!target->name[0])
    return 0;
  struct search search = {target};
  struct client_call call = {.service = "agent",
                             .method = sonde_AgentMethod_AGENT_LIST_PROCESSES,
                             .received = search_received,
                             .context = &search};
  int result = client_call(client, &call);
  buffer_free(&search.pending);
  *error = call.error;
  if (result == 0 && !target->pids_count)
    return ERROR(error, -ESRCH, "no process is named '%s'; `sonde ps` lists them", target->name);
  return result;
}
