// Every system call that the interrupter makes on a thread. Failures are negative errno.
#pragma once

#include "profile/walk.h"

// Whether this agent may trace the thread. Does nothing to it.
int tracee_check(uint32_t tid);

// Attaches and asks for a stop, which the reaper then reports. -EBUSY if the process is in exec.
int tracee_interrupt(uint32_t tid);
// For a thread that has yet to stop.
bool tracee_is_ours(uint32_t tid);

// Fills in the sample's registers and their kind.
int tracee_read_registers(uint32_t tid, struct raw_sample *sample);
// Detaches from a thread that stopped with this wait status, undoing what the stop did to it.
int tracee_resume(uint32_t tid, int status);

// Puts off the agent's own job-control stops, which would keep a thread suspended along with it.
void tracee_defer_own_stops(bool defer);

// The sum of proc_mapping_fingerprint over the thread's process.
int tracee_code_fingerprint(uint32_t tid, uint64_t *fingerprint);

struct tracee_usage {
  uint64_t cpu_ns; // exact only while the thread is off its CPU
  uint64_t turns;  // how often it has been given one
};

// Zeroes if the kernel keeps no such figures.
struct tracee_usage tracee_read_usage(uint32_t pid, uint32_t tid);
// The same, through a descriptor that is kept. -1 if it cannot be opened.
int tracee_open_usage(uint32_t pid, uint32_t tid);
struct tracee_usage tracee_reread_usage(int fd);
