// The sources that plug-ins add through sonde/source.h, as the engine sees them.
#pragma once

#include "profile/source.h"
#include "sonde/source.h"

extern const struct sonde_source_host plugin_source_host;

// NULL if no plug-in has added one of that name.
const struct source_type *plugin_source_find(const char *name);
