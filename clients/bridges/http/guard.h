// Who may ask. With a token, whoever has it. Without one the server is on loopback, where the
// danger is a web page in a browser on the same machine: it can send requests here, and by making
// its own name resolve to this address, read the answers.
#pragma once

#include "bridges/http/reply.h"
#include "proto/address.h"

struct MHD_Connection;

struct guard {
  char token[LIMIT_TOKEN_BYTES + 1]; // padded with zeros; "" for none
  const char *listen_host;
};

// If not, `refusal` says why. A public route tells nothing about the machine.
bool guard_admits(const struct guard *guard, struct MHD_Connection *connection, bool is_public,
                  struct reply *refusal);
