// Names with the namespaces and classes around them, as in C++ and Rust.
#pragma once

#include "base/buffer.h"
#include <elfutils/libdw.h>

// Appends what goes before the entry's own name, such as "app::Box::".
void scoped_name_write_scope(Dwarf_Die *die, struct buffer *out);
// What follows the last "::" that is outside template arguments.
const char *scoped_name_last(const char *name);
// Whether `wanted` is `full` or its last parts, with all the template arguments or with none.
bool scoped_name_matches(const char *full, const char *wanted);
