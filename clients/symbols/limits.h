// The limits on naming.
#pragma once

#include "base/macros.h"

// The largest table or section of a module that is loaded, after decompression.
#define LIMIT_MODULE_SECTION_BYTES (UINT64_C(2048) * MIB)
// Section or program headers in one file.
#define LIMIT_MODULE_HEADERS 65535U
// Descriptors kept for reading debug info later. Further files are opened again by path.
#define LIMIT_MODULE_HELD_FILES 64U
// The size of .gnu_debugdata after decompression, and the memory to decompress it.
#define LIMIT_MINI_DEBUG_INFO_BYTES (256 * MIB)
// Longer symbols are cut, and shown as the file has them.
#define LIMIT_MANGLED_NAME_BYTES (8 * KIB)
// Longer demangled names are cut, and end in "...".
#define LIMIT_DEMANGLED_NAME_BYTES (4 * KIB)
// A symbol that takes longer to demangle is shown as the file has it. Real ones take microseconds.
#define LIMIT_DEMANGLE_CPU_NS 100000000
// Symbols at one address that compete for its name.
#define LIMIT_SYMBOL_ALIASES 256U
// Nesting of DWARF entries, and so of inlined calls.
#define LIMIT_DWARF_DEPTH_LEVELS 256U
// Address ranges of all units, of one unit's functions, or of one function's inlined calls.
#define LIMIT_DWARF_RANGES (4 << 20)
// Longer lines of a perf map have their names cut.
#define LIMIT_PERF_MAP_LINE_BYTES (4 * KIB)
// Memory for the entries and names of one perf map.
#define LIMIT_PERF_MAP_BYTES (512 * MIB)
