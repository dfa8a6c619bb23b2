// The client's way to an agent: a socket, or a child process that carries the bytes.
#pragma once

#include "proto/address.h"
#include <sys/types.h>

struct transport {
  int fd;      // always a socket
  pid_t child; // or 0
  bool is_private;
};

// With no address, starts the `sonded` that lies next to this program, or else in PATH.
int transport_open(const struct address *address, struct transport *transport, struct error *error);

// For a child that has hung up before an agent answered: closes, and says why, by its exit status.
void transport_explain_silence(struct transport *transport, const struct address *address,
                               struct error *error);

// Closes the socket and waits for the child. Returns its wait status, or -1 if there is none.
int transport_close(struct transport *transport);
