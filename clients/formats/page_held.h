// The bytes that a memory profile held over time, as a page has them: under "held", three numbers
// for each change. They are a row of samples, or -1 for a stack that holds nothing in the end; a
// slot; and the bytes that it gained or lost there.
#pragma once

#include "formats/json_stream.h"
#include "profile/sample_totals.h"

// Writes nothing unless the profile shows bytes in use. `slot_ns` is the page's.
void page_held_write(struct json_stream *json, const struct profile *profile,
                     const struct sample_totals *totals, uint64_t slot_ns);
