// Holds one connection to the rules of the protocol. It learns everything from the bytes that pass,
// so it follows a mutated conversation as well as a sound one.
#pragma once

#include "fuzz/protocol/accounts.h"
#include "fuzz/protocol/kernel/kernel.h"
#include "proto/frame.h"
#include "sonde/backend.h"

enum {
  ORACLE_CALLS = 256
};

struct oracle_call {
  struct frame request; // without its body
  const struct sonde_method *method;
  bool is_denied, is_streaming;
  uint64_t credit;
  struct accounts accounts;
};

struct oracle {
  uint32_t rights;
  bool needs_token, has_greeted, is_admitted, is_over;
  bool is_broken;                         // the client has sent something that is no frame
  bool is_swamped;                        // with more calls than are kept here
  struct bytes sent, received;            // that make no whole frame yet
  struct oracle_call calls[ORACLE_CALLS]; // oldest first
  size_t call_count;
  uint32_t questions[ORACLE_CALLS]; // the ids of the agent's own calls
  size_t question_count;
};

void oracle_sent(struct oracle *oracle, const uint8_t *bytes, size_t size);
void oracle_received(struct oracle *oracle, const uint8_t *bytes, size_t size);
void oracle_free(struct oracle *oracle);
// A hash of all that every connection has received since the last call.
uint64_t oracles_take_digest(void);
