// One try of one rule of the protocol on an agent: its random numbers, and its verdict.
#pragma once

#include "lib/client.h"
#include "proto/address.h"

// The agent that is checked.
struct subject {
  const struct address *address; // NULL for a private agent
  char token[LIMIT_TOKEN_BYTES + 1];
  struct client *bystander; // a well-behaved session that lasts for the whole run
  bool is_quick;            // leave out what has to wait for a timeout
};

enum verdict {
  VERDICT_PASS,
  VERDICT_FAIL,
  VERDICT_SKIP,
};

struct trial {
  const struct subject *subject;
  uint64_t random;
  enum verdict verdict;
  struct error detail; // what was seen, or why the rule was skipped; printable
};

struct rule {
  const char *name;
  const char *statement;
  void (*run)(struct trial *trial);
};

// The numbers depend only on the seed and the rule's name, so that a rule can be replayed alone.
struct trial trial_make(const struct subject *subject, const struct rule *rule, uint32_t seed);

// The first verdict stands. Both return false, so that a step can end with either.
bool trial_fail(struct trial *trial, const char *format, ...) PRINTF_LIKE(2);
bool trial_skip(struct trial *trial, const char *format, ...) PRINTF_LIKE(2);

// From `low` to `high`, both included.
uint32_t trial_pick(struct trial *trial, uint32_t low, uint32_t high);
void trial_fill(struct trial *trial, uint8_t *bytes, size_t size);
