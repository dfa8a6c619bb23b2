#include "backends/jit/ending.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

void jit_ending_explain(sonde_JitEnd *end, const sonde_JitLimits *limits, const char *last_words) {
  char *out = end->message;
  size_t size = sizeof end->message;
  int signal = (int)end->signal;
  if (!signal) {
    end->reason = sonde_JitEndReason_JIT_END_EXITED;
    snprintf(out, size, "the JIT code exited with status %u", end->code);
  } else if (signal == SIGSYS) {
    end->reason = sonde_JitEndReason_JIT_END_PROCESS_LIMIT;
    snprintf(out, size,
             "the JIT code tried to start a process, and its process limit is one; use threads");
  } else if (signal == SIGXCPU) {
    end->reason = sonde_JitEndReason_JIT_END_CPU_LIMIT;
    snprintf(out, size,
             "the JIT code used up its CPU limit of %u s (the agent's SONDE_JIT_CPU_SECONDS)",
             limits->cpu_seconds);
  } else {
    end->reason = sonde_JitEndReason_JIT_END_CRASHED;
    snprintf(out, size, "the JIT code %s signal %d (SIG%s, %s)%s%s",
             signal == SIGKILL ? "was killed by" : "crashed with", signal,
             sigabbrev_np(signal) ?: "RT", sigdescr_np(signal) ?: "Real-time signal",
             last_words[0] ? " " : "", last_words);
  }
}

int jit_ending_error(const sonde_JitEnd *end) {
  switch (end->reason) {
  case sonde_JitEndReason_JIT_END_TERMINATED:
    return -ECANCELED;
  case sonde_JitEndReason_JIT_END_DEADLINE:
    return -ETIMEDOUT;
  case sonde_JitEndReason_JIT_END_MEMORY_LIMIT:
  case sonde_JitEndReason_JIT_END_CPU_LIMIT:
  case sonde_JitEndReason_JIT_END_PROCESS_LIMIT:
    return -ENOSPC;
  default:
    return -EIO;
  }
}
