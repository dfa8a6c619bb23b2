// A conformance and robustness run against a live agent. It has at most two connections at a time,
// and sends only what check/requests.h can make.
#pragma once

#include "check/trial.h"

struct check_options {
  const char *address, *token_file; // both may be NULL
  const char *only;                 // a rule or a group of rules; NULL for all
  uint32_t seed;
  bool is_quick;
};

typedef void check_listener(void *context, const struct rule *rule, const struct trial *trial);

// Whether `only` names any rule.
bool check_has_rule(const char *only);

// Tells the listener of each verdict. Fails only if the agent cannot be reached at all.
int check_run(const struct check_options *options, check_listener *listen, void *context,
              struct error *error);
