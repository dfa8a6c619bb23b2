#include "backends/sampler/bpf/loader.h"

#include "backends/sampler/bpf/wait_programs.h"
#include "base/bpf_skeleton.h"
#include "base/text.h"
#include "ebpf/system.h"
#include <fcntl.h>
#include <sys/stat.h>

#include "faults.skeleton.inc"
#include "layout.skeleton.inc"
#include "sampler.skeleton.inc"
#include "waits.skeleton.inc"

enum {
  LOG_BYTES = 16 * MIB, // touched only as far as it is used
  LOG_TAIL_BYTES = 240,
};

#define INITIAL_PID_NAMESPACE 0xeffffffcU

static int refuse(struct helper_data *answer, const char *what, int result) {
  helper_fds_close(&answer->fds);
  buffer_printf(&answer->bytes, "%s: %s", what, strerror(-result));
  return result;
}

static int layout_find(struct kernel_layout *layout) {
  struct layout *skeleton = layout__open();
  int result = skeleton ? layout__load(skeleton) : -ENOMEM;
  if (result == 0)
    result = skeleton_run(skeleton->progs.sonde_layout.prog_fd, layout, sizeof *layout);
  layout__destroy(skeleton);
  return result;
}

static bool needs_layout(const struct settings *settings) {
  struct stat namespace;
  return settings->scope == SCOPE_CGROUP || stat("/proc/self/ns/pid", &namespace) < 0 ||
         namespace.st_ino != INITIAL_PID_NAMESPACE;
}

// One of three. The other two have all that the sampler's has.
struct object {
  struct sampler *sampler;
  struct waits *waits;
  struct faults *faults;
  bool resumes_by_kprobe;
};

#define PART(object, name)                                                                         \
  (*((object)->waits    ? &(object)->waits->name                                                   \
     : (object)->faults ? &(object)->faults->name                                                  \
                        : &(object)->sampler->name))
#define MAP(object, name) PART(object, maps.name)
#define PROGRAM_FD(object, name) PART(object, progs.name.prog_fd)

static void object_free(struct object *object) {
  sampler__destroy(object->sampler);
  waits__destroy(object->waits);
  faults__destroy(object->faults);
}

void bpf_retype_for_probes(const char *name, const struct settings *settings) {
  if (settings->probe_attach_type == PROBE_BY_TRACEPOINT)
    bpf_retype_programs_as(name, BPF_PROG_TYPE_TRACEPOINT);
  else if (settings->is_probe)
    bpf_retype_programs(name, settings->probe_attach_type);
}

// `log` may be NULL. The object needs freeing even on failure.
static int sampler_load(const struct settings *settings, char *log, struct object *object) {
  if (settings->is_wall_clock        ? !(object->waits = waits__open())
      : settings->probes_have_faults ? !(object->faults = faults__open())
                                     : !(object->sampler = sampler__open()))
    return -ENOMEM;
  memcpy((void *)&PART(object, rodata->settings), settings, sizeof *settings);
  MAP(object, ring).max_entries = (uint32_t)settings->ring_bytes;
  MAP(object, workspaces).max_entries = settings->workspace_count;
  if (settings->scope == SCOPE_THREADS ||
      (settings->scope == SCOPE_PROCESSES && !settings->inherits))
    MAP(object, threads).max_entries = LIMIT_BPF_PROCESSES;
  if (settings->layout.pid_level)
    MAP(object, exited).max_entries = LIMIT_BPF_PROCESSES;
  if (settings->is_probe)
    MAP(object, notes).max_entries = LIMIT_PROBE_SENDING_THREADS;
  if (log) {
    struct bpf_loader_ctx *context = &PART(object, ctx);
    context->log_level = 1;
    context->log_size = LOG_BYTES;
    context->log_buf = (uintptr_t)log;
  }
  bpf_retype_for_probes("sonde_sample", settings);
  if (object->waits) {
    wait_programs_fill_rules((void *)&object->waits->rodata->frame_rules);
    if ((object->resumes_by_kprobe = !wait_programs_have_tracepoint()))
      bpf_retype_programs_as("sonde_resuming", BPF_PROG_TYPE_KPROBE);
  }
  int result = object->waits    ? waits__load(object->waits)
               : object->faults ? faults__load(object->faults)
                                : sampler__load(object->sampler);
  bpf_retype_programs(NULL, 0);
  return result;
}

// Loads once more, for the last words of the verifier.
static void append_verifier_log(const struct settings *settings, struct buffer *out) {
  AUTO_FREE char *log = calloc(1, LOG_BYTES);
  CLEANUP(object_free) struct object object = {0};
  if (log && sampler_load(settings, log, &object) < 0 && log[0]) {
    char *statistics = strstr(log, "\nprocessed ");
    size_t size = statistics ? (size_t)(statistics - log) : strlen(log);
    log[size] = 0;
    char *tail = log + size - MIN(size, (size_t)LOG_TAIL_BYTES);
    text_make_printable(tail);
    buffer_printf(out, " (...%s)", tail);
  }
}

// Adds a copy, as a skeleton closes its own.
static void hand_over(struct helper_fds *fds, int fd) {
  helper_fds_add(fds, fcntl(fd, F_DUPFD_CLOEXEC, 0));
}

static int attach(const char *tracepoint, int program_fd, struct helper_data *answer) {
  int fd = bpf_system_attach_raw(tracepoint, program_fd);
  return fd < 0 ? fd : helper_fds_add(&answer->fds, fd);
}

static int waits_attach(const struct object *object, struct helper_data *answer) {
  int resuming_fd = object->waits->progs.sonde_resuming.prog_fd;
  int fd = object->resumes_by_kprobe ? wait_programs_attach_kprobe(resuming_fd)
                                     : bpf_system_attach_raw("sched_exit_tp", resuming_fd);
  int result = fd < 0 ? fd : helper_fds_add(&answer->fds, fd);
  result = result ?: attach("sched_waking", object->waits->progs.sonde_waking.prog_fd, answer);
  return result ?: attach("sched_switch", object->waits->progs.sonde_switch.prog_fd, answer);
}

// In this order no process can be added and never removed.
static int sampler_attach(const struct object *object, const struct settings *settings,
                          struct helper_data *answer) {
  int result = attach("sched_process_free", PROGRAM_FD(object, sonde_free), answer);
  result = result ?: attach("sched_process_exit", PROGRAM_FD(object, sonde_exit), answer);
  result = result ?: attach("ma_write", PROGRAM_FD(object, sonde_mapping), answer);
  result = result ?: attach("sched_wakeup_new", PROGRAM_FD(object, sonde_fork), answer);
  if (result == 0 && (settings->is_wall_clock || settings->is_probe))
    result = attach("task_rename", PROGRAM_FD(object, sonde_rename), answer);
  return result == 0 && object->waits ? waits_attach(object, answer) : result;
}

static void sampler_hand_over(const struct object *object, struct helper_fds *fds) {
  hand_over(fds, MAP(object, workspaces).map_fd);
  hand_over(fds, MAP(object, to_runtimes).map_fd);
  hand_over(fds, PROGRAM_FD(object, sonde_sample));
  hand_over(fds, MAP(object, ring).map_fd);
  hand_over(fds, MAP(object, bss).map_fd);
  hand_over(fds, MAP(object, processes).map_fd);
  hand_over(fds, MAP(object, threads).map_fd);
  hand_over(fds, MAP(object, plans).map_fd);
  hand_over(fds, MAP(object, notes).map_fd);
  hand_over(fds, PROGRAM_FD(object, sonde_mapping));
  hand_over(fds, PROGRAM_FD(object, sonde_exit));
  if (object->faults) {
    hand_over(fds, object->faults->maps.from_fault.map_fd);
    hand_over(fds, object->faults->progs.sonde_fault.prog_fd);
  }
  if (!object->waits)
    return;
  hand_over(fds, object->waits->maps.scheduled.map_fd);
  hand_over(fds, object->waits->maps.from_waking.map_fd);
  hand_over(fds, object->waits->progs.sonde_waking.prog_fd);
  hand_over(fds, object->waits->maps.from_resuming.map_fd);
  hand_over(fds, object->waits->progs.sonde_resuming.prog_fd);
}

int bpf_load_sampler(struct helper_data *request, struct helper_data *answer) {
  struct bpf_load_request *wanted = (struct bpf_load_request *)request->bytes.data;
  struct settings *settings = &wanted->settings;
  CLEANUP(object_free) struct object object = {0};
  int result = needs_layout(settings) ? layout_find(&settings->layout) : 0;
  if (result == 0)
    result = sampler_load(settings, NULL, &object);
  if (result < 0) {
    refuse(answer, "the kernel refused its programs", result);
    if (wanted->wants_verifier_log)
      append_verifier_log(settings, &answer->bytes);
    return result;
  }
  sampler_hand_over(&object, &answer->fds);
  result = sampler_attach(&object, settings, answer);
  return result < 0 ? refuse(answer, "the kernel refused one of its tracepoints", result) : 0;
}

// The workspaces, and then for each program that jumps to a runtime's, its jumps and itself.
void bpf_runtime_fds(const struct helper_fds *sampler, const struct settings *settings,
                     struct helper_fds *copies) {
  for (size_t i = BPF_FD_WORKSPACES; i <= BPF_FD_PROGRAM; i++)
    hand_over(copies, sampler->all[i]);
  for (size_t i = BPF_FD_FROM_WAKING; settings->is_wall_clock && i <= BPF_FD_RESUMING_PROGRAM; i++)
    hand_over(copies, sampler->all[i]);
  for (size_t i = BPF_FD_FROM_FAULT; settings->probes_have_faults && i <= BPF_FD_FAULT_PROGRAM; i++)
    hand_over(copies, sampler->all[i]);
}
