// Which variable a name means at one place in the code, by the rules of C and C++.
#pragma once

#include "debug/backtrace.h"
#include "debug/places.h"

struct found_variable {
  Dwarf_Die die;
  struct debug_module *module;
  bool is_member; // it is at `offset` in the object that `object` points to
  Dwarf_Die object;
  uint64_t offset;
};

// `scopes` are those of the frame. Failures are explained in the debugger's error.
int variable_search(struct debugger *debugger, const struct debug_frame *frame,
                    struct scopes *scopes, const char *name, struct found_variable *found);

// Without typedefs and qualifiers. The two may be the same.
bool dwarf_type_of(Dwarf_Die *die, Dwarf_Die *type);
