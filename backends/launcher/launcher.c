#include "backends/launcher/launcher.h"

#include "base/clock.h"
#include "base/list.h"
#include "base/log.h"
#include "process/spawn.h"
#include "proto/launcher.pb.h"
#include "proto/record.h"
#include "proto/request_limits.h"
#include "stream/pump.h"
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/wait.h>

// Limit: commands at once. Past it: refused.
#define LIMIT_COMMANDS 256U
// Limit: for a cancelled command to exit. Past it: it is killed.
#define LIMIT_COMMAND_GRACE_MS 1000U

_Static_assert(pb_membersize(sonde_LaunchRequest_arguments_t, bytes) == LIMIT_COMMAND_BYTES,
               "schema");

enum {
  STREAM_COUNT = 3,
};

// The agent's end of one of the command's standard streams.
struct relay {
  int fd;
  struct sonde_job *job;
  // After the exit, only what the pipe held then is read: a daemon may keep it open for good.
  size_t unread;
};

struct command {
  struct list link;
  struct sonde_call *call, *release_call;
  struct child child;
  char *name;
  bool is_released, has_exited, input_ended;
  sonde_CommandExit exit;
  struct relay relays[STREAM_COUNT];
  struct sonde_job *gate_job, *kill_job;
  struct buffer input, output;
};

static const struct sonde_host *host;
static struct list commands = LIST_INITIALIZER(commands);
static unsigned command_count;

static int launcher_init(const struct sonde_host *given) {
  host = given;
  return 0;
}

static void relay_close(struct relay *relay) {
  if (relay->job)
    host->job_stop(relay->job);
  fd_close(&relay->fd);
}

static void command_free(struct command *command) {
  for (size_t i = 0; i < STREAM_COUNT; i++) {
    relay_close(&command->relays[i]);
    host->job_free(command->relays[i].job);
  }
  host->job_free(command->gate_job);
  host->job_free(command->kill_job);
  fd_close(&command->child.gate_fd);
  buffer_free(&command->input);
  buffer_free(&command->output);
  list_remove(&command->link);
  command_count--;
  free(command->name);
  free(command);
}

static void command_signal(const struct command *command, int signal) {
  if (!command->has_exited)
    spawn_signal(&command->child, signal);
}

static void command_answer_release(void *context) {
  struct command *command = context;
  if (!command->release_call)
    return;
  int result = spawn_exec_result(&command->child);
  if (result == -EAGAIN && !command->has_exited)
    return;
  if (result < 0)
    host->fail(command->release_call, result, "cannot run '%s' on the agent's machine: %s",
               command->name, strerror(-result));
  else
    host->reply(command->release_call, NULL);
  command->release_call = NULL;
  host->job_stop(command->gate_job);
}

static void command_feed(void *context) {
  struct command *command = context;
  struct relay *relay = &command->relays[STDIN_FILENO];
  ssize_t put =
      command->input.size ? write(relay->fd, command->input.data, command->input.size) : 0;
  if (put > 0) {
    buffer_consume(&command->input, (size_t)put);
    host->stream_grant(command->call, (size_t)put);
  }
  bool is_broken = (put < 0 && errno != EAGAIN) || command->input.failed;
  if (is_broken || (command->input_ended && !command->input.size) ||
      (command->input.size && host->job_watch(relay->job, relay->fd, POLLOUT, false) < 0))
    relay_close(relay);
}

static void command_received(void *context, const uint8_t *data, size_t size) {
  struct command *command = context;
  if (command->relays[STDIN_FILENO].fd < 0)
    return;
  command->input_ended = !data;
  buffer_append(&command->input, data, size);
  command_feed(command);
}

static void relay_read(struct command *command, int number) {
  struct relay *relay = &command->relays[number];
  uint8_t bytes[16 * KIB];
  ssize_t got =
      read(relay->fd, bytes, command->has_exited ? MIN(sizeof bytes, relay->unread) : sizeof bytes);
  if (got > 0) {
    record_append(&command->output,
                  number == STDOUT_FILENO ? sonde_LauncherRecord_LAUNCHER_RECORD_STDOUT
                                          : sonde_LauncherRecord_LAUNCHER_RECORD_STDERR,
                  bytes, (size_t)got);
    relay->unread -= MIN(relay->unread, (size_t)got);
    host->job_at(relay->job, 0);
  } else if (got == 0 || errno != EAGAIN || command->has_exited ||
             host->job_watch(relay->job, relay->fd, POLLIN, false) < 0) {
    relay_close(relay);
  }
}

// The pipes are read only while the client keeps up, so a slow client slows the command.
static void command_relay(void *context) {
  struct command *command = context;
  if (!stream_flush(host, command->call, &command->output))
    return;
  for (int number = STDOUT_FILENO; number <= STDERR_FILENO; number++)
    if (command->relays[number].fd >= 0)
      relay_read(command, number);
  if (!stream_flush(host, command->call, &command->output) || !command->has_exited ||
      command->relays[STDOUT_FILENO].fd >= 0 || command->relays[STDERR_FILENO].fd >= 0)
    return;
  if (command->output.failed)
    host->fail(command->call, -ENOMEM, "the agent ran out of memory for the command's output");
  else
    host->stream_end(command->call, &command->exit);
  command_free(command);
}

static void command_status_changed(void *context, uint32_t pid UNUSED, int status) {
  struct command *command = context;
  if (!WIFEXITED(status) && !WIFSIGNALED(status))
    return;
  command->has_exited = true;
  command->exit.code = WIFEXITED(status) ? (uint32_t)WEXITSTATUS(status) : 0;
  command->exit.signal = WIFSIGNALED(status) ? (uint32_t)WTERMSIG(status) : 0;
  for (int number = STDOUT_FILENO; number <= STDERR_FILENO; number++) {
    int unread = 0;
    ioctl(command->relays[number].fd, FIONREAD, &unread);
    command->relays[number].unread = (size_t)unread;
  }
  command_answer_release(command);
  command_relay(command);
}

static void command_kill(void *context) {
  command_signal(context, SIGKILL);
}

static void command_cancelled(void *context) {
  struct command *command = context;
  command_signal(command, command->is_released ? SIGTERM : SIGKILL);
  host->job_at(command->kill_job, clock_now_ns() + LIMIT_COMMAND_GRACE_MS * NS_PER_MS);
}

static int command_spawn(struct command *command, char *const *arguments) {
  int theirs[STREAM_COUNT] = {-1, -1, -1}, result = 0;
  for (int i = 0; result == 0 && i < STREAM_COUNT; i++) {
    struct relay *relay = &command->relays[i];
    relay->job = host->job_new(i == STDIN_FILENO ? command_feed : command_relay, command);
    result = relay->job ? spawn_pipe(&relay->fd, &theirs[i], i == STDIN_FILENO) : -ENOMEM;
  }
  command->name = strdup(arguments[0]);
  command->gate_job = host->job_new(command_answer_release, command);
  command->kill_job = host->job_new(command_kill, command);
  if (result == 0 && (!command->name || !command->gate_job || !command->kill_job))
    result = -ENOMEM;
  if (result == 0)
    result = spawn_child(&(struct spawn_options){arguments, theirs, STREAM_COUNT, true,
                                                 command_status_changed, command},
                         &command->child);
  for (int i = 0; i < STREAM_COUNT; i++)
    fd_close(&theirs[i]);
  return result;
}

static void launch(struct sonde_call *call, const void *message) {
  static const struct sonde_call_observer observer = {command_cancelled, command_relay,
                                                      command_received};
  const sonde_LaunchRequest_arguments_t *packed =
      &((const sonde_LaunchRequest *)message)->arguments;
  if (!packed->size || !packed->bytes[0] || packed->bytes[packed->size - 1]) {
    host->fail(call, -EINVAL, "a command needs a name, and a NUL after each argument");
    return;
  }
  if (command_count >= LIMIT_COMMANDS) {
    host->fail(call, -EBUSY, "the agent is already running %u commands, its limit", LIMIT_COMMANDS);
    return;
  }
  AUTO_FREE char **arguments = spawn_split_arguments(packed->bytes, packed->size);
  struct command *command = arguments ? malloc(sizeof *command) : NULL;
  int result = -ENOMEM;
  if (command) {
    *command = (struct command){.call = call, .child.gate_fd = -1, .relays = {{-1}, {-1}, {-1}}};
    list_append(&commands, &command->link);
    command_count++;
    result = command_spawn(command, arguments);
  }
  if (result < 0) {
    if (command)
      command_free(command);
    host->fail(call, result, "cannot start a process: %s", strerror(-result));
    return;
  }
  log_line(LOG_LEVEL_AUDIT, "process %u will run %s", command->child.pid, command->name);
  host->observe(call, &observer, command);
  host->reply(call, &(sonde_Launched){command->child.pid});
  command_relay(command);
}

// Fails the call if its session has no such command.
static struct command *command_for(struct sonde_call *call, uint32_t pid) {
  LIST_FOR_EACH (link, &commands) {
    struct command *command = CONTAINER_OF(link, struct command, link);
    if (command->child.pid == pid && !command->has_exited &&
        host->call_session(command->call) == host->call_session(call))
      return command;
  }
  host->fail(call, -ESRCH, "this session has no running command with pid %u", pid);
  return NULL;
}

static void release(struct sonde_call *call, const void *request) {
  struct command *command = command_for(call, ((const sonde_Launched *)request)->pid);
  if (!command)
    return;
  if (command->is_released) {
    host->fail(call, -EINVAL, "the command was already released");
  } else if (host->job_watch(command->gate_job, command->child.gate_fd, POLLIN, false) < 0) {
    host->fail(call, -ENOMEM, "the agent ran out of memory");
  } else {
    command->is_released = true;
    command->release_call = call;
    spawn_release(&command->child);
  }
}

static void send_signal(struct sonde_call *call, const void *message) {
  const sonde_SignalRequest *request = message;
  struct command *command = command_for(call, request->pid);
  if (!command)
    return;
  if (!request->signal || request->signal >= NSIG) {
    host->fail(call, -EINVAL, "%u is not a signal", request->signal);
    return;
  }
  command_signal(command, (int)request->signal);
  host->reply(call, NULL);
}

static const struct sonde_method methods[] = {
    {.name = "Launch",
     .id = sonde_LauncherMethod_LAUNCHER_LAUNCH,
     .flags = SONDE_METHOD_STREAM,
     .rights = SONDE_RIGHT_EXECUTE,
     SONDE_REQUEST(sonde_LaunchRequest),
     .reply_type = sonde_Launched_fields,
     .end_type = sonde_CommandExit_fields,
     .handle = launch},
    {.name = "Release",
     .id = sonde_LauncherMethod_LAUNCHER_RELEASE,
     .rights = SONDE_RIGHT_EXECUTE,
     SONDE_REQUEST(sonde_Launched),
     .handle = release},
    {.name = "Signal",
     .id = sonde_LauncherMethod_LAUNCHER_SIGNAL,
     .rights = SONDE_RIGHT_EXECUTE,
     SONDE_REQUEST(sonde_SignalRequest),
     .handle = send_signal},
};

const struct sonde_backend launcher_backend = {
    SONDE_BACKEND_HEADER,   .name = "launcher",    .version = 1,
    SONDE_METHODS(methods), .init = launcher_init,
};
