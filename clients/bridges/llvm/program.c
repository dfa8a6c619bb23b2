#include "bridges/llvm/program.h"

#include "base/file.h"
#include "base/log.h"
#include "base/text.h"
#include "jit/placement.h"
#include "symbols/demangle.h"
#include <elf.h>
#include <errno.h>
#include <fcntl.h>

void program_free(struct program *program) {
  linker_stop(&program->linker, true);
  bridge_free(&program->bridge);
  buffer_free(&program->functions);
  objects_free(&program->objects);
  free(program->machines);
}

int program_read(struct program *program) {
  program->machines = calloc(program->path_count, sizeof *program->machines);
  if (!program->machines)
    return ERROR(&program->error, -ENOMEM, "out of memory");
  for (size_t i = 0; i < program->path_count; i++) {
    AUTO_CLOSE int fd = open(program->paths[i], O_RDONLY | O_CLOEXEC);
    AUTO_BUFFER struct buffer bytes = {0};
    int result = fd < 0 ? -errno : file_read_all(fd, &bytes, LIMIT_EPC_MESSAGE_BYTES);
    if (result < 0)
      return ERROR(&program->error, result, "cannot read %s: %s", program->paths[i],
                   strerror(-result));
    result = objects_add(&program->objects, bytes.data, bytes.size, &program->error);
    if (result < 0)
      return ERROR(&program->error, result, "cannot link %s: %s", program->paths[i],
                   program->error.message);
    program->machines[i] = program->objects.machine;
  }
  return linker_find(&program->linker, &program->error);
}

static int check_machines(struct program *program) {
  const char *triple = jit_info(program->bridge.jit)->triple;
  uint16_t wanted = text_starts_with(triple, "x86_64")    ? EM_X86_64
                    : text_starts_with(triple, "aarch64") ? EM_AARCH64
                                                          : EM_NONE;
  for (size_t i = 0; i < program->path_count; i++)
    if (wanted && program->machines[i] && program->machines[i] != wanted)
      return ERROR(&program->error, -ENOEXEC, "%s is for another CPU; compile it for %s",
                   program->paths[i], triple);
  return 0;
}

static int code_written(void *context, uint64_t address, const uint8_t *code, size_t size) {
  struct program *program = context;
  placement_find(&program->objects, address, code, size, &program->functions);
  return program->functions.failed ? -ENOMEM : 0;
}

// A mangled name that is cut short could not be read any more.
static const char *name_that_fits(struct objects *objects, const char *name) {
  if (strlen(name) < pb_membersize(sonde_JitNamedRange, name))
    return name;
  AUTO_BUFFER struct buffer plain = {0};
  demangle_symbol(&plain, name, false);
  return (plain.size ? interner_text(&objects->names, buffer_text(&plain)) : NULL) ?: name;
}

static int from_jit(struct program *program, int result) {
  return result < 0 ? ERROR(&program->error, result, "%s", jit_error(program->bridge.jit)) : 0;
}

static int name_functions(struct program *program) {
  const struct placed_function *functions = (const void *)program->functions.data;
  size_t count = program->functions.size / sizeof *functions;
  AUTO_FREE struct jit_name *names = calloc(count + 1, sizeof *names);
  if (!names)
    return ERROR(&program->error, -ENOMEM, "out of memory");
  size_t name_count = 0;
  for (size_t i = 0; i < count; i++)
    if (!functions[i].constructor_rank)
      names[name_count++] = (struct jit_name){functions[i].address, functions[i].size,
                                              name_that_fits(&program->objects, functions[i].name)};
  // Any call makes the executor publish the names. A capture that starts after that holds them
  // even if main exits at once.
  struct jit *jit = program->bridge.jit;
  uint64_t harmless;
  return from_jit(program, jit_name_code(jit, names, name_count)
                           ?: jit_get_symbol_address(jit, "getpid", &harmless)
                           ?: jit_call_void_void(jit, harmless));
}

int program_link(struct program *program, struct jit *jit) {
  program->bridge.jit = jit;
  struct bridge *bridge = &program->bridge;
  int result = check_machines(program)
                   ?: from_jit(program, jit_create_allocator(jit, 0)
                                            ?: jit_reserve_mem(jit, 0, sizeof(uint64_t), 0,
                                                               &bridge->dso_handle));
  for (size_t i = 0; result == 0 && i < program->library_count; i++)
    result = from_jit(program, jit_load_library(bridge->jit, program->libraries[i]));
  if (result < 0 || (result = linker_start(&program->linker, program->paths, program->path_count,
                                           &program->error)) < 0)
    return result;
  bridge->version = program->linker.version;
  bridge->in_fd = program->linker.in_fd;
  bridge->out_fd = program->linker.out_fd;
  bridge->stops_at_main = true;
  bridge->code_written = code_written;
  bridge->context = program;
  result = bridge_serve(bridge);
  linker_stop(&program->linker, bridge->main_address || result < 0);
  if (result < 0)
    return ERROR(&program->error, result, "%s", bridge->error.message);
  if (!bridge->main_address)
    return ERROR(&program->error, -ENOEXEC, "%s could not link the objects", program->linker.path);
  return name_functions(program);
}

static int compare_ranks(const void *left, const void *right) {
  const struct placed_function *a = left, *b = right;
  return (a->constructor_rank > b->constructor_rank) - (a->constructor_rank < b->constructor_rank);
}

// The linker runs constructors only with a runtime library that is not packaged with it.
int program_run(struct program *program, const char *const *arguments, int32_t *value) {
  struct jit *jit = program->bridge.jit;
  struct placed_function *functions = (void *)program->functions.data;
  size_t count = program->functions.size / sizeof *functions, first = count;
  if (count)
    qsort(functions, count, sizeof *functions, compare_ranks);
  while (first && functions[first - 1].constructor_rank)
    first--;
  if (count - first < program->objects.constructor_count)
    log_info("%zu of the static constructors will not run; the linker leaves out an object that "
             "nothing refers to, unless `ld -r` has joined it to the others",
             program->objects.constructor_count - (count - first));
  int result = 0;
  for (size_t i = first; result == 0 && i < count; i++)
    result = jit_call_main(jit, functions[i].address, arguments, value);
  return from_jit(program,
                  result ?: jit_call_main(jit, program->bridge.main_address, arguments, value));
}
