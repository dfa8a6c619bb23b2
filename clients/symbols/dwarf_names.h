// The name of a function's DWARF entry, spelled as its symbol would be once demangled.
#pragma once

#include "base/buffer.h"
#include "symbols/dwarf_file.h"

// Appends the name to `out`, and returns it as the file has it; or NULL if there is none.
// `language` is the DW_LANG_ of the unit that holds the code.
const char *dwarf_names_append(struct buffer *out, struct dwarf_file *file, Dwarf_Die *function,
                               int language, bool *is_demangled);

// Appends a parameter list, if the language has overloads. Types are spelled as DWARF has them.
bool dwarf_names_append_parameters(struct buffer *out, struct dwarf_file *file, Dwarf_Die *function,
                                   int language);

// The options for demangle_symbol.
uint8_t dwarf_names_demangling(int language);
