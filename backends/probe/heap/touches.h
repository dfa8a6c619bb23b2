// The sampled pages that a process has touched for the first time, and that are not known to be
// gone. They are a sample of its growth that needs no probe.
#pragma once

#include "backends/probe/heap/state.h"

// Whether a new one is to be followed, and if so, how many times its own weight it stands for.
uint64_t heap_touch_multiple(const struct heap_capture *capture, uint64_t time_ns);
void heap_touch_add(struct heap_capture *capture, struct heap_process *process,
                    const struct sample *sample, uint64_t address, uint64_t pages);
// NULL if that page is not followed.
struct heap_touch *heap_touch_at(const struct heap_process *process, uint64_t address);
// Tells the client of any change. With no bytes, the touch is then freed.
void heap_touch_update(struct heap_capture *capture, struct heap_process *process,
                       struct heap_touch *touch, uint64_t bytes, struct page_census census);
void heap_touches_free(struct heap_capture *capture, struct heap_process *process);
