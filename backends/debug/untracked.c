#include "backends/debug/untracked.h"

#include "backends/debug/debug_system.h"
#include "base/clock.h"
#include "base/macros.h"
#include <errno.h>
#include <sys/ptrace.h>

enum {
  RETRY_MS = 5
};

static const struct sonde_host *host;
static struct sonde_job *job;
static uint32_t tids[1024];
static size_t tid_count;

// Only a thread that is still ours can be interrupted.
static bool try_to_release(uint32_t tid) {
  return debug_ptrace(PTRACE_DETACH, tid, 0, 0) == 0 ||
         debug_ptrace(PTRACE_INTERRUPT, tid, 0, 0) < 0;
}

static void untracked_retry(void *context UNUSED) {
  for (size_t i = tid_count; i--;)
    if (try_to_release(tids[i]))
      tids[i] = tids[--tid_count];
  if (tid_count)
    host->job_at(job, clock_now_ns() + RETRY_MS * NS_PER_MS);
}

int untracked_init(const struct sonde_host *given) {
  host = given;
  job = host->job_new(untracked_retry, NULL);
  return job ? 0 : -ENOMEM;
}

void untracked_release(uint32_t tid) {
  // With no room, it stays stopped until the tracer exits.
  if (try_to_release(tid) || tid_count == ARRAY_SIZE(tids))
    return;
  tids[tid_count++] = tid;
  host->job_at(job, 0);
}

void untracked_forget(uint32_t tid) {
  for (size_t i = tid_count; i--;)
    if (tids[i] == tid)
      tids[i] = tids[--tid_count];
}

bool untracked_are_waiting(void) {
  return tid_count;
}
