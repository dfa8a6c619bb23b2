// What the stand-ins of a plug-in can define. A stand-in for a call looks like this:
//
//   STAND_IN(int, statvfs64, const char *path, struct statvfs64 *disk) {
//     *disk = (struct statvfs64){.f_bsize = 4096, .f_blocks = 100};
//     return call_fails() ? -1 : 0; // when the script says so
//   }
//
// The two below are optional. Without plugin_rights, a method is held only to what it declares.
#pragma once

#include "fuzz/protocol/kernel/kernel.h"
#include "sonde/backend.h"

// Runs before each input, to add the plug-in's files with node_store.
void plugin_populate(void);
// The rights that a method must ask for.
uint32_t plugin_rights(const char *method);
