#include "bench/programs.h"

#include "base/clock.h"
#include "base/file.h"
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <zlib.h>

enum {
  LARGE_BYTES = 100 * 1000 * 1000,
  THREAD_STACK_BYTES = 256 * KIB,
};

static int fail(const char *reason) {
  dprintf(STDERR_FILENO, "%s\n", reason ? reason : "failed");
  return EXIT_FAILURE;
}

static bool announce(void) {
  return write(STDOUT_FILENO, "", 1) == 1;
}

static bool announce_and_wait(void) {
  char go;
  return announce() && read(STDIN_FILENO, &go, 1) == 1;
}

bool large_library_find(struct bench_path *found) {
  glob_t paths = {0};
  glob("/usr/{lib,lib64,lib/" SONDE_ARCHITECTURE "-linux-*}/libLLVM*.so*", GLOB_BRACE, NULL,
       &paths);
  uint64_t largest = 0;
  for (size_t i = 0; i < paths.gl_pathc; i++) {
    uint64_t size = bench_file_size(paths.gl_pathv[i]);
    if (size > largest && realpath(paths.gl_pathv[i], found->text))
      largest = size;
  }
  globfree(&paths);
  return largest >= LARGE_BYTES;
}

int large_library_main(void *path) {
  static const char code[] = "define i64 @sum(i64 %n, i64 %k) {\n"
                             "entry:\n  br label %loop\n"
                             "loop:\n"
                             "  %i = phi i64 [0, %entry], [%next, %loop]\n"
                             "  %s = phi i64 [0, %entry], [%t, %loop]\n"
                             "  %p = mul i64 %i, %k\n  %q = xor i64 %p, %s\n"
                             "  %t = add i64 %q, %i\n  %next = add i64 %i, 1\n"
                             "  %more = icmp ult i64 %next, %n\n"
                             "  br i1 %more, label %loop, label %done\n"
                             "done:\n  ret i64 %t\n}\n"
                             "define i64 @use(i64 %k) {\n"
                             "  %r = call i64 @sum(i64 12, i64 %k)\n  ret i64 %r\n}\n";
  void *library = dlopen(path, RTLD_LAZY);
  if (!library)
    return fail(dlerror());
  // LLVM's C interface, which is stable.
  void *(*context_new)(void) = dlsym(library, "LLVMContextCreate");
  void (*context_free)(void *) = dlsym(library, "LLVMContextDispose");
  void *(*buffer_new)(const char *, size_t, const char *) =
      dlsym(library, "LLVMCreateMemoryBufferWithMemoryRangeCopy");
  int (*parse)(void *, void *, void **, char **) = dlsym(library, "LLVMParseIRInContext");
  void *(*options_new)(void) = dlsym(library, "LLVMCreatePassBuilderOptions");
  void *(*optimize)(void *, const char *, void *, void *) = dlsym(library, "LLVMRunPasses");
  if (!context_new || !context_free || !buffer_new || !parse || !options_new || !optimize)
    return fail("this LLVM is older than version 13");
  void *options = options_new();
  for (bool is_first = true;; is_first = false) {
    void *context = context_new(), *module;
    char *error_text = NULL;
    if (parse(context, buffer_new(code, sizeof code - 1, "code"), &module, &error_text) ||
        optimize(module, "default<O2>", NULL, options) || (is_first && !announce()))
      return fail(error_text);
    context_free(context);
  }
}

typedef uLong checksum(uLong sum, const Bytef *bytes, z_size_t size);

static void compute(checksum *function, uint64_t duration_ns) {
  static const Bytef bytes[64 * KIB];
  for (uint64_t end_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID) + duration_ns;
       clock_read_ns(CLOCK_THREAD_CPUTIME_ID) < end_ns;)
    function(0, bytes, sizeof bytes);
}

static sem_t turn;

// One at a time, so that the agent has a core as it does with any other target.
static void *thread_main(void *parts) {
  sem_wait(&turn);
  compute(adler32_z, ((const struct many_parts *)parts)->each_ns);
  sem_post(&turn);
  return NULL;
}

int many_threads_main(void *parts) {
  unsigned count = ((const struct many_parts *)parts)->count;
  AUTO_FREE pthread_t *threads = calloc(count, sizeof *threads);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
  sem_init(&turn, 0, 0);
  for (unsigned i = 0; i < count; i++)
    if (!threads || pthread_create(&threads[i], &attributes, thread_main, parts))
      return fail("cannot start that many threads");
  if (!announce_and_wait())
    return EXIT_FAILURE;
  sem_post(&turn);
  for (unsigned i = 0; i < count; i++)
    pthread_join(threads[i], NULL);
  return EXIT_SUCCESS;
}

int many_modules_prepare(const struct bench *bench, unsigned count, struct error *error) {
  static const uint8_t note_type_and_name[] = {3, 0, 0, 0, 'G', 'N', 'U', 0};
  Dl_info zlib;
  AUTO_CLOSE int fd =
      dladdr((void *)adler32_z, &zlib) ? open(zlib.dli_fname, O_RDONLY | O_CLOEXEC) : -1;
  AUTO_BUFFER struct buffer image = {0};
  if (fd < 0 || file_read_all(fd, &image, 16 * MIB) < 0 || image.size < 4 * KIB)
    return ERROR(error, -ENOENT, "cannot read zlib's shared library");
  uint8_t *note = memmem(image.data, 2 * KIB, note_type_and_name, sizeof note_type_and_name);
  for (unsigned i = 0; i < count; i++) {
    if (note)
      memcpy(note + sizeof note_type_and_name, &i, sizeof i);
    AUTO_CLOSE int copy = open(bench_path(bench, "module-%u.so", i).text,
                               O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0700);
    int result = copy < 0 ? -errno : file_write_all(copy, image.data, image.size);
    if (result < 0)
      return ERROR(error, result, "cannot write to %s: %s", bench->scratch, strerror(-result));
  }
  return 0;
}

int many_modules_main(void *context) {
  const struct many_parts *parts = context;
  AUTO_FREE checksum **functions = calloc(parts->count, sizeof *functions);
  for (unsigned i = 0; i < parts->count; i++) {
    // This function calls no other, which would be looked up in the first zlib.
    void *library = dlopen(bench_path(parts->bench, "module-%u.so", i).text, RTLD_NOW);
    if (!functions || !library || !(functions[i] = dlsym(library, "adler32_z")))
      return fail(dlerror());
  }
  if (!announce_and_wait())
    return EXIT_FAILURE;
  for (unsigned i = 0; i < parts->count; i++)
    compute(functions[i], parts->each_ns);
  return EXIT_SUCCESS;
}
