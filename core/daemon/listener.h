// A listening socket, and the rules for who may come in through it.
#pragma once

#include "daemon/options.h"
#include "session/registry.h"

struct listener;

// Borrows its arguments.
int listener_open(const struct address *address, const struct agent_options *options,
                  struct registry *registry, struct listener **opened, struct error *error);
// Serves a socket that already listens, under the same rules. Owns `fd`, also on failure.
int listener_adopt(int fd, const struct agent_options *options, struct registry *registry,
                   struct listener **opened, struct error *error);
// Whether it listens on the address that is written this way. Accepts NULL.
bool listener_has_address(const struct listener *listener, const struct address *address);
// Stops accepting, and removes a socket file that listener_open made. Accepts NULL.
void listener_close(struct listener *listener);

// The two rules for a TCP address, which `text` names in an error.
int listener_check_token(const char *text, const struct agent_options *options,
                         struct error *error);
int listener_check_plaintext(const struct sockaddr *address, const char *text,
                             const struct agent_options *options, struct error *error);

// How often accepting was paused for want of descriptors or memory.
uint64_t listeners_pause_count(void);
