// The server's listening socket.
#pragma once

#include "base/error.h"
#include <netinet/in.h>

struct listener {
  char host[256]; // as it was given
  struct sockaddr_storage address;
  socklen_t address_size;
  bool is_loopback;
  char bound[INET6_ADDRSTRLEN + 32]; // once open: HOST:PORT, in numbers
};

// HOST:PORT or [IPv6]:PORT. With no host, it is the loopback address.
int listener_resolve(struct listener *listener, const char *text, struct error *error);
// Returns the socket.
int listener_open(struct listener *listener, struct error *error);

// Whether `host` names this machine whatever DNS says. An IPv6 address is in brackets.
bool host_is_loopback(const char *host);
