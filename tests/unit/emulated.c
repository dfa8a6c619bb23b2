// Criterion runs each test by executing its own program again. Under qemu-user the kernel cannot
// do that unless the machine has a binfmt handler, so a cross-built test asks for qemu itself.
#include <errno.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
  ARGUMENTS_MAX = 64
};

int execve(const char *path, char *const argv[], char *const envp[]) {
  syscall(SYS_execve, path, argv, envp);
  if (errno != ENOEXEC)
    return -1;
  const char *words[ARGUMENTS_MAX] = {EMULATOR, "-L", EMULATED_ROOT, "-0", argv[0], path};
  for (size_t from = 1, to = 6; argv[from] && to < ARGUMENTS_MAX - 1;)
    words[to++] = argv[from++];
  return (int)syscall(SYS_execve, EMULATOR, words, envp);
}
