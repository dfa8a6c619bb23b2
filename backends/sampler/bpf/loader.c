#include "backends/sampler/bpf/loader.h"

#include "base/bpf_skeleton.h"
#include "base/text.h"
#include "ebpf/system.h"
#include <sys/stat.h>

#include "layout.skeleton.inc"
#include "sampler.skeleton.inc"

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

// `log` may be NULL. Sets `*skeleton` even on failure.
static int sampler_load(const struct settings *settings, char *log, struct sampler **skeleton) {
  struct sampler *loaded = *skeleton = sampler__open();
  if (!loaded)
    return -ENOMEM;
  memcpy((void *)&loaded->rodata->settings, settings, sizeof *settings);
  loaded->maps.ring.max_entries = (uint32_t)settings->ring_bytes;
  loaded->maps.workspaces.max_entries = settings->workspace_count;
  if (settings->scope == SCOPE_THREADS ||
      (settings->scope == SCOPE_PROCESSES && !settings->inherits))
    loaded->maps.threads.max_entries = LIMIT_BPF_PROCESSES;
  if (settings->layout.pid_level)
    loaded->maps.exited.max_entries = LIMIT_BPF_PROCESSES;
  if (settings->is_probe)
    loaded->maps.notes.max_entries = LIMIT_PROBE_SENDING_THREADS;
  if (log) {
    loaded->ctx.log_level = 1;
    loaded->ctx.log_size = LOG_BYTES;
    loaded->ctx.log_buf = (uintptr_t)log;
  }
  bpf_retype_programs(settings->is_probe ? "sonde_sample" : NULL, settings->probe_attach_type);
  int result = sampler__load(loaded);
  bpf_retype_programs(NULL, 0);
  return result;
}

// Loads once more, for the last words of the verifier.
static void append_verifier_log(const struct settings *settings, struct buffer *out) {
  AUTO_FREE char *log = calloc(1, LOG_BYTES);
  struct sampler *skeleton = NULL;
  if (log && sampler_load(settings, log, &skeleton) < 0 && log[0]) {
    char *statistics = strstr(log, "\nprocessed ");
    size_t size = statistics ? (size_t)(statistics - log) : strlen(log);
    log[size] = 0;
    char *tail = log + size - MIN(size, (size_t)LOG_TAIL_BYTES);
    text_make_printable(tail);
    buffer_printf(out, " (...%s)", tail);
  }
  sampler__destroy(skeleton);
}

// Takes the descriptor from a skeleton, in which 0 is none.
static void hand_over(struct helper_data *answer, int *fd) {
  helper_fds_add(&answer->fds, *fd);
  *fd = 0;
}

static int sampler_attach(struct sampler *skeleton, const struct settings *settings,
                          struct helper_data *answer) {
  // In this order no process can be added and never removed.
  static int (*const attach[])(struct sampler *) = {
      sampler__sonde_free__attach,  sampler__sonde_exit__attach,   sampler__sonde_mapping__attach,
      sampler__sonde_fork__attach,  sampler__sonde_rename__attach, sampler__sonde_switch__attach,
      sampler__sonde_wakeup__attach};
  size_t count = settings->is_wall_clock ? 7 : settings->is_probe ? 5 : 4;
  for (size_t i = 0; i < count; i++) {
    int fd = attach[i](skeleton);
    if (fd < 0)
      return -errno;
    helper_fds_add(&answer->fds, fd);
    memset(&skeleton->links, 0, sizeof skeleton->links);
  }
  return 0;
}

int bpf_load_sampler(struct helper_data *request, struct helper_data *answer) {
  struct bpf_load_request *wanted = (struct bpf_load_request *)request->bytes.data;
  struct settings *settings = &wanted->settings;
  struct sampler *skeleton = NULL;
  int result = needs_layout(settings) ? layout_find(&settings->layout) : 0;
  if (result == 0)
    result = sampler_load(settings, NULL, &skeleton);
  if (result < 0) {
    refuse(answer, "the kernel refused its programs", result);
    if (wanted->wants_verifier_log)
      append_verifier_log(settings, &answer->bytes);
  } else {
    hand_over(answer, &skeleton->maps.workspaces.map_fd);
    hand_over(answer, &skeleton->maps.to_runtimes.map_fd);
    hand_over(answer, &skeleton->progs.sonde_sample.prog_fd);
    hand_over(answer, &skeleton->maps.ring.map_fd);
    hand_over(answer, &skeleton->maps.bss.map_fd);
    hand_over(answer, &skeleton->maps.processes.map_fd);
    hand_over(answer, &skeleton->maps.threads.map_fd);
    hand_over(answer, &skeleton->maps.plans.map_fd);
    hand_over(answer, &skeleton->maps.notes.map_fd);
    helper_fds_add(&answer->fds, dup(skeleton->progs.sonde_mapping.prog_fd));
    helper_fds_add(&answer->fds, dup(skeleton->progs.sonde_exit.prog_fd));
    if ((result = sampler_attach(skeleton, settings, answer)) < 0)
      refuse(answer, "the kernel refused one of its tracepoints", result);
  }
  sampler__destroy(skeleton);
  return result;
}
