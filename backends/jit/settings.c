#include "backends/jit/settings.h"

#include "base/text.h"
#include "process/confine.h"
#include <errno.h>
#include <string.h>

// Limit: an executor's resident memory, by default. Past it: the session ends.
#define LIMIT_JIT_MEMORY_MIB 1024U
// Limit: an executor's CPU time, by default. Past it: the session ends.
#define LIMIT_JIT_CPU_S 3600U
// Limit: one request, by default. Past it: the session ends.
#define LIMIT_JIT_DEADLINE_S 600U
// Limit: an executor's threads, by default. Past it: the session ends.
#define LIMIT_JIT_THREADS 64U

// Leaves `*value` alone if the variable is unset or blank.
static int number_read(const char *name, uint32_t most, uint32_t *value, struct error *error) {
  char copy[64];
  TEXT_COPY(copy, getenv(name) ?: "");
  const char *text = text_trim(copy);
  uint64_t number = *value;
  if (text[0] && (text_to_u64(text, most, &number) < 0 || !number))
    return ERROR(error, -EINVAL, "the agent's %s is '%s'; give a whole number from 1 to %u", name,
                 text, most);
  *value = (uint32_t)number;
  return 0;
}

static int allowances_read(sonde_JitLimits *limits, struct error *error) {
  char copy[256], *rest = copy;
  TEXT_COPY(copy, getenv("SONDE_JIT_ALLOW") ?: "");
  while (rest) {
    const char *word = text_trim(strsep(&rest, ","));
    if (strcasecmp(word, "network") == 0)
      limits->network = true;
    else if (strcasecmp(word, "io_uring") == 0)
      limits->io_uring = true;
    else if (word[0])
      return ERROR(error, -EINVAL,
                   "the agent's SONDE_JIT_ALLOW has '%s'; it takes network and io_uring", word);
  }
  return 0;
}

int jit_settings_read(struct executor_settings *settings, struct error *error) {
  *settings = (struct executor_settings){
      .version = SONDE_VERSION,
      .limits = {.cpu_seconds = LIMIT_JIT_CPU_S, .threads = LIMIT_JIT_THREADS},
      .uid = CONFINE_NOBODY};
  sonde_JitLimits *limits = &settings->limits;
  uint32_t memory_mib = LIMIT_JIT_MEMORY_MIB, deadline_s = LIMIT_JIT_DEADLINE_S;
  if (number_read("SONDE_JIT_MEMORY_MIB", 16 * MIB, &memory_mib, error) < 0 ||
      number_read("SONDE_JIT_CPU_SECONDS", INT32_MAX, &limits->cpu_seconds, error) < 0 ||
      number_read("SONDE_JIT_DEADLINE_SECONDS", UINT32_MAX / 1000, &deadline_s, error) < 0 ||
      number_read("SONDE_JIT_THREADS", 64 * KIB, &limits->threads, error) < 0 ||
      number_read("SONDE_JIT_UID", UINT32_MAX - 1, &settings->uid, error) < 0)
    return -EINVAL;
  limits->memory_bytes = (uint64_t)memory_mib * MIB;
  limits->deadline_ms = deadline_s * 1000;
  return allowances_read(limits, error);
}
