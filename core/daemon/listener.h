// A listening socket, and the rules for who may come in through it.
#pragma once

#include "daemon/options.h"
#include "session/registry.h"

struct listener;

// Borrows its arguments.
int listener_open(const struct address *address, const struct agent_options *options,
                  struct registry *registry, struct listener **opened, struct error *error);
// Stops accepting, and removes a Unix socket's file. Accepts NULL.
void listener_close(struct listener *listener);

// How often accepting was paused for want of descriptors or memory.
uint64_t listeners_pause_count(void);
