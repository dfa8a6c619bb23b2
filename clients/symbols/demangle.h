// From a symbol to the name that its programmer wrote.
#pragma once

#include "base/buffer.h"

// Appends `symbol` with no version, no suffix of a compiler's clone (.cold, .isra.0), and, if it
// is C++ or Rust, demangled with no parameter list or hash. In a Go module, main.cold is a name.
void demangle_symbol(struct buffer *out, const char *symbol, bool is_go);
