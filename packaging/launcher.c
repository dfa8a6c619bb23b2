// Each client program in the portable archive is a copy of this one, linked statically. It starts
// the real program with the archive's own dynamic loader and libraries, and leaves the environment
// as it is, for the commands that sonde launches. The loader lies in bin, since a program that it
// runs looks for its siblings there.
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
  char folder[PATH_MAX], *loader, *libraries, *program;
  char *name = realpath("/proc/self/exe", folder) ? strrchr(folder, '/') : NULL;
  if (!name) {
    perror("sonde: cannot find itself through /proc/self/exe");
    return 1;
  }
  *name++ = 0;
  // Either would split the loader's list of folders.
  if (strpbrk(folder, ":;")) {
    fprintf(stderr, "%s: cannot run from %s; move it to a path without ':' or ';'\n", name, folder);
    return 1;
  }
  char **arguments = calloc((size_t)argc + 6, sizeof *arguments);
  if (arguments && argc && asprintf(&loader, "%s/sonde-loader", folder) > 0 &&
      asprintf(&libraries, "%s/../lib/sonde", folder) > 0 &&
      asprintf(&program, "%s/%s", libraries, name) > 0) {
    char *first[] = {loader, (char *)"--library-path", libraries, (char *)"--argv0", argv[0],
                     program};
    memcpy(mempcpy(arguments, first, sizeof first), argv + 1, (size_t)argc * sizeof *argv);
    execv(loader, arguments);
  }
  fprintf(stderr, "%s: cannot run %s/sonde-loader: %s\n", name, folder, strerror(errno));
  free(arguments);
  return 1;
}
