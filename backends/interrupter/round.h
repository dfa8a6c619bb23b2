// The work of one tick: list the target's threads afresh, and sample those that are running.
#pragma once

#include "backends/interrupter/samples.h"

struct rounds;

// Borrows both. The target's search must be over. NULL when out of memory.
struct rounds *rounds_new(struct sample_source *source, struct samples *samples);
void rounds_free(struct rounds *rounds);

// Does one step. False at the end of a round; the next call begins another.
bool rounds_step(struct rounds *rounds);
