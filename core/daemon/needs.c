#include "daemon/needs.h"

#include "backends/probe/probe.h"
#include "base/text.h"
#include "process/confine.h"
#include "process/procfs.h"
#include "sonde/backend.h"
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <string.h>

#define CAN(name) CONFINE_CAPABILITY(CAP_##name)
// Other users' maps and memory, their files, and the files that they have since deleted.
#define TO_READ_TARGETS (CAN(SYS_PTRACE) | CAN(DAC_READ_SEARCH) | CAN(CHECKPOINT_RESTORE))
// Events on anything, their rings, and the addresses in /proc/kallsyms.
#define TO_SAMPLE (CAN(PERFMON) | CAN(IPC_LOCK) | CAN(SYSLOG))
// Running a child as another user with an empty bounding set, and ending it.
#define TO_CONFINE (CAN(SETUID) | CAN(SETGID) | CAN(SETPCAP) | CAN(KILL) | CAN(DAC_READ_SEARCH))

#define TRACE_INSTANCES "/sys/kernel/tracing/instances"

static const struct {
  uint32_t right; // without which no session can use it
  uint64_t capabilities;
} backends[BACKEND_COUNT] = {
    // A command expects the agent's privileges.
    [BACKEND_LAUNCHER] = {SONDE_RIGHT_EXECUTE, NEEDS_EVERYTHING},
    [BACKEND_SAMPLER] = {SONDE_RIGHT_PROFILE, TO_READ_TARGETS | TO_SAMPLE | CAN(BPF)},
    [BACKEND_INTERRUPTER] = {SONDE_RIGHT_DEBUG, TO_READ_TARGETS},
    [BACKEND_PERFTOOL] = {SONDE_RIGHT_PROFILE, CAN(SYS_PTRACE) | TO_SAMPLE | TO_CONFINE},
    [BACKEND_TRACE] = {SONDE_RIGHT_TRACE, CAN(DAC_READ_SEARCH) | CAN(SYSLOG)},
    [BACKEND_GATOR] = {SONDE_RIGHT_TRACE, 0},
    // Only its owner may write /proc/PID/mem.
    [BACKEND_DEBUG] = {SONDE_RIGHT_DEBUG, TO_READ_TARGETS | CAN(KILL) | CAN(DAC_OVERRIDE)},
    [BACKEND_JIT] = {SONDE_RIGHT_EXECUTE, TO_CONFINE},
    [BACKEND_RECORDER] = {SONDE_RIGHT_PROFILE, TO_READ_TARGETS | TO_SAMPLE | CAN(BPF)},
    [BACKEND_PROBE] = {SONDE_RIGHT_PROBE | SONDE_RIGHT_DEBUG,
                       TO_READ_TARGETS | TO_SAMPLE | CAN(BPF)},
};

static bool is_granted(const struct agent_options *options, uint32_t right) {
  return options->stdio || (options->rights & right);
}

static bool is_usable(const struct agent_options *options, enum backend_id id) {
  return !(options->disabled_backends & 1U << id) && is_granted(options, backends[id].right);
}

static bool proc_hides_processes(void) {
  FILE *mounts = setmntent("/proc/self/mounts", "r");
  if (!mounts)
    return false;
  bool hides = false;
  for (const struct mntent *mount; (mount = getmntent(mounts));)
    if (strcmp(mount->mnt_dir, "/proc") == 0)
      hides = hasmntopt(mount, "hidepid");
  endmntent(mounts);
  return hides;
}

// With `execute`, a request can name the driver's folder.
static bool may_meet_gator(const struct agent_options *options) {
  return is_usable(options, BACKEND_GATOR) &&
         (is_granted(options, SONDE_RIGHT_EXECUTE) || getenv("SONDE_GATOR_ROOT") ||
          access("/dev/gator", F_OK) == 0);
}

static bool needs_administration(const struct agent_options *options, uint64_t others) {
  // Above 2, the kernels of Debian and Ubuntu do not accept CAP_PERFMON.
  if ((others & CAN(PERFMON)) &&
      (!proc_has_capability(CAP_PERFMON) || proc_sysctl("kernel/perf_event_paranoid", 2) > 2))
    return true;
  if ((others & CAN(CHECKPOINT_RESTORE)) && !proc_has_capability(CAP_CHECKPOINT_RESTORE))
    return true;
  if (is_usable(options, BACKEND_PROBE) && probe_backend_needs_administration())
    return true;
  // Each of these would have to mount a tracefs of its own.
  if (is_usable(options, BACKEND_PERFTOOL) && access(TRACE_INSTANCES, F_OK) < 0)
    return true;
  return is_usable(options, BACKEND_TRACE) &&
         faccessat(AT_FDCWD, TRACE_INSTANCES, W_OK, AT_EACCESS) < 0;
}

uint64_t needs_of_backends(const struct agent_options *options) {
  // Nothing says what a plug-in needs, and the debugger too launches commands.
  if (options->module_count ||
      (is_usable(options, BACKEND_DEBUG) && is_granted(options, SONDE_RIGHT_EXECUTE)))
    return NEEDS_EVERYTHING;
  uint64_t needs = proc_hides_processes() ? CAN(SYS_PTRACE) : 0;
  for (enum backend_id id = 0; id < BACKEND_COUNT; id++)
    if (is_usable(options, id))
      needs |= backends[id].capabilities;
  // The driver asks for the first. Its folder may be another user's, or in /proc/PID/root.
  if (may_meet_gator(options))
    needs |= CAN(SYS_ADMIN) | CAN(DAC_OVERRIDE) | CAN(SYS_PTRACE);
  if (needs_administration(options, needs))
    needs |= CAN(SYS_ADMIN);
  // The files of a tracefs that it mounts are root's.
  if (is_usable(options, BACKEND_TRACE) && geteuid() != 0 && (needs & CAN(SYS_ADMIN)))
    needs |= CAN(DAC_OVERRIDE);
  return needs;
}

// A folder that is not there will be made in the nearest one that is.
static bool is_barred(const char *folder) {
  char copy[PATH_MAX], *path = copy;
  TEXT_COPY(copy, folder);
  while (faccessat(AT_FDCWD, path, W_OK | X_OK, AT_EACCESS) < 0) {
    if (errno != ENOENT || strcmp(path, ".") == 0)
      return errno == EACCES;
    path = dirname(path);
  }
  return false;
}

bool needs_to_override_modes(const struct agent_options *options) {
  for (size_t i = 0; i < options->address_count; i++) {
    struct sockaddr_un copy = options->addresses[i].unix_socket;
    if (options->addresses[i].kind == ADDRESS_UNIX && is_barred(dirname(copy.sun_path)))
      return true;
  }
  if (is_usable(options, BACKEND_RECORDER) && options->state_folder &&
      is_barred(options->state_folder))
    return true;
  return is_usable(options, BACKEND_TRACE) &&
         faccessat(AT_FDCWD, TRACE_INSTANCES, W_OK | X_OK, AT_EACCESS) < 0 && errno == EACCES;
}
