#include "backends/debug/strays.h"

#include "backends/debug/debug_system.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include <errno.h>
#include <sys/ptrace.h>

enum {
  RETRY_MS = 5
};

static const struct sonde_host *host;
static struct sonde_job *job;
static uint32_t strays[1024];
static size_t stray_count;

// Only a thread that is still ours can be interrupted.
static bool try_to_release(uint32_t tid) {
  return debug_ptrace(PTRACE_DETACH, tid, 0, 0) == 0 ||
         debug_ptrace(PTRACE_INTERRUPT, tid, 0, 0) < 0;
}

static void strays_retry(void *context UNUSED) {
  for (size_t i = stray_count; i--;)
    if (try_to_release(strays[i]))
      strays[i] = strays[--stray_count];
  if (stray_count)
    host->job_at(job, clock_now_ns() + RETRY_MS * NS_PER_MS);
}

int strays_init(const struct sonde_host *given) {
  host = given;
  job = host->job_new(strays_retry, NULL);
  return job ? 0 : -ENOMEM;
}

void strays_deinit(void) {
  host->job_free(job);
}

void stray_release(uint32_t tid) {
  if (try_to_release(tid))
    return;
  if (stray_count == ARRAY_SIZE(strays)) {
    log_error("out of memory; thread %u stays stopped until the agent exits", tid);
    return;
  }
  strays[stray_count++] = tid;
  host->job_at(job, 0);
}

void stray_forget(uint32_t tid) {
  for (size_t i = stray_count; i--;)
    if (strays[i] == tid)
      strays[i] = strays[--stray_count];
}
