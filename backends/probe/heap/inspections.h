// Has each process inspected in turn, and tells the client what was found.
#pragma once

#include "backends/probe/heap/state.h"

// Starts one if it is due. Returns when to be called again at the latest, or 0.
uint64_t heap_inspections_follow(struct heap_capture *capture, uint64_t now_ns);
