// A page's waits, and what the viewer is told about them. docs/layouts.md describes the tables.
#pragma once

#include "formats/json_stream.h"
#include "profile/sample_totals.h"

// Adds members to the object of a profile. A failed allocation marks the buffer.
void page_waits_write(struct json_stream *json, const struct profile *profile,
                      const struct sample_totals *totals);
