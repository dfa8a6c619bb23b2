// Holds one connection to the rules of the protocol. It learns everything from the bytes that pass,
// so it follows a mutated conversation as well as a sound one.
#pragma once

#include "fuzz/protocol/accounts.h"
#include "fuzz/protocol/kernel/kernel.h"
#include "proto/frame.h"
#include "sonde/backend.h"

enum {
  LEDGER_CALLS = 256
};

struct ledger_call {
  struct frame request; // without its body
  const struct sonde_method *method;
  bool is_denied, is_streaming;
  uint64_t credit;
  struct accounts accounts;
};

struct ledger {
  uint32_t rights;
  bool needs_token, has_greeted, is_welcome, is_over;
  bool is_broken;                         // the client has sent something that is no frame
  bool is_swamped;                        // with more calls than are kept here
  struct bytes sent, received;            // that make no whole frame yet
  struct ledger_call calls[LEDGER_CALLS]; // oldest first
  size_t call_count;
  uint32_t questions[LEDGER_CALLS]; // the ids of the agent's own calls
  size_t question_count;
};

void ledger_sent(struct ledger *ledger, const uint8_t *bytes, size_t size);
void ledger_received(struct ledger *ledger, const uint8_t *bytes, size_t size);
void ledger_free(struct ledger *ledger);
// A hash of all that every connection has received since the last call.
uint64_t ledgers_take_digest(void);
