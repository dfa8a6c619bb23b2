// The functions in a module's symbol table, read a little at a time.
#pragma once

#include "modules/module.h"

enum {
  FUNCTION_NAME_BYTES = 2048
};

struct function {
  uint64_t address, size; // the module's own
  bool is_local;
  char name[FUNCTION_NAME_BYTES];
};

// Gives each function from symbol number `*position` on to `visit`, until that returns false. Then
// returns 1, with `*position` just past it. Otherwise returns 0 at the end, or -EAGAIN to
// be called again in a later turn.
int functions_visit(const struct module *module, uint64_t *position,
                    bool (*visit)(void *context, const struct function *function), void *context);

// The same, stopping at the function called `name` or, if that is empty, around `address`.
int functions_find(const struct module *module, uint64_t *position, const char *name,
                   uint64_t address, struct function *found);
