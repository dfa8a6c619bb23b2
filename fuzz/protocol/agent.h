// The real agent, from its start to its exit, without its options and listeners.
#pragma once

#include "session/registry.h"

#define AGENT_TOKEN "secret"

struct file;

enum agent_setup {
  SETUP_UNPRIVILEGED = 1 << 0,
  SETUP_NO_COUNTERS = 1 << 1,
  SETUP_STATE_FOLDER = 1 << 2,
  SETUP_CPU_BUDGET = 1 << 3,
  SETUP_MEMORY_BUDGET = 1 << 4,
  SETUP_PRIVATE = 1 << 5,
};

extern struct registry agent_registry;

void agent_start(uint8_t setup);
// Takes over both files, which may be one. Over TCP the client needs the token.
void agent_connect(struct file *in, struct file *out, uint32_t rights, bool is_tcp);
// One turn of the loop, and one move of every other process. False if nothing happened.
bool agent_turn(void);
// Moves the clock to the next timer, but not past `limit_ns`.
void agent_sleep(uint64_t limit_ns);
// As SIGTERM does. A second time it drops the sessions, as a second SIGINT does.
void agent_shut_down(void);
// Every client must have gone. Checks that everything ends, and that nothing is left.
void agent_stop(void);
