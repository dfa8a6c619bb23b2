#include "backends/perftool/system.h"

#include "backends/perftool/command_line.h"
#include "base/sibling.h"
#include "base/text.h"
#include "process/confine.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/perf_event.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>

// Limit: perf's heap. Past it: its allocations fail.
#define LIMIT_PERF_MEMORY_MIB 4096U

enum {
  OUTPUT_PIPE_BYTES = 256 * KIB
};

// Events and their rings; other users' maps; their files, and tracefs; kernel addresses.
static const uint64_t needed_capabilities =
    CONFINE_CAPABILITY(CAP_PERFMON) | CONFINE_CAPABILITY(CAP_IPC_LOCK) |
    CONFINE_CAPABILITY(CAP_SYS_PTRACE) | CONFINE_CAPABILITY(CAP_DAC_READ_SEARCH) |
    CONFINE_CAPABILITY(CAP_SYSLOG);

// What those capabilities would otherwise allow.
static const int unneeded_numbers[] = {
    SYS_ptrace,
    SYS_process_vm_readv,
    SYS_process_vm_writev,
    SYS_pidfd_getfd,
    SYS_open_by_handle_at,
    SYS_syslog,
    SYS_bpf,
    SYS_mount,
    SYS_umount2,
    SYS_fsopen,
    SYS_setns,
    SYS_unshare,
};

static int drop_privileges(void) {
  uint64_t keep = needed_capabilities;
  // Above 2, the kernels of Debian and Ubuntu do not accept CAP_PERFMON.
  if (!proc_has_capability(CAP_PERFMON) || proc_sysctl("kernel/perf_event_paranoid", 2) > 2)
    keep |= CONFINE_CAPABILITY(CAP_SYS_ADMIN);
  // Root with no capabilities can still write most of the system's files. Another user will do only
  // if it can see the targets, and the agent can still signal it.
  static const unsigned to_change_user[] = {CAP_SETUID, CAP_SETGID, CAP_KILL, CAP_SYS_PTRACE,
                                            CAP_DAC_READ_SEARCH};
  bool can_change_user = true;
  for (size_t i = 0; i < ARRAY_SIZE(to_change_user); i++)
    can_change_user &= proc_has_capability(to_change_user[i]);
  // That still fails in a user namespace that has no such user.
  if (can_change_user && confine_user(CONFINE_NOBODY, CONFINE_NOBODY, keep) == 0)
    return 0;
  return confine_capabilities(keep);
}

static int confine_perf(void *context UNUSED) {
  // perf tries some event names as relative paths, and nobody can put a file here.
  if (chdir("/proc") < 0)
    return -errno;
  // It needs a descriptor for each event, thread and CPU.
  struct rlimit files;
  if (getrlimit(RLIMIT_NOFILE, &files) == 0)
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
  int result;
  if ((result = confine_limit(RLIMIT_CORE, 0)) < 0 ||
      (result = confine_limit(RLIMIT_DATA, (rlim_t)LIMIT_PERF_MEMORY_MIB * MIB)) < 0 ||
      (result = drop_privileges()) < 0 || (result = confine_refuse(&confine_network_calls)) < 0 ||
      (result = confine_refuse(&confine_io_uring_calls)) < 0)
    return result;
  return confine_refuse(&(struct confine_calls)CONFINE_CALLS(unneeded_numbers));
}

// perf would mount tracefs itself, for the whole machine, if it were not confined. Should this
// fail, perf says what is missing.
static int confine_perf_with_tracefs(void *context) {
  if (access("/sys/kernel/tracing/events", F_OK) < 0 && unshare(CLONE_NEWNS) == 0 &&
      mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) == 0)
    mount("tracefs", "/sys/kernel/tracing", "tracefs", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL);
  return confine_perf(context);
}

static int pipes_open(struct perf_child *perf, int *theirs, bool with_output) {
  int result = with_output ? spawn_pipe(&perf->output_fd, &theirs[PERF_FD_OUTPUT], false) : 0;
  if (result < 0 || (result = spawn_pipe(&perf->errors_fd, &theirs[PERF_FD_ERRORS], false)) < 0 ||
      (result = spawn_pipe(&perf->control_fd, &theirs[PERF_FD_CONTROL], true)) < 0 ||
      (result = spawn_pipe(&perf->acknowledge_fd, &theirs[PERF_FD_ACKNOWLEDGE], false)) < 0)
    return result;
  if (with_output)
    fcntl(perf->output_fd, F_SETPIPE_SZ, OUTPUT_PIPE_BYTES);
  // perf answers from its main loop, which it enters with its events open and enabled.
  return write(perf->control_fd, "ping\n", strlen("ping\n")) < 0 ? -errno : 0;
}

int perf_child_start(const struct buffer *arguments, int output_fd, bool needs_tracefs,
                     reaper_handler *status_changed, void *context, struct perf_child *perf) {
  // No configuration file, pager, debuginfod server or library path comes from the agent's own.
  static const char *const environment[] = {
      "PATH=/usr/sbin:/usr/bin:/sbin:/bin",
      "LC_ALL=C",
      "HOME=/nonexistent",
      "PERF_CONFIG=/dev/null",
      NULL,
  };
  AUTO_FREE char **words =
      arguments->failed ? NULL : spawn_split_arguments(arguments->data, arguments->size);
  if (!words)
    return -ENOMEM;
  int theirs[PERF_FD_COUNT] = {-1, output_fd, -1, -1, -1};
  int result = pipes_open(perf, theirs, output_fd < 0);
  if (result == 0)
    result = spawn_child(
        &(struct spawn_options){.arguments = words,
                                .fds = theirs,
                                .fd_count = PERF_FD_COUNT,
                                .status_changed = status_changed,
                                .context = context,
                                .prepare = needs_tracefs ? confine_perf_with_tracefs : confine_perf,
                                .environment = (char *const *)environment},
        &perf->child);
  for (size_t i = 0; i < PERF_FD_COUNT; i++)
    if (theirs[i] != output_fd)
      fd_close(&theirs[i]);
  return result;
}

void perf_child_close(struct perf_child *perf) {
  fd_close(&perf->child.gate_fd);
  fd_close(&perf->output_fd);
  fd_close(&perf->errors_fd);
  fd_close(&perf->acknowledge_fd);
  fd_close(&perf->control_fd);
}

ssize_t perf_pipe_read(int fd, void *out, size_t size) {
  ssize_t got = read(fd, out, size);
  return got >= 0 ? got : errno == EAGAIN ? -EAGAIN : 0;
}

int perf_descriptor_check(int fd, struct error *error) {
  if (fd < 0)
    return ERROR(error, -EINVAL,
                 "no descriptor came with the call; one can be passed only over a Unix socket");
  int flags = fcntl(fd, F_GETFL);
  if (flags < 0 || (flags & O_ACCMODE) == O_RDONLY)
    return ERROR(error, -EINVAL, "the passed descriptor is not open for writing");
  if (flags & O_NONBLOCK)
    return ERROR(error, -EINVAL, "the passed descriptor is non-blocking, and perf would not wait");
  return 0;
}

int perf_cgroup_name(int cgroup_fd, char *out, size_t out_size, struct error *error) {
  char link[32], path[PATH_MAX] = "", above[PATH_MAX];
  snprintf(link, sizeof link, "/proc/self/fd/%d", cgroup_fd);
  struct stat cgroup, folder;
  if (readlink(link, path, sizeof path - 1) < 0 || fstat(cgroup_fd, &cgroup) < 0)
    return ERROR(error, -errno, "cannot find the cgroup's path: %m");
  TEXT_COPY(above, path);
  size_t mount_length = strlen(path);
  for (char *slash; (slash = strrchr(above, '/'));) {
    *slash = 0;
    if (stat(above, &folder) < 0 || folder.st_dev != cgroup.st_dev)
      break;
    mount_length = strlen(above);
  }
  text_copy(out, out_size, path[mount_length] ? path + mount_length + 1 : "/");
  if (strchr(out, ','))
    return ERROR(error, -EINVAL, "perf cannot take a cgroup with a comma in its path");
  return 0;
}

void perf_memory_release(uint8_t *start, const uint8_t *end) {
  uintptr_t page = (uintptr_t)getpagesize();
  start += -(uintptr_t)start % page;
  end -= (uintptr_t)end % page;
  if (start < end)
    madvise(start, (size_t)(end - start), MADV_DONTNEED);
}

int perf_random(void *out, size_t size) {
  return getrandom(out, size, GRND_NONBLOCK) == (ssize_t)size ? 0 : -EAGAIN;
}

bool perf_pmu_exists(const char *name) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "/sys/bus/event_source/devices/%s/type", name);
  return access(path, F_OK) == 0;
}

// Capabilities would not tell: those of a user namespace do not count.
bool perf_may_sample_kernel(void) {
  struct perf_event_attr dummy = {.type = PERF_TYPE_SOFTWARE,
                                  .size = sizeof dummy,
                                  .config = PERF_COUNT_SW_DUMMY,
                                  .disabled = 1};
  AUTO_CLOSE int fd = (int)syscall(SYS_perf_event_open, &dummy, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
  return fd >= 0 || errno != EACCES;
}

bool perf_is_installed(void) {
  return program_is_installed("perf");
}
