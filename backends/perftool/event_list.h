// The part of perf's event syntax that a caller may use. The whole of it can also load a BPF
// object, run a compiler, probe a file and copy stacks, so only what is known to be safe passes:
//
//   list  = item {"," item}
//   item  = event | "{" event {"," event} "}" [":" MODIFIERS]
//   event = NAME [":" MODIFIERS]
//         | SYSTEM ":" NAME [":" MODIFIERS]
//         | PMU "/" [term {"," term}] "/" [MODIFIERS]
//   term  = NAME ["=" NUMBER]
#pragma once

#include "base/error.h"

enum {
  EVENTS_HAVE_TRACEPOINT = 1,
  EVENTS_COPY_MEMORY = 2, // their samples can hold a program's data, such as what it writes
};

// `pmu_exists` says whether the machine has a PMU of exactly this name. Returns those flags, or
// -EINVAL.
int event_list_check(const char *list, bool (*pmu_exists)(const char *name), struct error *error);
