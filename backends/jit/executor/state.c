#include "backends/jit/executor/state.h"

sonde_JitInfo server_info;
struct list frames_registrations = LIST_INITIALIZER(frames_registrations);
