// Inflates a compressed section, a slice at a time, into a file in memory. That can be read like
// any other file, and takes none of the agent's own pages.
#pragma once

#include "elf/elf_file.h"

struct inflater;

// The section is in ELF's compressed form, or else in the older one of .zdebug sections. NULL if
// it is malformed, too large or not in zlib's format, or if resources are short.
struct inflater *inflater_new(const struct elf_part *section);
void inflater_free(struct inflater *inflater);

// Returns -EAGAIN while there is more to do, another negative errno, or 0 with `*contents` set.
// They are valid until inflater_free.
int inflater_advance(struct inflater *inflater, struct file_range *contents);
