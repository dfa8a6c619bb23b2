// Inflates a compressed section, a slice at a time, into a file in memory. That can be read like
// any other file, and takes none of the agent's own pages.
#pragma once

#include "elf/debug_section.h"

// Limit: inflated or indexed in one turn. Past it: it goes on in the next.
#define LIMIT_UNWIND_INDEX_SLICE_BYTES (64 * KIB)
// Limit: a compressed `.debug_frame`, inflated. Past it: it is not used.
#define LIMIT_UNWIND_INFLATED_BYTES (32 * MIB)

struct inflater;

// NULL if the section is too large, or if resources are short.
struct inflater *inflater_new(const struct debug_section *section);
void inflater_free(struct inflater *inflater);

// Returns -EAGAIN while there is more to do, another negative errno, or 0 with `*contents` set.
// They are valid until inflater_free.
int inflater_advance(struct inflater *inflater, struct file_range *contents);
