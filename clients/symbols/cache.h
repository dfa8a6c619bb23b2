// Files in $XDG_CACHE_HOME/sonde, which may be deleted at any time. Each is called KIND-KEY, and is
// replaced whole and never changed, so mapping one is safe.
#pragma once

#include "base/macros.h"
#include <sys/uio.h>

// Returns a descriptor and sets `*size`, or returns -1.
int cache_open(const char *kind, const char *key, uint64_t *size);

// Then deletes the oldest of the kind, while there are more than `most_files`.
void cache_store(const char *kind, const char *key, const struct iovec *parts, size_t part_count,
                 unsigned most_files);
