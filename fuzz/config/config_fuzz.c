// Any bytes as a configuration file. What is accepted must be within the limits that the rest of
// the agent relies on.
#include "budget/memory_budget.h"
#include "daemon/config.h"
#include "daemon/recorder_settings.h"
#include "daemon/settings.h"
#include "fuzz/harness.h"
#include "proto/request_limits.h"
#include <assert.h>
#include <string.h>

static void accepted_check(const struct agent_options *options) {
  assert(!options->memory_budget_bytes ||
         options->memory_budget_bytes >= LIMIT_MEMORY_BUDGET_MIN_BYTES);
  assert(!options->state_bytes || options->state_bytes >= LIMIT_STATE_MIN_BYTES);
  assert(options->recorder_count <= LIMIT_RECORDERS);
  for (size_t i = 0; i < options->recorder_count; i++) {
    const sonde_RecorderStart *recorder = &options->recorders[i];
    assert(recorder_settings_target_count(recorder) == 1);
    assert(recorder->id[0] && recorder->id[0] != '.' && !strchr(recorder->id, '/'));
    for (size_t earlier = 0; earlier < i; earlier++)
      assert(strcmp(options->recorders[earlier].id, recorder->id) != 0);
  }
  for (size_t i = 0; i < options->address_count; i++)
    assert(strlen(options->addresses[i].rest) < strlen(options->addresses[i].text));
}

static unsigned problems_count(const uint8_t *data, size_t size, uint32_t overridden) {
  AUTO_FREE char *text = calloc(size + 1, 1);
  assert(text);
  memcpy(text, data, size);
  struct agent_options options = {0};
  // Past the limit, problems are counted and not logged.
  struct problems problems = {"folder/fuzz.conf", LIMIT_CONFIG_PROBLEMS};
  config_parse(text, size, overridden, &options, &problems);
  if (problems.count == LIMIT_CONFIG_PROBLEMS)
    accepted_check(&options);
  assert(!overridden || !(options.address_count || options.state_folder || options.rights));
  options_free(&options);
  return problems.count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  // A value is checked also when the command line overrides it.
  unsigned alone = problems_count(data, size, 0);
  unsigned overridden = problems_count(data, size, (1U << SETTING_COUNT) - 1);
  assert(alone == overridden);
  return 0;
}
