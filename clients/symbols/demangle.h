// From a symbol to the name that its programmer wrote.
#pragma once

#include "base/buffer.h"

// Limit: a symbol. Past it: it is cut, and shown mangled.
#define LIMIT_MANGLED_NAME_BYTES (8 * KIB)
// Limit: a demangled name. Past it: it is cut, and ends in `...`.
#define LIMIT_DEMANGLED_NAME_BYTES (4 * KIB)

enum {
  DEMANGLE_GO = 1 << 0,   // the module has Go code, where main.cold is a name
  DEMANGLE_ADA = 1 << 1,  // it has Ada code, whose symbols look like those of C
  DEMANGLE_FULL = 1 << 2, // keep what tells overloads apart, such as the parameters
};

// Appends `symbol` with no version and no suffix of a compiler's clone (.cold, .isra.0). One of
// C++, Rust, D, OCaml, Ada or Java is demangled, and then it returns true.
bool demangle_symbol(struct buffer *out, const char *symbol, unsigned options);

// For a line of a perf map, which may be any text: appends it only if it is mangled.
bool demangle_jit_name(struct buffer *out, const char *name);

// The length of a shown name without what DEMANGLE_FULL adds. `symbol` may be "".
size_t demangle_short_length(const char *name, const char *symbol);
