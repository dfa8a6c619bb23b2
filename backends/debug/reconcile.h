// The job that brings a debugged process in line with its record: it stops and resumes threads,
// reads modules, reports stops and runs the queued requests. Each part can be repeated, so the job
// may give way anywhere. It frees the record once no session or thread is left.
#pragma once

#include "backends/debug/debuggee.h"

// Becomes `debuggee_current`. NULL when out of memory.
struct debuggee *debuggee_new(uint32_t pid);

// `request` begins with the pid.
void debuggee_queue(struct sonde_call *call, const void *request, size_t size,
                    int (*run)(struct task *task, struct error *error));
