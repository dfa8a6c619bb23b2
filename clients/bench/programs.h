// Targets with a particular shape. Each is a function for `struct bench_process`. It writes a byte
// to its standard output once it has that shape, or else says why not and fails.
#pragma once

#include "bench/suite.h"

// The largest libLLVM of 100 MB or more that is installed, if any.
bool large_library_find(struct bench_path *found);
// Optimizes code with that library, for ever. The context is its path.
int large_library_main(void *path);

// These wait for a byte on standard input, then compute for `each_ns` in each part, and exit.
struct many_parts {
  const struct bench *bench;
  unsigned count;
  uint64_t each_ns;
};

int many_threads_main(void *parts);
int many_modules_main(void *context);
// Writes what many_modules_main loads: copies of zlib, each with a build id of its own.
int many_modules_prepare(const struct bench *bench, unsigned count, struct error *error);
