// Loads the program for one kind of runtime, and links it to the sampling program.
#include "backends/sampler/bpf/loader.h"

#include "backends/sampler/bpf/programs/wait_records.h"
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
  static int load_##name(struct program *program, uint64_t owner_mark) {                           \
    struct name *skeleton = name##__open();                                                        \
    if (skeleton)                                                                                  \
      memcpy((void *)&skeleton->rodata->owner_mark, &owner_mark, sizeof owner_mark);               \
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

static int (*const loaders[RUNTIME_KIND_COUNT])(struct program *, uint64_t) = {
    [RUNTIME_PHP] = load_php,
    [RUNTIME_PYTHON] = load_python,
    [RUNTIME_RUBY] = load_ruby,
    [RUNTIME_V8] = load_v8,
};

// A program can jump only to one of its own type, and this one must jump back to it. So each
// caller, given as its table of jumps and itself, gets its own.
static int load_for(const struct bpf_runtime_request *wanted, int workspaces_fd,
                    const int caller[2], bool is_for_sampler, struct helper_fds *kept) {
  struct program program;
  bpf_retype_for_probes("sonde_runtimes", &wanted->settings);
  bool is_for_waits = !is_for_sampler && wanted->settings.is_wall_clock;
  if (!is_for_sampler)
    bpf_retype_programs_as("sonde_runtimes", bpf_system_program_type(caller[1]));
  int result = loaders[wanted->kind]
                   ? loaders[wanted->kind](&program, is_for_waits ? WAIT_OWNER_MARK : 0)
                   : -EINVAL;
  bpf_retype_programs(NULL, 0);
  if (result < 0)
    return result;
  result = bpf_system_update(program.workspaces, 0, &workspaces_fd, BPF_ANY);
  if (result == 0)
    result = bpf_system_update(program.to_sampler, 0, &caller[1], BPF_ANY);
  if (result == 0)
    result = bpf_system_update(caller[0], wanted->kind, &program.entry, BPF_ANY);
  helper_fds_add(kept, program.memo);
  // The kernel empties a map of programs when its last descriptor is closed.
  helper_fds_add(kept, program.to_sampler);
  close(program.workspaces);
  close(program.entry);
  return result;
}

int bpf_load_runtimes(struct helper_data *request, struct helper_data *answer) {
  const int *fds = request->fds.all;
  int result = 0;
  for (size_t i = 1; result == 0 && i + 1 < request->fds.count; i += 2)
    result = load_for((const void *)request->bytes.data, fds[0], fds + i, i == 1, &answer->fds);
  if (result < 0) {
    helper_fds_close(&answer->fds);
    buffer_printf(&answer->bytes, "the kernel refused the program for runtimes: %s",
                  strerror(-result));
  }
  return result;
}
