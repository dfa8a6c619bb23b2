#include "bridges/llvm/program.h"

#include "base/file.h"
#include "base/log.h"
#include "bridges/llvm/cpu.h"
#include "jit/placement.h"
#include "jit/small_got.h"
#include "symbols/demangle.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

struct program_input {
  uint16_t machine;
  const char *advice; // for when the link fails, or NULL
  int copy_fd;        // what the linker is to read instead, or 0
  char copy_path[32];
};

void program_free(struct program *program) {
  linker_stop(&program->linker, true);
  bridge_free(&program->bridge);
  buffer_free(&program->functions);
  buffer_free(&program->constructors.found);
  objects_free(&program->objects);
  for (size_t i = 0; program->inputs && i < program->path_count; i++)
    if (program->inputs[i].copy_fd > 0)
      close(program->inputs[i].copy_fd);
  free(program->inputs);
}

// The linker gets a copy if the object has to be changed, or came from a pipe that is now empty.
static int input_prepare(struct program_input *input, struct buffer *bytes, bool is_pipe,
                         struct constructors *constructors) {
  int marked = constructors_mark(constructors, bytes), extended = small_got_add(bytes);
  if (marked < 0 || extended < 0 || (!marked && !extended && !is_pipe))
    return MIN(marked, extended);
  AUTO_CLOSE int fd = memfd_create("object", MFD_CLOEXEC);
  // The linker inherits this one.
  if (fd < 0 || (input->copy_fd = fcntl(fd, F_DUPFD, STDERR_FILENO + 1)) < 0)
    return -errno;
  snprintf(input->copy_path, sizeof input->copy_path, "/proc/self/fd/%d", input->copy_fd);
  return file_write_all(fd, bytes->data, bytes->size);
}

int program_read(struct program *program) {
  struct error *error = &program->error;
  program->inputs = calloc(program->path_count, sizeof *program->inputs);
  if (!program->inputs)
    return ERROR(error, -ENOMEM, "out of memory");
  for (size_t i = 0; i < program->path_count; i++) {
    const char *path = program->paths[i];
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    AUTO_BUFFER struct buffer bytes = {0};
    int result = fd < 0 ? -errno : file_read_all(fd, &bytes, LIMIT_EPC_MESSAGE_BYTES);
    if (result == 0)
      result = input_prepare(&program->inputs[i], &bytes, lseek(fd, 0, SEEK_CUR) < 0,
                             &program->constructors);
    if (result < 0)
      return ERROR(error, result, "cannot read %s: %s", path, strerror(-result));
    result = objects_add(&program->objects, bytes.data, bytes.size, error);
    if (result < 0)
      return ERROR(error, result, "cannot link %s: %s", path, error->message);
    // The linker accepts them, and gives code that reads the wrong memory.
    if (program->objects.tls_name)
      return ERROR(error, -ENOTSUP,
                   "cannot link %s: llvm-jitlink cannot place the thread-local variable '%s'; use "
                   "pthread_getspecific, or build that part as a shared library for -l",
                   path, program->objects.tls_name);
    program->inputs[i].machine = program->objects.machine;
    program->inputs[i].advice = program->objects.lacks_machine_code ? "without -flto"
                                : program->objects.needs_pic        ? "with -fPIC"
                                                                    : NULL;
  }
  return linker_find(&program->linker, error);
}

static int program_start_linker(struct program *program) {
  AUTO_FREE char **paths = calloc(program->path_count, sizeof(char *));
  if (!paths)
    return ERROR(&program->error, -ENOMEM, "out of memory");
  for (size_t i = 0; i < program->path_count; i++)
    paths[i] = program->inputs[i].copy_fd ? program->inputs[i].copy_path : program->paths[i];
  return linker_start(&program->linker, paths, program->path_count, &program->error);
}

static int check_machines(struct program *program) {
  const char *triple = jit_info(program->bridge.jit)->triple;
  const struct cpu *wanted = cpu_of_triple(triple);
  for (size_t i = 0; wanted && i < program->path_count; i++) {
    uint16_t machine = program->inputs[i].machine;
    const struct cpu *found = cpu_of_machine(machine);
    if (machine && found != wanted)
      return ERROR(&program->error, -ENOEXEC,
                   "%s is for %s, and the agent's machine is %s; compile it for %s",
                   program->paths[i], found ? found->name : "another CPU", wanted->name, triple);
  }
  return 0;
}

static int segment_written(void *context, uint64_t address, const uint8_t *bytes, size_t size,
                           bool is_code) {
  struct program *program = context;
  if (is_code)
    placement_find(&program->objects, address, bytes, size, &program->functions);
  else
    constructors_find(&program->constructors, bytes, size);
  return program->functions.failed || program->constructors.found.failed ? -ENOMEM : 0;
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
  return result < 0 ? ERROR(&program->error, result, "%s", sonde_jit_error(program->bridge.jit))
                    : 0;
}

static int name_functions(struct program *program) {
  const struct placed_function *functions = (const void *)program->functions.data;
  size_t count = program->functions.size / sizeof *functions;
  AUTO_FREE struct sonde_jit_name *names = calloc(count + 1, sizeof *names);
  if (!names)
    return ERROR(&program->error, -ENOMEM, "out of memory");
  for (size_t i = 0; i < count; i++)
    names[i] = (struct sonde_jit_name){functions[i].address, functions[i].size,
                                       name_that_fits(&program->objects, functions[i].name)};
  // Any call makes the executor publish the names. A capture that starts after that holds them
  // even if main exits at once.
  struct sonde_jit *jit = program->bridge.jit;
  uint64_t harmless;
  return from_jit(program, sonde_jit_name_code(jit, names, count)
                           ?: sonde_jit_get_symbol_address(jit, "getpid", &harmless)
                           ?: sonde_jit_call_void_void(jit, harmless));
}

static int library_load(struct program *program, const char *name) {
  int result = from_jit(program, sonde_jit_load_library(program->bridge.jit, name));
  if (result < 0 && !strpbrk(name, "./"))
    return ERROR(&program->error, result, "%s; -l takes a file's whole name, such as libz.so.1",
                 program->error.message);
  return result;
}

static int link_failed(struct program *program) {
  for (size_t i = 0; i < program->path_count; i++)
    if (program->inputs[i].advice)
      return ERROR(&program->error, -ENOEXEC, "%s could not link the objects; compile %s %s",
                   program->linker.path, program->paths[i], program->inputs[i].advice);
  return ERROR(&program->error, -ENOEXEC, "%s could not link the objects", program->linker.path);
}

int program_link(struct program *program, struct sonde_jit *jit) {
  program->bridge.jit = jit;
  struct bridge *bridge = &program->bridge;
  int result = check_machines(program)
                   ?: from_jit(program, sonde_jit_create_allocator(jit, 0)
                                            ?: sonde_jit_reserve_mem(jit, 0, sizeof(uint64_t), 0,
                                                                     &bridge->dso_handle));
  for (size_t i = 0; result == 0 && i < program->library_count; i++)
    result = library_load(program, program->libraries[i]);
  if (result < 0 || (result = program_start_linker(program)) < 0)
    return result;
  bridge->version = program->linker.version;
  bridge->in_fd = program->linker.in_fd;
  bridge->out_fd = program->linker.out_fd;
  bridge->stops_at_main = true;
  bridge->segment_written = segment_written;
  bridge->context = program;
  result = bridge_serve(bridge);
  linker_stop(&program->linker, bridge->main_address || result < 0);
  if (result < 0)
    return ERROR(&program->error, result, "%s", bridge->error.message);
  return bridge->main_address ? name_functions(program) : link_failed(program);
}

static void warn_of_lost_constructors(const struct program *program, size_t found) {
  if (found < program->constructors.count)
    log_info("%zu of the static constructors will not run, as the linker leaves out an object that "
             "nothing refers to; join the objects with `ld -r`",
             program->constructors.count - found);
  const struct placed_function *functions = (const void *)program->functions.data;
  for (size_t i = 0; i < program->functions.size / sizeof *functions; i++) {
    if (functions[i].piece->needs_constructors) {
      log_info("static constructors in archives will not run, such as those next to %s; link that "
               "object by itself",
               functions[i].name);
      return;
    }
  }
}

int program_run(struct program *program, const char *const *arguments, int32_t *value) {
  struct sonde_jit *jit = program->bridge.jit;
  size_t count;
  const struct constructor *constructors = constructors_sorted(&program->constructors, &count);
  warn_of_lost_constructors(program, count);
  int result = 0;
  for (size_t i = 0; result == 0 && i < count; i++)
    result = sonde_jit_call_main(jit, constructors[i].address, arguments, value);
  return from_jit(
      program, result ?: sonde_jit_call_main(jit, program->bridge.main_address, arguments, value));
}
