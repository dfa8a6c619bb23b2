// Limits of JIT sessions. The first four are defaults, which SONDE_JIT_* variables replace.
#pragma once

#include "base/macros.h"

#define LIMIT_JIT_MEMORY_MIB 1024U // resident in one executor
#define LIMIT_JIT_CPU_S 3600U      // used by one executor
#define LIMIT_JIT_DEADLINE_S 600U  // for one request
#define LIMIT_JIT_THREADS 64U      // in one executor

#define LIMIT_JIT_SESSIONS 64U                  // at once
#define LIMIT_JIT_LAST_WORDS_MS 2000U           // for a doomed executor to report its stack
#define LIMIT_JIT_FDS 256U                      // open in one executor
#define LIMIT_JIT_OWNERS 16000U                 // allocators, and likewise owners of stubs
#define LIMIT_JIT_BLOCKS 16000U                 // reserved at once
#define LIMIT_JIT_ALIGNMENT_BYTES (64 * MIB)    // of one block
#define LIMIT_JIT_STUBS (1U << 20)              // in one request
#define LIMIT_JIT_NESTED_COMPILES 32U           // that wait for the client at once
#define LIMIT_JIT_IMAGES 64U                    // ELF images held open, before small ones merge
#define LIMIT_JIT_IMAGE_SPAN_BYTES (1024 * MIB) // of the blocks that share an image
