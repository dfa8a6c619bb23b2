// Where an agent listens or is reached, and the token that goes with a TCP address.
#pragma once

#include "base/error.h"
#include <netdb.h>
#include <sys/un.h>

// Limit: a token, also of `sonde serve`. Past it: the file is refused.
#define LIMIT_TOKEN_BYTES 255U

// Where the system service listens.
#define SYSTEM_SOCKET_PATH "/run/sonde.sock"

#define DEPLOY_PREFIX "deploy:"

enum address_kind {
  ADDRESS_UNIX,
  ADDRESS_TCP,
  ADDRESS_SSH,
  ADDRESS_EXEC,
};

struct address {
  enum address_kind kind;
  bool deploys;     // the ssh or exec address leads to a shell, which is given an agent
  const char *text; // the whole address; borrowed
  const char *rest; // after the scheme
  struct sockaddr_un unix_socket;
  char host[256], port[6];
};

int address_parse(const char *text, struct address *address, struct error *error);

// Looks up a TCP address. Free the result with freeaddrinfo.
int address_resolve(const struct address *address, bool to_listen, struct addrinfo **found,
                    struct error *error);

// No Nagle, and keepalive probes that notice a vanished peer within about a minute.
void address_tune_tcp(int fd);

// Ignores a byte-order mark and surrounding white space.
int token_read(const char *path, char token[static LIMIT_TOKEN_BYTES + 1], struct error *error);
