// The limits of the debugger's clients.
#pragma once

#include "base/macros.h"

#define LIMIT_DEBUG_FILE_BYTES (UINT64_C(4) << 30) // a file read whole for its DWARF
#define LIMIT_DEBUG_SCOPES 64U                     // nested blocks and inlined calls
#define LIMIT_DEBUG_PLACES 64U                     // addresses of one function or line
#define LIMIT_DEBUG_DUMP_BYTES (1 * MIB)           // shown by one `x`
#define LIMIT_GDB_PACKET_BYTES (32 * KIB)          // one packet of GDB's protocol
#define LIMIT_GDB_LIBRARIES 4096U                  // entries followed in the loader's list
