// Backends that were built outside the tree, as shared objects that export `sonde_backend`.
#pragma once

#include "session/registry.h"

// Checks the file, loads it and registers its backend. A module stays loaded until the agent exits.
int modules_load(struct registry *registry, const struct sonde_host *host, const char *path,
                 struct error *error);
