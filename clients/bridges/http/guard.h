// Who may ask. With a token, whoever has it. Without one the server is on loopback, and answers
// only certain users. The danger then is a web page in such a user's browser: it can send requests
// here, and by making its own name resolve to this address, read the answers.
#pragma once

#include "bridges/http/reply.h"
#include "proto/address.h"

#include <sys/types.h>

// Limit: `--allow-user`. Past it: refused.
#define LIMIT_HTTP_USERS 32U

struct MHD_Connection;

struct guard {
  char token[LIMIT_TOKEN_BYTES + 1]; // padded with zeros; "" for none
  const char *listen_host;
  uid_t
      users[LIMIT_HTTP_USERS + 1]; // besides root and the server's own; the last for sudo's caller
  size_t user_count;
};

// If not, `refusal` says why. A public route tells nothing about the machine.
bool guard_admits(const struct guard *guard, struct MHD_Connection *connection, bool is_public,
                  struct reply *refusal);
