// Reads a trace.dat file back, and compares it with the pages that went into it.
#pragma once

#include "trace/writer.h"

// Writes nothing, and remembers each page.
extern const struct trace_format witness_format;

// Both writers have had the same pages, and `dat` writes to a file that can be read. Finishes it.
void dat_check(struct trace_writer *dat, const struct trace_writer *witness);
