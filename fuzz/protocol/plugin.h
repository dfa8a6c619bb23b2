// What the stand-ins of a plug-in can define. Both are optional.
#pragma once

#include "fuzz/protocol/kernel/kernel.h"
#include "sonde/backend.h"

// Runs before each input, to add the plug-in's files with node_store.
void plugin_populate(void);
// The rights that a method must ask for.
uint32_t plugin_rights(const char *method);
