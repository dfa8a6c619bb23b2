// Every limit of size, depth, count and rate, by name. docs/limits.md says what happens past each.
#pragma once

#include "base/macros.h"

// Sessions
#define LIMIT_FRAME_BODY_BYTES (64 * KIB)      // one frame's body
#define LIMIT_HELLO_BODY_BYTES 512U            // the same, before authentication
#define LIMIT_HELLO_MS 10000U                  // from connecting to hello
#define LIMIT_UNAUTHENTICATED_SESSIONS 128U    // the oldest makes room for a newcomer
#define LIMIT_SESSIONS 4096U                   // at once
#define LIMIT_SESSION_CALLS 64U                // unfinished calls, in each direction
#define LIMIT_SESSION_OUTPUT_BYTES (256 * KIB) // unsent output, past which input and streams wait
#define LIMIT_SESSION_EVENT_BYTES (1 * MIB)    // unsent output, past which events are refused
#define LIMIT_SESSION_CLOSE_MS 2000U           // for a closing peer to take its last frames
#define LIMIT_PASSED_FDS 8U                    // sent ahead of the requests that claim them
#define LIMIT_SERVICES 24U                     // backends in one agent
#define LIMIT_LISTENERS 16U                    // --listen addresses
#define LIMIT_TOKEN_BYTES 255U                 // a token's length
#define LIMIT_SHUTDOWN_MS 5000U                // for clients to finish at shutdown
#define LIMIT_AGENT_SILENCE_MS 20000U          // before a client that awaits an answer gives up

// The reactor
#define LIMIT_SLICE_US 500U // work in one callback before it gives way

// Launched commands
#define LIMIT_COMMAND_BYTES 60000U // all arguments of a command launched through an agent
#define LIMIT_COMMANDS 256U        // at once

// Captures
#define LIMIT_CAPTURES 64U                       // at once
#define LIMIT_TARGET_IDS 1024U                   // processes or threads named in one target
#define LIMIT_CPUS 4096U                         // the highest CPU number plus one
#define LIMIT_SAMPLE_RATE_HZ 100000U             // the kernel's own limit also applies
#define LIMIT_STACK_COPY_BYTES 65528U            // the kernel's maximum
#define LIMIT_STACK_FRAMES 4608U                 // a full copy of 16-byte frames, and the kernel's
#define LIMIT_CAPTURE_RING_BYTES (128 * MIB)     // sample rings of one capture, over all CPUs
#define LIMIT_CAPTURE_BACKLOG_BYTES (1 * MIB)    // encoded samples that wait for a slow client
#define LIMIT_CAPTURE_STACK_NODES (96 * KIB)     // interned frames, before the table starts over
#define LIMIT_CAPTURE_THREADS (128 * KIB)        // live threads followed by one capture
#define LIMIT_PROCESS_MAPPINGS (16 * KIB)        // executable mappings of one process
#define LIMIT_RESCUED_BYTES (4 * MIB)            // of a deleted file, copied from memory
#define LIMIT_RESCUE_MAPS_LINES 4096U            // searched for that file
#define LIMIT_MODULES (16 * KIB)                 // files that the agent holds open
#define LIMIT_KERNEL_SYMBOL_BYTES (256 * MIB)    // of /proc/kallsyms, as the client reads it
#define LIMIT_KERNEL_CACHE_FILES 8U              // kernel symbol tables that the client keeps
#define LIMIT_PERF_MAP_BYTES (UINT64_C(1) << 30) // of one JIT map that the client reads
