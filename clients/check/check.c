#include "check/check.h"

#include "check/rules.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static const struct rule *const lists[] = {hello_rules, frame_rules, call_rules, stream_rules,
                                           stress_rules};

static bool is_chosen(const struct rule *rule, const char *only) {
  size_t length = only ? strlen(only) : 0;
  return !only || (strncasecmp(rule->name, only, length) == 0 &&
                   (!rule->name[length] || rule->name[length] == '.'));
}

bool check_has_rule(const char *only) {
  for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
    for (const struct rule *rule = lists[i]; rule->name; rule++)
      if (is_chosen(rule, only))
        return true;
  return false;
}

static bool is_gone(struct client *bystander) {
  struct client_call ping = {.method = sonde_SessionMethod_SESSION_PING};
  client_call(bystander, &ping);
  return client_is_lost(bystander);
}

static int subject_connect(struct subject *subject, const struct check_options *options,
                           struct error *error) {
  if (!subject->address || subject->address->kind != ADDRESS_TCP || !options->token_file)
    return client_connect(options->address, NULL, &subject->bystander, error);
  int result = token_read(options->token_file, subject->token, error);
  if (result < 0)
    return result;
  // The user's file may be a pipe, which can be read only once.
  AUTO_CLOSE int copy = memfd_create("token", MFD_CLOEXEC);
  if (copy < 0 || dprintf(copy, "%s", subject->token) < 0)
    return ERROR(error, -errno, "cannot keep the token: %m");
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", copy);
  return client_connect(options->address, path, &subject->bystander, error);
}

int check_run(const struct check_options *options, check_listener *listen, void *context,
              struct error *error) {
  struct address address;
  struct subject subject = {options->address ? &address : NULL, .is_quick = options->is_quick};
  int result = options->address ? address_parse(options->address, &address, error) : 0;
  if (result == 0)
    result = subject_connect(&subject, options, error);
  if (result < 0)
    return result;

  // Each further rule would wait out its timeout on an agent that hangs.
  const struct rule *fatal = NULL;
  for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
    for (const struct rule *rule = lists[i]; rule->name; rule++) {
      if (!is_chosen(rule, options->only))
        continue;
      struct trial trial = trial_make(&subject, rule, options->seed);
      if (fatal)
        trial_skip(&trial, "the agent has not answered since %s", fatal->name);
      else
        rule->run(&trial);
      listen(context, rule, &trial);
      if (trial.verdict == VERDICT_FAIL && is_gone(subject.bystander))
        fatal = rule;
    }
  client_close(subject.bystander);
  return 0;
}
