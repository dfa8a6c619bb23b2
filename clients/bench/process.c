#include "bench/suite.h"

#include "base/child.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/maps.h"
#include "base/text.h"
#include "lib/client.h"
#include "run/interrupts.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum {
  GATE_FD = 3,
  RECHECK_MS = 2,
  AGENT_EXIT_MS = 3000,
};

static _Noreturn void child_run(const struct bench *bench, const struct bench_process *process,
                                const char *const *arguments, const int fds[GATE_FD + 1],
                                pid_t parent) {
  setpgid(0, 0);
  for (int number = 1; number < NSIG; number++)
    signal(number, SIG_DFL);
  child_follow_parent(parent, SIGKILL);
  for (int fd = 0; fd <= GATE_FD; fd++)
    if (dup2(fds[fd], fd) < 0)
      _exit(127);
  close_range(GATE_FD + 1, ~0U, 0);
  setenv("XDG_CACHE_HOME",
         bench_path(bench, "%s", process->cache_name ? process->cache_name : "cache").text, 1);
  // A benchmark is of this machine, and waits for no network.
  unsetenv("SONDE_HOST");
  unsetenv("SONDE_TOKEN_FILE");
  unsetenv("DEBUGINFOD_URLS");
  if (process->is_held)
    child_await_release(GATE_FD);
  close(GATE_FD);
  if (process->function)
    _exit(process->function(process->context));
  execvp(arguments[0], (char *const *)arguments);
  dprintf(STDERR_FILENO, "%m\n");
  _exit(127);
}

static void adopt_orphans(const struct bench_process *process, bool is_starting) {
  static unsigned running;
  if (process->counts_helpers) {
    running = is_starting ? running + 1 : running - 1;
    prctl(PR_SET_CHILD_SUBREAPER, (unsigned long)(running > 0));
  }
}

// Keeps one end, and returns the other or -1.
static int socket_pair(int *ours) {
  int ends[2] = {-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
  *ours = ends[0];
  return ends[1];
}

int bench_start(struct bench *bench, struct bench_process *process, const char *const *arguments,
                struct error *error) {
  bench_process_free(process);
  process->is_started = true;
  process->channel_fd = process->pid_fd = -1;
  TEXT_COPY(process->name, basename(arguments[0]));
  process->log_fd = memfd_create("log", MFD_CLOEXEC);
  AUTO_CLOSE int gate = socket_pair(&process->gate_fd);
  AUTO_CLOSE int input = process->has_channel ? socket_pair(&process->channel_fd)
                                              : open("/dev/null", O_RDWR | O_CLOEXEC);
  AUTO_CLOSE int output =
      process->output_path
          ? open(process->output_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600)
          : fcntl(input, F_DUPFD_CLOEXEC, 0);
  if (process->log_fd < 0 || gate < 0 || input < 0 || output < 0)
    return ERROR(error, -errno, "cannot start %s: %m", process->name);
  process->start_ns = clock_now_ns();
  pid_t parent = getpid(), pid = fork();
  if (pid == 0)
    child_run(bench, process, arguments, (int[]){input, output, process->log_fd, gate}, parent);
  if (pid > 0) {
    setpgid(pid, pid);
    process->pid = pid;
    adopt_orphans(process, true);
    process->pid_fd = (int)syscall(SYS_pidfd_open, pid, 0);
  }
  return process->pid_fd < 0 ? ERROR(error, -errno, "cannot start %s: %m", process->name) : 0;
}

void bench_release(struct bench_process *process) {
  process->start_ns = clock_now_ns();
  if (process->is_traced)
    ptrace(PTRACE_DETACH, process->pid, NULL, NULL);
  else
    child_release(process->gate_fd);
  process->is_traced = false;
}

// Returns 1 once either descriptor is readable, 0 after the time, or -EINTR.
static int wait_for(const struct bench *bench, int fd, int other_fd, int timeout_ms,
                    struct error *error) {
  struct pollfd fds[] = {{bench->interrupts->fd, POLLIN}, {fd, POLLIN}, {other_fd, POLLIN}};
  int ready = (int)TEMP_FAILURE_RETRY(poll(fds, ARRAY_SIZE(fds), timeout_ms));
  return bench->interrupts->signal ? ERROR(error, -EINTR, "interrupted") : ready > 0;
}

static uint64_t usage_ns(const struct rusage *usage) {
  return timeval_ns(usage->ru_utime) + timeval_ns(usage->ru_stime);
}

// The benchmark adopts orphans. Helpers are those with a session of their own, and end with the
// agent.
static uint64_t reap_helpers(void) {
  char children[4096] = "";
  file_read_text(children, sizeof children, "/proc/self/task/%d/children", getpid());
  uint64_t cpu_ns = 0;
  char *at = children;
  for (pid_t pid; (pid = (pid_t)strtol(at, &at, 10)) > 0;) {
    AUTO_CLOSE int fd = getsid(pid) == pid ? (int)syscall(SYS_pidfd_open, pid, 0) : -1;
    struct rusage usage;
    if (fd >= 0 && poll(&(struct pollfd){fd, POLLIN}, 1, AGENT_EXIT_MS) > 0 &&
        wait4(pid, NULL, WNOHANG, &usage) == pid)
      cpu_ns += usage_ns(&usage);
  }
  return cpu_ns;
}

static void reap(struct bench_process *process) {
  process->wall_ns = clock_now_ns() - process->start_ns;
  // Until it is reaped, its pid cannot name anybody else's group.
  kill(-process->pid, SIGKILL);
  kill(process->pid, SIGKILL);
  int status = 0;
  struct rusage usage = {0};
  TEMP_FAILURE_RETRY(wait4(process->pid, &status, 0, &usage));
  process->pid = 0;
  process->exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  process->cpu_ns = usage_ns(&usage) + (process->counts_helpers ? reap_helpers() : 0);
  adopt_orphans(process, false);
  process->peak_rss_bytes = (uint64_t)usage.ru_maxrss * KIB;
}

char *bench_log_tail(const struct bench_process *process, char *out, size_t size) {
  off_t end = lseek(process->log_fd, 0, SEEK_CUR);
  ssize_t length = pread(process->log_fd, out, size - 1, MAX(end - (off_t)size + 1, 0));
  out[MAX(length, 0)] = 0;
  for (char *at = out; (at = strchr(at, '\n'));)
    *at = ' ';
  return text_trim(out);
}

static int explain_exit(const struct bench_process *process, struct error *error) {
  char tail[400];
  const char *text = bench_log_tail(process, tail, sizeof tail);
  return ERROR(error, -ECHILD, "%s ended with status %d%s%s", process->name, process->exit_status,
               text[0] ? ": " : "", text);
}

int bench_wait(struct bench *bench, struct bench_process *process, struct error *error) {
  if (process->pid) {
    int result = wait_for(bench, process->pid_fd, -1, -1, error);
    if (result < 0)
      return result;
    reap(process);
  }
  return process->exit_status && !process->may_fail ? explain_exit(process, error) : 0;
}

int bench_start_loaded(struct bench *bench, struct bench_process *process,
                       const char *const *arguments, struct error *error) {
  process->is_held = true;
  int result = bench_start(bench, process, arguments, error);
  if (result < 0 || ptrace(PTRACE_SEIZE, process->pid, NULL, (void *)PTRACE_O_TRACEEXEC) < 0)
    return result;
  bench_release(process);
  siginfo_t change = {0};
  waitid(P_PID, (id_t)process->pid, &change, WEXITED | WSTOPPED | WNOWAIT);
  process->is_traced = change.si_code == CLD_TRAPPED;
  if (process->is_traced)
    return 0;
  reap(process);
  return explain_exit(process, error);
}

int bench_run(struct bench *bench, struct bench_process *process, const char *const *arguments,
              struct error *error) {
  int result = bench_start(bench, process, arguments, error);
  return result < 0 ? result : bench_wait(bench, process, error);
}

int bench_stop(struct bench *bench, struct bench_process *process, int signal,
               struct error *error) {
  if (process->pid) {
    kill(process->pid, signal);
    int result = wait_for(bench, process->pid_fd, -1, LIMIT_BENCH_PATIENCE_MS, error);
    if (result <= 0)
      return result < 0 ? result : ERROR(error, -ETIMEDOUT, "%s does not end", process->name);
  }
  int result = bench_wait(bench, process, error);
  return result == -ECHILD && process->exit_status == 128 + signal ? 0 : result;
}

void bench_process_free(struct bench_process *process) {
  if (!process->is_started)
    return;
  if (process->pid)
    reap(process);
  fd_close(&process->channel_fd);
  fd_close(&process->pid_fd);
  fd_close(&process->gate_fd);
  fd_close(&process->log_fd);
  process->is_started = process->is_traced = false;
}

static int not_ready(struct bench_process *process, bool has_ended, struct error *error) {
  if (!has_ended)
    return ERROR(error, -ETIMEDOUT, "%s does not become ready", process->name);
  reap(process);
  return explain_exit(process, error);
}

int bench_wait_for_log(struct bench *bench, struct bench_process *process, const char *text,
                       struct error *error) {
  for (int waited_ms = 0, ended = 0;; waited_ms += RECHECK_MS) {
    char tail[4096];
    if (strstr(bench_log_tail(process, tail, sizeof tail), text))
      return 0;
    if (ended || waited_ms > LIMIT_BENCH_PATIENCE_MS)
      return not_ready(process, ended, error);
    ended = wait_for(bench, process->pid_fd, -1, RECHECK_MS, error);
    if (ended < 0)
      return ended;
  }
}

int bench_wait_for_channel(struct bench *bench, struct bench_process *process,
                           struct error *error) {
  int ready = wait_for(bench, process->channel_fd, process->pid_fd, LIMIT_BENCH_PATIENCE_MS, error);
  char byte;
  if (ready > 0 && recv(process->channel_fd, &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 1)
    return 0;
  if (ready > 0)
    ready = wait_for(bench, process->pid_fd, -1, LIMIT_BENCH_PATIENCE_MS, error);
  return ready < 0 ? ready : not_ready(process, ready, error);
}

int bench_sleep(struct bench *bench, double seconds, struct error *error) {
  return wait_for(bench, -1, -1, (int)(seconds * 1e3), error);
}

uint64_t bench_cpu_ns(pid_t pid) {
  clockid_t clock;
  return pid && clock_getcpuclockid(pid, &clock) == 0 ? clock_read_ns(clock) : 0;
}

uint64_t bench_status_number(pid_t pid, const char *field) {
  char status[8192], label[64];
  snprintf(label, sizeof label, "\n%s:", field);
  const char *line = file_read_text(status, sizeof status, "/proc/%d/status", pid) > 0
                         ? strstr(status, label)
                         : NULL;
  return line ? strtoull(line + strlen(label), NULL, 10) : 0;
}

pid_t bench_last_thread(pid_t pid) {
  char path[32];
  snprintf(path, sizeof path, "/proc/%d/task", pid);
  DIR *folder = opendir(path);
  for (const struct dirent *entry; folder && (entry = readdir(folder));)
    if (entry->d_name[0] != '.')
      pid = (pid_t)strtol(entry->d_name, NULL, 10);
  if (folder)
    closedir(folder);
  return pid;
}

uint64_t bench_ring_bytes(pid_t pid) {
  AUTO_MAPS struct maps maps;
  maps_open(&maps, (uint32_t)pid);
  uint64_t bytes = 0;
  for (struct proc_mapping mapping; maps_next(&maps, &mapping);)
    if (strcmp(mapping.path, "anon_inode:[perf_event]") == 0)
      bytes += mapping.end - mapping.start;
  return bytes;
}

struct fake_topology {
  struct bench_path list;
  const char *const *arguments;
};

static int run_with_fake_cpus(void *context) {
  const struct fake_topology *fake = context;
  if (unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
      mount(fake->list.text, "/sys/devices/system/cpu/online", NULL, MS_BIND, NULL) == 0 &&
      mount(fake->list.text, "/sys/devices/system/cpu/present", NULL, MS_BIND, NULL) == 0)
    execv(fake->arguments[0], (char *const *)fake->arguments);
  dprintf(STDERR_FILENO, "cannot show it other CPUs: %m\n");
  return EXIT_FAILURE;
}

int bench_agent_start(struct bench *bench, struct bench_agent *agent,
                      const char *const *extra_arguments, struct error *error) {
  int length = snprintf(agent->address, sizeof agent->address, "unix:%s/%u", bench->scratch,
                        bench->agent_count++);
  if (length >= (int)sizeof agent->address)
    return ERROR(error, -ENAMETOOLONG, "$TMPDIR is too long to hold a socket");
  const char *arguments[32] = {agent->program ? agent->program : bench->sonded, "--listen",
                               agent->address, "--allow", "debug,execute"};
  for (size_t at = 5; extra_arguments && *extra_arguments && at < ARRAY_SIZE(arguments) - 1; at++)
    arguments[at] = *extra_arguments++;
  struct fake_topology fake = {bench_path(bench, "cpus"), arguments};
  if (agent->fake_cpu_count) {
    AUTO_CLOSE int fd = open(fake.list.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    dprintf(fd, "0-%u\n", agent->fake_cpu_count - 1);
    agent->process.function = run_with_fake_cpus;
    agent->process.context = &fake;
  }
  agent->process.counts_helpers = true;
  int result = bench_start(bench, &agent->process, arguments, error);
  if (result == 0)
    result = bench_wait_for_log(bench, &agent->process, "listening on", error);
  return result < 0 ? result : client_connect(agent->address, NULL, &agent->client, error);
}

void bench_agent_free(struct bench_agent *agent) {
  client_close(agent->client);
  agent->client = NULL;
  if (agent->process.pid && kill(agent->process.pid, SIGTERM) == 0)
    poll(&(struct pollfd){agent->process.pid_fd, POLLIN}, 1, AGENT_EXIT_MS);
  bench_process_free(&agent->process);
}
