// From a symbol to the name that its programmer wrote.
#pragma once

#include "base/buffer.h"

// Limit: a symbol. Past it: it is cut, and shown mangled.
#define LIMIT_MANGLED_NAME_BYTES (8 * KIB)
// Limit: a demangled name. Past it: it is cut, and ends in `...`.
#define LIMIT_DEMANGLED_NAME_BYTES (4 * KIB)

// Appends `symbol` with no version, no suffix of a compiler's clone (.cold, .isra.0), and, if it
// is C++ or Rust, demangled with no parameter list or hash. In a Go module, main.cold is a name.
void demangle_symbol(struct buffer *out, const char *symbol, bool is_go);
