// sonded: start-up, the main loop and the orderly shutdown.
#include "base/file.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/text.h"
#include "daemon/backends.h"
#include "daemon/capabilities.h"
#include "daemon/connection.h"
#include "daemon/listener.h"
#include "daemon/systemd.h"
#include "helper/call.h"
#include "loop/job.h"
#include "loop/loop.h"
#include "loop/timer.h"
#include "process/spawn.h"
#include "proto/frame.h"
#include "proto/rights.h"
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>

static struct {
  struct agent_options options;
  struct registry registry;
  struct handover handover;
  struct listener *listeners[LIMIT_LISTENERS], *inherited[LIMIT_LISTENERS];
  int signal_fd;
  struct sonde_job *signal_job;
  struct loop_timer shutdown_deadline;
  bool shutting_down;
} agent;

static void shutdown_overdue(struct loop_timer *timer UNUSED) {
  connections_abort();
}

static void shutdown_begin(void) {
  agent.shutting_down = true;
  connections_shut_down();
  for (size_t i = 0; i < LIMIT_LISTENERS; i++) {
    listener_close(agent.listeners[i]);
    listener_close(agent.inherited[i]);
  }
  loop_timer_set_in_ms(&agent.shutdown_deadline, LIMIT_SHUTDOWN_MS, shutdown_overdue);
}

static void signal_arrived(void *context UNUSED) {
  struct signalfd_siginfo signal;
  while (read(agent.signal_fd, &signal, sizeof signal) > 0) {
    // A second Ctrl-C is a person in a hurry. A second SIGTERM is often just a process group's.
    if (agent.shutting_down && signal.ssi_signo == SIGINT)
      connections_abort();
    if (agent.shutting_down)
      continue;
    log_line(agent.options.stdio ? LOG_LEVEL_DEBUG : LOG_LEVEL_INFO, "shutting down on SIG%s",
             sigabbrev_np((int)signal.ssi_signo));
    if (!agent.options.stdio)
      systemd_notify("STOPPING=1");
    shutdown_begin();
  }
}

static int signals_watch(void) {
  signal(SIGPIPE, SIG_IGN);
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGTERM);
  // A client starts its transport with SIGINT ignored, so that Ctrl-C reaches the client alone.
  struct sigaction inherited;
  if (!agent.options.stdio || sigaction(SIGINT, NULL, &inherited) < 0 ||
      inherited.sa_handler != SIG_IGN)
    sigaddset(&set, SIGINT);
  if (sigaction(SIGHUP, NULL, &inherited) < 0 || inherited.sa_handler != SIG_IGN)
    sigaddset(&set, SIGHUP);
  sigprocmask(SIG_BLOCK, &set, NULL);
  agent.signal_fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
  if (agent.signal_fd < 0)
    return -errno;
  agent.signal_job = job_new(signal_arrived, NULL);
  return agent.signal_job ? job_watch(agent.signal_job, agent.signal_fd, POLLIN, true) : -ENOMEM;
}

// The session gets copies, so that the standard numbers stay taken after it closes.
static int stdio_open(struct error *error) {
  if (isatty(STDIN_FILENO) || isatty(STDOUT_FILENO))
    return ERROR(
        error, -EINVAL,
        "--stdio carries a binary protocol and cannot use a terminal; let the client start "
        "it, with sonde -H ssh:HOST or -H exec:COMMAND, and ask for no terminal (no -t)");
  int result = connection_open(&(struct connection_options){
      fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3), fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3),
      &agent.registry, "stdio", RIGHTS_ALL});
  return result < 0 ? ERROR(error, result, "out of memory") : 0;
}

static bool is_inherited(const struct address *address) {
  for (size_t i = 0; i < agent.handover.socket_count; i++)
    if (listener_has_address(agent.inherited[i], address))
      return true;
  return false;
}

static int listeners_open(struct error *error) {
  int result = 0;
  for (size_t i = 0; result == 0 && i < agent.handover.socket_count; i++)
    result = listener_adopt(HANDOVER_FIRST_FD + (int)i, &agent.options, &agent.registry,
                            &agent.inherited[i], error);
  for (size_t i = 0; result == 0 && i < agent.options.address_count; i++)
    if (!is_inherited(&agent.options.addresses[i]))
      result = listener_open(&agent.options.addresses[i], &agent.options, &agent.registry,
                             &agent.listeners[i], error);
  return result;
}

static int agent_start(struct error *error) {
  int result = signals_watch();
  if (result < 0 || (result = reaper_init()) < 0)
    return ERROR(error, result, "cannot watch for signals: %s", strerror(-result));
  result = capabilities_drop(&agent.options, error);
  if (result == 0)
    result = backends_register(&agent.registry, &agent.options, error);
  if (result == 0)
    result = agent.options.stdio ? stdio_open(error) : listeners_open(error);
  if (result == 0)
    result = capabilities_finish_dropping(error);
  if (result == 0 && !agent.options.stdio)
    systemd_notify("READY=1");
  return result;
}

static void agent_run(void) {
  log_never_block();
  while (connection_counters()->open || agent.registry.counters.open_calls ||
         !(agent.shutting_down || agent.options.stdio))
    loop_turn();
  backends_shut_down();
  while (backends_are_busy())
    loop_turn();
  loop_timer_stop(&agent.shutdown_deadline);
  systemd_notify_close();
  log_debug("every session has closed; stopping the backends");
  registry_deinit(&agent.registry);
  helper_calls_deinit();
  reaper_deinit();
  job_free(agent.signal_job);
  loop_deinit();
}

// Over standard streams the client is the one who can show it.
static int start_failed(int result, const struct error *error) {
  AUTO_BUFFER struct buffer status = {0};
  frame_append_failure(&status, (struct frame){.kind = FRAME_END}, result, error->message);
  if (!agent.options.stdio || isatty(STDOUT_FILENO) ||
      file_write_all(STDOUT_FILENO, status.data, status.size) < 0)
    log_error("%s", error->message);
  return EXIT_FAILURE;
}

// A deployed agent is run through a descriptor, and would be known by its number.
static void name_restore(void) {
  static char name[] = "sonded";
  if (!text_starts_with(program_invocation_name, "/proc/self/fd/"))
    return;
  program_invocation_short_name = name;
  prctl(PR_SET_NAME, name);
}

int main(int argc, char **argv) {
  name_restore();
  hash_secret_choose();
  // A closed standard stream would be handed out as some session's socket.
  for (int fd = 0; fd <= STDERR_FILENO; fd++)
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
      return EXIT_FAILURE;
  struct error error;
  if (systemd_take_handover(&agent.handover, &error) < 0) {
    log_error("%s", error.message);
    return EXIT_FAILURE;
  }
  int status = options_parse(argc, argv, &agent.handover, &agent.options);
  if (status != OPTIONS_RUN)
    return status;
  // Over standard streams, the log would land in the terminal of the one user who has all rights.
  log_set_level(agent.options.verbose ? LOG_LEVEL_DEBUG
                : agent.options.stdio ? LOG_LEVEL_INFO
                                      : LOG_LEVEL_AUDIT);
  spawn_raise_fd_limit();

  int result = loop_init(&error);
  if (result < 0)
    return start_failed(result, &error);
  result = agent_start(&error);
  if (result < 0) {
    status = start_failed(result, &error);
    shutdown_begin();
  }
  agent_run();
  return result < 0 ? status : EXIT_SUCCESS;
}
