// Tells the client of the times in which every call was seen, in their places among the calls.
#pragma once

#include "backends/probe/heap/state.h"

// Opens and closes those that did so by then.
void heap_windows_advance(struct heap_capture *capture, uint64_t time_ns);
// Adds a call's probe hits to its window's figures.
void heap_window_count(struct heap_window *window, const struct sample_header *header,
                       const struct heap_note *note, uint64_t cost_ns);
// Some calls have been lost, so no window was whole.
void heap_windows_interrupt(struct heap_capture *capture, uint64_t time_ns);
