#include "lib/static_agent.h"

#include "base/file.h"
#include "base/sibling.h"
#include "elf/elf_file.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

// Limit: a static agent's file. Past it: `--deploy` fails.
#define LIMIT_DEPLOY_AGENT_BYTES (64 * MIB)

struct architecture {
  const char *machine, *file;
  uint16_t elf_machine;
};

static const struct architecture architectures[] = {
    {"Linux x86_64", "sonded-x86_64", EM_X86_64},
    {"Linux aarch64", "sonded-aarch64", EM_AARCH64},
};

static int locate(const struct architecture *architecture, char path[static PATH_MAX],
                  struct error *error) {
  const char *chosen = getenv("SONDE_AGENT_DIR"), *file = architecture->file;
  if (chosen && chosen[0])
    return snprintf(path, PATH_MAX, "%s/%s", chosen, file) < PATH_MAX
               ? 0
               : ERROR(error, -ENAMETOOLONG, "$SONDE_AGENT_DIR is too long");
  char installed[64];
  snprintf(installed, sizeof installed, "../lib/sonde/%s", file);
  if (sibling_find(file, path, error) == 0 || sibling_find(installed, path, error) == 0)
    return 0;
  // For libsonde, whose callers lie anywhere.
  snprintf(path, PATH_MAX, "%s/%s", STATIC_AGENT_FOLDER, file);
  if (access(path, F_OK) == 0)
    return 0;
  return ERROR(error, -ENOENT,
               "it needs the static agent %s, which is neither next to this program nor in "
               "../lib/sonde; `./dev package` builds it, and $SONDE_AGENT_DIR can name its folder",
               file);
}

// The host's shell would take any other file for a script.
static bool is_static_program(const struct buffer *file, uint16_t elf_machine) {
  struct memory_source memory = memory_source_make(file->data, file->size);
  AUTO_ELF_FILE struct elf_file *elf = NULL;
  return elf_file_open_source(&memory.source, &elf) == 0 && elf->header.e_machine == elf_machine &&
         !elf_file_segment(elf, PT_INTERP) && elf_file_is_whole(elf, file->size);
}

int static_agent_read(const char *machine, struct buffer *agent, struct error *error) {
  const struct architecture *architecture = NULL;
  for (size_t i = 0; i < ARRAY_SIZE(architectures); i++)
    if (strcmp(machine, architectures[i].machine) == 0)
      architecture = &architectures[i];
  if (!architecture)
    return ERROR(error, -EOPNOTSUPP, "it is %s, and sonded runs only on Linux x86_64 and aarch64",
                 machine);
  char path[PATH_MAX];
  int result = locate(architecture, path, error);
  if (result < 0)
    return result;
  AUTO_CLOSE int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  result = fd < 0 ? -errno : file_read_all(fd, agent, LIMIT_DEPLOY_AGENT_BYTES);
  if (result < 0)
    return ERROR(error, result, "cannot read the static agent %s: %s", path, strerror(-result));
  if (!is_static_program(agent, architecture->elf_machine))
    return ERROR(error, -ENOEXEC, "%s is not a whole, statically linked program for %s", path,
                 machine);
  return 0;
}
