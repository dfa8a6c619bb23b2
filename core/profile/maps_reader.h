// Has a helper read the executable mappings of a process.
#pragma once

#include "base/cursor.h"
#include "helper/call.h"
#include "modules/locate.h"

int maps_reader_start(struct helper_call *call, const struct fs_view *view,
                      helper_handler *handler);

// A cursor over the answer gives first the view, now with a thread that is alive, and then each
// mapping. `is_moved` marks one that is not there itself, but whose code has been copied to where
// it was: it follows the mapping that holds the copy.
void maps_reader_view(struct cursor *answer, struct fs_view *view);
bool maps_reader_next(struct cursor *answer, struct proc_mapping *mapping, bool *is_moved);

bool mapping_is_anonymous(const struct proc_mapping *mapping);
// Whether it is the kind of memory to which a program copies its code to have it on huge pages.
bool mapping_may_hold_moved_code(const struct proc_mapping *mapping);
