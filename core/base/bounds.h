// Every limit of size, depth, count and rate, by name. docs/limits.md says what happens past each.
#pragma once

#include "base/macros.h"

// == Sessions
#define LIMIT_FRAME_BODY_BYTES (64 * KIB)      // one frame's body
#define LIMIT_HELLO_BODY_BYTES 512U            // the same, before authentication
#define LIMIT_HELLO_MS 10000U                  // from connecting to hello
#define LIMIT_UNAUTHENTICATED_SESSIONS 128U    // the oldest makes room for a newcomer
#define LIMIT_SESSIONS 4096U                   // at once
#define LIMIT_SESSION_CALLS 64U                // unfinished calls, in each direction
#define LIMIT_SESSION_OUTPUT_BYTES (256 * KIB) // unsent output, past which input and streams wait
#define LIMIT_SESSION_EVENT_BYTES (1 * MIB)    // unsent output, past which events are refused
#define LIMIT_SESSION_CLOSE_MS 2000U           // for a closing peer to take its last frames
#define LIMIT_LOGGED_REFUSALS 200U             // wrong tokens and denied calls, each second
#define LIMIT_PASSED_FDS 8U                    // sent ahead of the requests that claim them
#define LIMIT_SERVICES 24U                     // backends in one agent
#define LIMIT_LISTENERS 16U                    // --listen addresses
#define LIMIT_TOKEN_BYTES 255U                 // a token's length
#define LIMIT_SHUTDOWN_MS 5000U                // for clients to finish at shutdown
#define LIMIT_AGENT_SILENCE_MS 20000U          // before a client that awaits an answer gives up
#define LIMIT_CONNECT_S 10U                    // for a client to connect to a socket
#define LIMIT_TRANSPORT_EXIT_MS 3000           // for ssh or a private agent to exit
#define LIMIT_DEPLOY_AGENT_BYTES (64 * MIB)    // a static agent's file
#define LIMIT_DEPLOY_TEXT_BYTES (1 * MIB)      // that a host's shell prints during a deployment
#define LIMIT_CLIENT_OUTPUT_BYTES (16 * MIB)   // unsent, past which a client stops reading

// == The reactor
#define LIMIT_SLICE_US 500U // work in one callback before it gives way

// == The configuration file
#define LIMIT_CONFIG_BYTES (256 * KIB) // the whole file
#define LIMIT_CONFIG_PROBLEMS 100U     // that are shown; the rest are counted

// == Launched commands
#define LIMIT_COMMAND_BYTES 60000U   // all arguments of a command launched through an agent
#define LIMIT_COMMANDS 256U          // at once
#define LIMIT_COMMAND_GRACE_MS 1000U // from SIGTERM to SIGKILL

// == Captures
#define LIMIT_CAPTURES 64U                      // at once
#define LIMIT_TARGET_IDS 1024U                  // processes or threads named in one target
#define LIMIT_CPUS 4096U                        // the highest CPU number plus one
#define LIMIT_SAMPLE_RATE_HZ 100000U            // the kernel's own limit also applies
#define LIMIT_STACK_COPY_BYTES 65528U           // the kernel's maximum
#define LIMIT_STACK_FRAMES 4608U                // a full copy of 16-byte frames, and the kernel's
#define LIMIT_CAPTURE_RING_BYTES (128 * MIB)    // sample rings of one capture, over all CPUs
#define LIMIT_CAPTURE_BACKLOG_BYTES (1 * MIB)   // encoded samples that wait for a slow client
#define LIMIT_CAPTURE_STACK_NODES (96 * KIB)    // interned frames, before the table starts over
#define LIMIT_CAPTURE_THREADS (128 * KIB)       // live threads followed by one capture
#define LIMIT_PROCESS_MAPPINGS (16 * KIB)       // executable mappings of one process
#define LIMIT_RESCUED_BYTES (4 * MIB)           // of a deleted file, copied from memory
#define LIMIT_RESCUE_MAPS_LINES 4096U           // searched for that file
#define LIMIT_RESCUE_FDS 128                    // of a target, searched for a deleted file
#define LIMIT_MODULES (16 * KIB)                // files that the agent holds open
#define LIMIT_KERNEL_SYMBOL_BYTES (256 * MIB)   // of /proc/kallsyms, as the client reads it
#define LIMIT_KERNEL_FUNCTION_BYTES (256 * KIB) // from a symbol to an address that it names
#define LIMIT_KERNEL_LINE_BYTES (1 * KIB)       // one line of it
#define LIMIT_RECORDING_SLOTS 1200U             // of a timeline, past which the client merges pairs
#define LIMIT_KERNEL_CACHE_FILES 8U             // kernel symbol tables that the client keeps
#define LIMIT_UNIT_SEARCH_FOLDERS 512U          // slices in which a unit is looked for
#define LIMIT_CGROUP_DEPTH 32U // levels below a target cgroup whose threads are listed

// == Budgets
#define LIMIT_CPU_BUDGET_MIN_PPM 200U // millionths of a core: little more than one wake-up a second
#define LIMIT_MEMORY_BUDGET_MIN_BYTES (8 * MIB) // of the agent, or of a recorder

// == The flight recorder
#define LIMIT_RECORDERS 16U                   // in one agent, stopped ones included
#define LIMIT_LISTED_RECORDERS 1024U          // that a client takes from an agent
#define LIMIT_RECORDER_DUMPS 16U              // at once
#define LIMIT_RECORDER_MODULES 4096U          // that one recorder remembers
#define LIMIT_RECORDER_OPEN_MODULES 512U      // of those, that it holds open
#define LIMIT_RECORDER_COPY_BYTES (2 * MIB)   // the names of one file, kept in memory
#define LIMIT_SEGMENT_S 60U                   // of history in one segment
#define LIMIT_SEGMENT_BYTES (1 * MIB)         // past which a segment is ended
#define LIMIT_STORED_SEGMENT_BYTES (16 * MIB) // of a segment's file that is read
#define LIMIT_STORED_SEGMENTS (128 * KIB)     // of one recorder
#define LIMIT_STORED_NAMES (16 * KIB)         // files whose names the state folder keeps
#define LIMIT_STORED_NAMES_BYTES (256 * MIB)  // the names of one of them
#define LIMIT_STORE_CALLS 512U                // that wait for the disk
#define LIMIT_STORE_WAIT_MS 5000U // for the disk, before a dump or a shutdown goes on without it
#define LIMIT_STORE_LOCK_MS 3000  // for a killed agent's store to finish a write
#define LIMIT_STATE_MIN_BYTES (1 * MIB) // the smallest cap on the state folder

// == The ELF reader
// Program headers in one file.
#define LIMIT_ELF_SEGMENT_COUNT 1024U
// Section headers searched for a name.
#define LIMIT_ELF_SECTION_COUNT 1024U
// The start of the table of section names that is searched.
#define LIMIT_ELF_SECTION_NAMES_BYTES (64 * KIB)
// Note segments searched for a build id.
#define LIMIT_ELF_NOTE_COUNT 16U
// The start of each note segment that is searched.
#define LIMIT_ELF_NOTE_BYTES (4 * KIB)
// File contents that a block cache holds.
#define LIMIT_BLOCK_CACHE_BYTES (512 * KIB)

// == The unwinder
// The cache of compact rules, 16 bytes each.
#define LIMIT_UNWIND_RULE_CACHE_BYTES (512 * KIB)
// Full rows kept for the frames that compact rules cannot describe.
#define LIMIT_UNWIND_ROW_CACHE_COUNT 256U
// The span of one module's code.
#define LIMIT_UNWIND_CODE_SPAN_BYTES UINT32_MAX
// The rules of one function (an FDE).
#define LIMIT_UNWIND_FDE_BYTES (128 * KIB)
// The rules that functions share (a CIE).
#define LIMIT_UNWIND_CIE_BYTES 256U
// Nesting of DW_CFA_remember_state.
#define LIMIT_UNWIND_REMEMBERED_ROW_COUNT 16U
// All DWARF expressions that apply at one address, other than a register plus an offset.
#define LIMIT_UNWIND_EXPRESSION_BYTES 160U
// Operations in one run of a DWARF expression.
#define LIMIT_UNWIND_EXPRESSION_STEPS 256U
// Values on a DWARF expression's stack.
#define LIMIT_UNWIND_EXPRESSION_VALUE_COUNT 32U
// Entries of a module's .eh_frame_hdr that are remembered to shorten later searches.
#define LIMIT_UNWIND_SEARCH_MEMO_COUNT 1024U
// The index built for a section of rules that has none.
#define LIMIT_UNWIND_INDEX_BYTES (384 * KIB)
// How much of a section is inflated or indexed in one turn of the loop.
#define LIMIT_UNWIND_INDEX_SLICE_BYTES (64 * KIB)
// A compressed .debug_frame, once inflated.
#define LIMIT_UNWIND_INFLATED_BYTES (32 * MIB)
// Instructions followed in one analysis of code that has no rules.
#define LIMIT_UNWIND_ANALYSIS_STEPS 8192U
// Branches that such an analysis has yet to follow.
#define LIMIT_UNWIND_ANALYSIS_PATH_COUNT 192U
// How far before an address the start of its function is looked for.
#define LIMIT_UNWIND_PROLOGUE_SEARCH_BYTES (4 * KIB)
// The largest frame that is searched for callers that a frame pointer would skip.
#define LIMIT_UNWIND_FRAME_CHECK_BYTES (4 * KIB)
// Bytes of rules interpreted in one walk, or as much other work, before the loop gets a turn.
#define LIMIT_UNWIND_WALK_WORK_BYTES (128 * KIB)

// == Wall-clock profiles
#define LIMIT_WALL_LOOKS_HZ 1000U  // how often newly blocked threads are looked for
#define LIMIT_WALL_READS_HZ 16000U // stacks of blocked threads read in a second, after the first
#define LIMIT_WALL_OWED_MS 250U    // of one thread's time of one kind that may await a stack

// == The thread interrupter
#define LIMIT_INTERRUPT_RATE_HZ 10000U     // ticks a second
#define LIMIT_INTERRUPT_PERIOD_MS 3600000U // between ticks
#define LIMIT_INTERRUPT_WAIT_MS 100U       // for a thread to stop
#define LIMIT_INTERRUPT_ATTACH_US 2000U    // for an exec to let a tracer attach
#define LIMIT_INTERRUPT_THREADS 256U       // of one capture, that are awaited or not yet unwound
#define LIMIT_INTERRUPT_CPU_PERCENT 50U    // of one CPU, past which a capture leaves ticks out
#define LIMIT_INTERRUPT_IDLE_THREADS 4096U // in one agent, that each hold a descriptor

// == Supervised perf
#define LIMIT_PERF_RUNS 8U                   // of both forms, at once
#define LIMIT_PERF_HELD_BYTES (64 * MIB)     // output of one run that the agent holds
#define LIMIT_PERF_COMPLAINT_BYTES (4 * KIB) // of perf's standard error that is kept
#define LIMIT_PERF_ATTACH_MS 60000U          // for perf to attach
#define LIMIT_PERF_GRACE_MS 30000U           // from SIGINT to SIGKILL
#define LIMIT_PERF_MEMORY_MIB 4096U          // perf's heap

// == Captures from a driver's buffer
#define LIMIT_DRIVER_CAPTURES 16U               // trace and gator captures at once
#define LIMIT_DRIVER_FIFO_MIN_BYTES (128 * KIB) // the smallest FIFO: room for two reads
#define LIMIT_DRIVER_FIFO_BYTES (256 * MIB)     // the largest FIFO
#define LIMIT_DRIVER_PREAMBLE_BYTES (32 * MIB)  // formats and names, ahead of the data
#define LIMIT_DRIVER_FLUSH_MIN_MS 1U            // the shortest flush interval
#define LIMIT_DRIVER_FLUSH_MS 10000U            // the longest flush interval
#define LIMIT_DRIVER_SILENCE_MS 15000U          // for a driver to make progress once told to stop

// == The trace service
#define LIMIT_TRACE_BUFFER_MIN_BYTES (8 * KIB) // the kernel's buffer for one CPU: two pages
#define LIMIT_TRACE_BUFFER_BYTES (1024 * MIB)  // the kernel's buffers of one capture, over all CPUs
#define LIMIT_TRACE_FILE_BYTES (16 * MIB)      // one text file of tracefs or of a cgroup
#define LIMIT_TRACE_CGROUP_LEVELS 64U          // below the cgroup that is the target

// == The client's side of a trace
#define LIMIT_TRACE_MERGE_BYTES (256 * MIB) // pages held to put the CPUs' events in order
#define LIMIT_TRACE_THREADS (1024 * KIB)    // whose names are kept
#define LIMIT_TRACE_HEADER_BYTES (64 * MIB) // formats and strings, ahead of the pages
#define LIMIT_TRACE_OUTPUTS 8U              // of one capture

// == The gator service
#define LIMIT_GATOR_BUFFER_BYTES (256 * MIB) // the driver's buffer_size, which one read must hold

// == The debug service
#define LIMIT_DEBUG_PROCESSES 64U           // debugged at once
#define LIMIT_DEBUG_WATCHERS 32U            // sessions attached to one process
#define LIMIT_DEBUG_BREAKPOINTS 1024U       // in one process, over all sessions
#define LIMIT_DEBUG_SITES 2048U             // addresses of those, of steps and of removed ones
#define LIMIT_DEBUG_BACKLOG_BYTES (1 * MIB) // events that wait for one slow session
#define LIMIT_DEBUG_STACK_BYTES (8 * MIB)   // read to unwind one thread
#define LIMIT_DEBUG_SEIZE_US 2000U          // one wait for a thread that is inside an exec
#define LIMIT_DEBUG_BLOCKED_MS 200U         // before a thread in an unbreakable wait counts as held
#define LIMIT_DEBUG_STOP_MS 5000U           // before any thread that was told to stop does
#define LIMIT_DEBUG_SEQUENCE_MS 500U        // that one thread runs alone in an exclusive sequence
#define LIMIT_DEBUG_SHARE_MS 2000U          // for a capture to let go of a thread
#define LIMIT_DEBUG_ATTACH_MS 10000U        // to get hold of every thread

// == The debugger's clients
#define LIMIT_DEBUG_FILE_BYTES (UINT64_C(4) << 30) // a file read whole for its DWARF
#define LIMIT_DEBUG_SCOPES 64U                     // nested blocks and inlined calls
#define LIMIT_DEBUG_INLINED_CALLS 32U              // shown for one frame
#define LIMIT_DEBUG_LOCATION_VALUES 64U            // on the stack of a variable's expression
#define LIMIT_DEBUG_PLACES 1024U                   // addresses of one function or line
#define LIMIT_DEBUG_DUMP_BYTES (1 * MIB)           // shown by one `x`
#define LIMIT_GDB_PACKET_BYTES (32 * KIB)          // one packet of GDB's protocol
#define LIMIT_GDB_LIBRARIES 4096U                  // entries followed in the loader's list
#define LIMIT_GDB_DYNAMIC_ENTRIES 1024U            // searched for that list

// == JIT sessions. The first four are defaults, which SONDE_JIT_* variables replace.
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
#define LIMIT_EPC_MESSAGE_BYTES (1024 * MIB)    // one message of LLVM's, with a whole object
#define LIMIT_EPC_FRAMES_MS 3000                // for objects that are still being linked

// == Naming
// The largest table or section of a module that is loaded, after decompression.
#define LIMIT_MODULE_SECTION_BYTES (UINT64_C(2048) * MIB)
// Deflate's best ratio; real debug info is far below it.
#define LIMIT_MODULE_EXPANSION 1032U
// Section or program headers in one file.
#define LIMIT_MODULE_HEADERS 65535U
// The start of a note section that is searched for a build id.
#define LIMIT_MODULE_NOTE_BYTES (16 * KIB)
// Descriptors kept for reading debug info later. Further files are opened again by path.
#define LIMIT_MODULE_HELD_FILES 64U
// The size of .gnu_debugdata after decompression, and the memory to decompress it.
#define LIMIT_MINI_DEBUG_INFO_BYTES (256 * MIB)
// Longer symbols are cut, and shown as the file has them.
#define LIMIT_MANGLED_NAME_BYTES (8 * KIB)
// Longer demangled names are cut, and end in "...".
#define LIMIT_DEMANGLED_NAME_BYTES (4 * KIB)
// A symbol that takes longer to demangle is shown as the file has it. Real ones take microseconds.
#define LIMIT_DEMANGLE_CPU_NS 100000000
// Symbols at one address that compete for its name.
#define LIMIT_SYMBOL_ALIASES 256U
// Nesting of DWARF entries, and so of inlined calls.
#define LIMIT_DWARF_DEPTH_LEVELS 256U
// Links followed for a name; real chains have three entries.
#define LIMIT_DWARF_LINKS 8
// Functions within functions in one name, as with lambdas.
#define LIMIT_DWARF_NESTED_FUNCTIONS 4
// Scopes around one function.
#define LIMIT_DWARF_SCOPES 32U
// Address ranges of all units, of one unit's functions, or of one function's inlined calls.
#define LIMIT_DWARF_RANGES (4 << 20)
// Longer lines of a perf map have their names cut.
#define LIMIT_PERF_MAP_LINE_BYTES (4 * KIB)
// Memory for the entries and names of one perf map.
#define LIMIT_PERF_MAP_BYTES (512 * MIB)

// == Profiles that are read and written
// A longer name or path is cut, and ends in "...".
#define LIMIT_PROFILE_TEXT_BYTES (16 * KIB)
// One profile file, read or written, before compression.
#define LIMIT_PROFILE_FILE_BYTES (512 * MIB)
// Rows in any one table of a profile that is read: its strings, functions, stacks and so on.
#define LIMIT_INPUT_TABLE_ROWS 8000000U
// The text that a pprof file's rows refer to, counting each use.
#define LIMIT_PPROF_TEXT_USE_BYTES (512 * MIB)
// The kinds of value in one pprof file.
#define LIMIT_PPROF_SAMPLE_TYPES 64
// The JSON values in a page that is read, where an array or an object counts as several.
#define LIMIT_PAGE_VALUES 16000000U
// The slots of a page's timeline. More are merged, 2, 5, 10, 20... into one.
#define LIMIT_PAGE_SLOTS 2000U
// Distinct call paths, with inlined frames expanded.
#define LIMIT_CALL_TREE_NODES 16000000U
// The work of merging one profile's call paths: a frame, or 16 bytes of a name, is one step.
#define LIMIT_CALL_TREE_STEPS 400000000U
// Symbolic links followed from an output's path, as in the kernel.
#define LIMIT_OUTPUT_SYMLINKS 40

// == `sonde top`
// Updates that one window spans.
#define LIMIT_TOP_WINDOW_UPDATES 600
// The least time between updates.
#define LIMIT_TOP_DELAY_MIN_MS 100
// Remembered stack nodes or threads, past which those that the agent has forgotten are dropped.
#define LIMIT_TOP_TABLE_ROWS (256 * 1024)
// Modules whose names are loaded, past which those with no recent sample are unloaded.
#define LIMIT_TOP_LOADED_MODULES 256
// Modules ever seen, past which the capture starts afresh.
#define LIMIT_TOP_MODULES (64 * 1024)

// == `sonde bench`
// Rounds of one run.
#define LIMIT_BENCH_ROUNDS 1000
// Sampling rates of one run.
#define LIMIT_BENCH_RATES 8
// The length of one measurement.
#define LIMIT_BENCH_DURATION_S 600
// The wait for a process to become ready, or to end after it was told to.
#define LIMIT_BENCH_PATIENCE_MS 60000

// == `sonde serve`
#define LIMIT_HTTP_CONNECTIONS 512U         // at once; more wait to be accepted
#define LIMIT_HTTP_PEER_CONNECTIONS 128U    // from one address; more are closed
#define LIMIT_HTTP_IDLE_S 20U               // for a peer to send or take a byte
#define LIMIT_HTTP_REQUEST_BYTES (32 * KIB) // the request line and headers
#define LIMIT_HTTP_REPLY_BYTES (64 * MIB)   // one profile
#define LIMIT_HTTP_PROFILES 64U             // the most that --max-profiles can be
#define LIMIT_HTTP_PROFILE_S 600U           // the length of a capture
#define LIMIT_HTTP_RATE_HZ 10000U           // its rate
#define LIMIT_HTTP_NAMING_MS 120000U        // past that length, to name and write a profile
#define LIMIT_HTTP_QUERY_MS 5000U           // for the agent's counters or processes
#define LIMIT_HTTP_PEM_BYTES (1 * MIB)      // a certificate chain or a key
#define LIMIT_HTTP_AGENT_WAIT_MS 10000U     // for a private agent to start or stop

// == `sonde push`
#define LIMIT_PUSH_LABELS 16U             // given with --label
#define LIMIT_PUSH_TEXT_BYTES 1024U       // a name, a label or a tenant
#define LIMIT_PUSH_SECRET_BYTES (8 * KIB) // a token or a password
#define LIMIT_PUSH_INTERVAL_S 3600U       // a window's length
#define LIMIT_PUSH_CONNECT_MS 10000U      // to connect
#define LIMIT_PUSH_REQUEST_MS 60000U      // for a whole request
#define LIMIT_PUSH_PARTING_MS 5000U       // for the request in flight at a signal
#define LIMIT_PUSH_BACKOFF_MS 60000U      // between two attempts
#define LIMIT_PUSH_RETRY_AFTER_S 600U     // the longest wait that a server can ask for
#define LIMIT_PUSH_ONCE_ATTEMPTS 4U       // failures in a row, with --once

// == `sonde check`
#define LIMIT_CHECK_CALLS 64U                 // the highest limit of calls that it tries to reach
#define LIMIT_CHECK_LOGIN_MS 120000U          // for the first byte through ssh or a command
#define LIMIT_CHECK_SETTLE_MS 1000U           // for the agent to let go of something
#define LIMIT_CHECK_RECEIVED_BYTES (64 * MIB) // on one connection

// == `sonde call`
#define LIMIT_DUMP_LEVELS 16 // of nested messages; deeper ones are shown as bytes
