// What loading the programs for waits needs besides their object. For a helper.
#pragma once

#include "backends/sampler/bpf/programs/wait_records.h"

void wait_programs_fill_rules(struct frame_rules *rules);
// Whether a tracepoint fires as a thread resumes. If not, that program must be loaded as a kprobe.
bool wait_programs_have_tracepoint(void);
// Returns a descriptor to keep, or a negative errno.
int wait_programs_attach_kprobe(int program_fd);
