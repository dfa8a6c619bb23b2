// From functions and source lines to code, by DWARF. Addresses here are a module's own.
#pragma once

#include "debug/modules.h"

// Limit: nested blocks and inlined calls. Past it: deeper ones are not searched.
#define LIMIT_DEBUG_SCOPES 64U
// Limit: addresses of one function or line. Past it: the breakpoint is refused.
#define LIMIT_DEBUG_PLACES 1024U

// Zeroed is empty. `count` goes on past the limit, so that a caller can tell.
struct places {
  uint64_t addresses[LIMIT_DEBUG_PLACES];
  size_t count;
};

// Where each copy of the function, inlined ones too, has its arguments in place.
void places_of_function(struct debug_module *module, const char *name, struct places *places);
// The same by the symbol table, which also has aliases. False for an indirect function, whose
// symbol is only the code that chooses among its variants.
bool places_of_symbol(struct debug_module *module, const char *name, struct places *places);
// The start of the line, or of the next that has code, in each function that has some of it.
// `file` is the end of a path.
void places_of_line(struct debug_module *module, const char *file, int line, struct places *places);
// The same address, unless it is the entry of a function that must first store its arguments.
uint64_t place_after_prologue(struct debug_module *module, uint64_t address);

bool place_is_in_prologue(Dwarf_Die *function, uint64_t address);

// A run of code that belongs to one line.
struct line_span {
  const char *file;
  int line;
  uint64_t start, end;
  bool is_statement;
};

// Accepts NULL.
bool line_span_at(struct debug_module *module, uint64_t address, struct line_span *span);

// The unit, function, blocks and inlined calls around an address, outermost first.
struct scopes {
  Dwarf_Die dies[LIMIT_DEBUG_SCOPES];
  size_t count;
};

// Accepts NULL.
void scopes_at(struct debug_module *module, uint64_t address, struct scopes *scopes);
// The real function among them, or NULL.
Dwarf_Die *scopes_function(struct scopes *scopes);
// Whether an entry, or the one that it completes, has this name.
bool dwarf_is_named(Dwarf_Die *die, const char *name);

#define DWARF_CHILDREN(child, parent)                                                              \
  int child##_end = dwarf_child(parent, &(child));                                                 \
  !child##_end;                                                                                    \
  child##_end = dwarf_siblingof(&(child), &(child))
