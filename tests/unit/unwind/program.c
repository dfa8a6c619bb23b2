#include "program.h"

#include <criterion/criterion.h>
#include <ftw.h>
#include <stdio.h>

static char folder[] = "/tmp/sonde-unwind-XXXXXX";
static bool has_folder;

const char *program_build(const char *command) {
  static char path[64];
  has_folder = has_folder || mkdtemp(folder);
  cr_assert(has_folder);
  char line[1024];
  snprintf(line, sizeof line, "cd %s && ln -sf \"$FIXTURES\"/* . && %s", folder, command);
  setenv("FIXTURES", FIXTURES, 1);
  setenv("SOURCES", "workout.c rules.S -o program", 1);
  cr_assert_eq(system(line), 0, "cannot build with: %s", command);
  snprintf(path, sizeof path, "%s/program", folder);
  return path;
}

const char *program_neighbour(const char *name) {
  static char path[128];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  return path;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
  (void)status, (void)type, (void)place;
  return remove(path);
}

void program_remove(void) {
  if (has_folder)
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}
