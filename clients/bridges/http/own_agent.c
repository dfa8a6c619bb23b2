#include "bridges/http/own_agent.h"

#include "base/child.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/sibling.h"
#include "lib/client.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

// Limit: for a private agent to start or stop. Past it: the start fails; it is killed.
#define LIMIT_HTTP_AGENT_WAIT_MS 10000U

enum {
  RESTART_GAP_MS = 1000,
  LOOK_MS = 5,
};

static const char *socket_path(const struct own_agent *agent) {
  return strchr(agent->address, ':') + 1;
}

static bool has_ended(struct own_agent *agent) {
  if (agent->pid && waitpid(agent->pid, NULL, WNOHANG) != 0)
    agent->pid = 0;
  return !agent->pid;
}

static int spawn(struct own_agent *agent, struct error *error) {
  agent->started_ns = clock_now_ns();
  unlink(socket_path(agent));
  AUTO_CLOSE int gate_fd = -1;
  pid_t parent = getpid(), pid = child_fork(&gate_fd);
  if (pid < 0)
    return ERROR(error, -errno, "cannot start sonded: %m");
  if (pid == 0) {
    child_unblock_signals();
    child_follow_parent(parent, SIGTERM);
    // Ctrl-C is for the server, which ends its requests first. So are a service manager's notices.
    setsid();
    unsetenv("NOTIFY_SOCKET");
    char path[PATH_MAX];
    const char *arguments[] = {sibling_or_name("sonded", path), "--listen", agent->address, NULL};
    child_exec(gate_fd, (char *const *)arguments, NULL);
  }
  agent->pid = pid;
  int result = child_await_exec(gate_fd);
  if (result < 0)
    return ERROR(error, result, "cannot run sonded: %s; it belongs next to sonde, or in PATH",
                 strerror(-result));
  return 0;
}

static int make_folder(struct own_agent *agent, struct error *error) {
  const char *parents[] = {getenv("XDG_RUNTIME_DIR"), getenv("TMPDIR"), "/tmp"};
  for (size_t i = 0; i < ARRAY_SIZE(parents); i++)
    if (parents[i] && parents[i][0] == '/' &&
        snprintf(agent->folder, sizeof agent->folder, "%s/sonde-serve-XXXXXX", parents[i]) <
            (int)sizeof agent->folder &&
        mkdtemp(agent->folder)) {
      snprintf(agent->address, sizeof agent->address, "unix:%s/agent.sock", agent->folder);
      return 0;
    }
  return ERROR(error, -errno, "cannot make a folder in /tmp for a private agent's socket: %m");
}

int own_agent_start(struct own_agent *agent, struct error *error) {
  int result = make_folder(agent, error);
  if (result < 0 || (result = spawn(agent, error)) < 0)
    return result;
  struct client *client = NULL;
  while (client_connect(agent->address, NULL, &client, error) < 0) {
    if (has_ended(agent) ||
        clock_now_ns() - agent->started_ns > LIMIT_HTTP_AGENT_WAIT_MS * NS_PER_MS)
      return ERROR(error, -ECHILD, "the private agent did not start");
    poll(NULL, 0, LOOK_MS);
  }
  client_close(client);
  return 0;
}

uint64_t own_agent_tend(struct own_agent *agent) {
  struct error error;
  if (!agent->address[0] || !has_ended(agent))
    return UINT64_MAX;
  if (clock_now_ns() >= agent->started_ns + RESTART_GAP_MS * NS_PER_MS) {
    log_error("the private agent has ended; starting another");
    if (spawn(agent, &error) == 0)
      return UINT64_MAX;
    log_error("%s", error.message);
  }
  return agent->started_ns + RESTART_GAP_MS * NS_PER_MS;
}

void own_agent_stop(struct own_agent *agent) {
  if (!agent->address[0])
    return;
  if (agent->pid)
    kill(agent->pid, SIGTERM);
  for (uint64_t since_ns = clock_now_ns(); !has_ended(agent); poll(NULL, 0, LOOK_MS))
    if (clock_now_ns() - since_ns > LIMIT_HTTP_AGENT_WAIT_MS * NS_PER_MS)
      kill(agent->pid, SIGKILL);
  unlink(socket_path(agent));
  rmdir(agent->folder);
}
