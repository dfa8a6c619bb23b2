// In place of modules.c in the static agent, which has no loader.
#include "daemon/modules.h"

#include <errno.h>

int modules_load(struct registry *registry UNUSED, const struct sonde_host *host UNUSED,
                 const char *path, struct error *error) {
  return ERROR(error, -EOPNOTSUPP,
               "cannot load the module %s: this sonded is statically linked; use the one from the "
               "sonde-agent package or from `meson install`",
               path);
}
