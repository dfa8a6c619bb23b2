// All that a JIT session reads from others: the LLVM bridge's messages, objects, EH frames, and
// what passes between a client and an executor.
// Nothing may outlive a session.
#include "fuzz/jit/parts.h"

HARNESS_OF_PARTS({'e', run_eh_frame}, {'l', run_linker}, {'o', run_objects}, {'r', run_relay})
