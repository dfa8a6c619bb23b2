// Loads the program for one kind of runtime, and links it to the sampling program.
#include "backends/sampler/bpf/loader.h"

#include "base/bpf_skeleton.h"
#include "ebpf/system.h"
#include "runtimes/plan.h"

#include "php.skeleton.inc"
#include "python.skeleton.inc"
#include "ruby.skeleton.inc"
#include "v8.skeleton.inc"

// The descriptors of a loaded skeleton.
struct program {
  int memo, to_sampler, workspaces, entry;
};

// The skeletons differ only in their code. What a failed one has loaded is closed.
#define DEFINE_LOADER(name)                                                                        \
  static int load_##name(struct program *program) {                                                \
    struct name *skeleton = name##__open();                                                        \
    int result = skeleton ? name##__load(skeleton) : -ENOMEM;                                      \
    if (result == 0) {                                                                             \
      *program = (struct program){skeleton->maps.memo.map_fd, skeleton->maps.to_sampler.map_fd,    \
                                  skeleton->maps.workspaces.map_fd,                                \
                                  skeleton->progs.sonde_runtimes.prog_fd};                         \
      memset(skeleton, 0, sizeof *skeleton);                                                       \
    }                                                                                              \
    name##__destroy(skeleton);                                                                     \
    return result;                                                                                 \
  }

DEFINE_LOADER(php)
DEFINE_LOADER(python)
DEFINE_LOADER(ruby)
DEFINE_LOADER(v8)

static int (*const loaders[RUNTIME_KIND_COUNT])(struct program *) = {
    [RUNTIME_PHP] = load_php,
    [RUNTIME_PYTHON] = load_python,
    [RUNTIME_RUBY] = load_ruby,
    [RUNTIME_V8] = load_v8,
};

static int link_program(const struct program *program, uint32_t kind, const int *sampler) {
  int result = bpf_system_update(program->workspaces, 0, &sampler[BPF_FD_WORKSPACES], BPF_ANY);
  if (result == 0)
    result = bpf_system_update(program->to_sampler, 0, &sampler[BPF_FD_PROGRAM], BPF_ANY);
  if (result == 0)
    result = bpf_system_update(sampler[BPF_FD_TO_RUNTIMES], kind, &program->entry, BPF_ANY);
  return result;
}

int bpf_load_runtimes(struct helper_data *request, struct helper_data *answer) {
  const struct bpf_runtime_request *wanted = (const void *)request->bytes.data;
  struct program program;
  bpf_retype_programs(wanted->settings.is_probe ? "sonde_runtimes" : NULL,
                      wanted->settings.probe_attach_type);
  int result = loaders[wanted->kind] ? loaders[wanted->kind](&program) : -EINVAL;
  bpf_retype_programs(NULL, 0);
  if (result == 0) {
    result = link_program(&program, wanted->kind, request->fds.all);
    helper_fds_add(&answer->fds, program.memo);
    // The kernel empties a map of programs when its last descriptor is closed.
    helper_fds_add(&answer->fds, program.to_sampler);
    close(program.workspaces);
    close(program.entry);
  }
  if (result < 0) {
    helper_fds_close(&answer->fds);
    buffer_printf(&answer->bytes, "the kernel refused the program for runtimes: %s",
                  strerror(-result));
  }
  return result;
}
