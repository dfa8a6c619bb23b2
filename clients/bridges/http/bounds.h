// The limits of `sonde serve` and `sonde push`.
#pragma once

#include "base/macros.h"

#define LIMIT_HTTP_CONNECTIONS 512U         // at once; more wait to be accepted
#define LIMIT_HTTP_PEER_CONNECTIONS 128U    // from one address; more are closed
#define LIMIT_HTTP_IDLE_S 20U               // for a peer to send or take a byte
#define LIMIT_HTTP_REQUEST_BYTES (32 * KIB) // the request line and headers
#define LIMIT_HTTP_REPLY_BYTES (64 * MIB)   // one profile
#define LIMIT_HTTP_PROFILES 64U             // the most that --max-profiles can be
#define LIMIT_HTTP_PROFILE_S 600U           // the length of a capture
#define LIMIT_HTTP_RATE_HZ 10000U           // its rate
#define LIMIT_HTTP_NAMING_MS 120000U        // past that length, to name and write a profile
#define LIMIT_HTTP_QUERY_MS 5000U           // for the agent's counters or processes
#define LIMIT_HTTP_PEM_BYTES (1 * MIB)      // a certificate chain or a key
#define LIMIT_HTTP_AGENT_WAIT_MS 10000U     // for a private agent to start or stop

#define LIMIT_PUSH_LABELS 16U             // given with --label
#define LIMIT_PUSH_TEXT_BYTES 1024U       // a name, a label or a tenant
#define LIMIT_PUSH_SECRET_BYTES (8 * KIB) // a token or a password
#define LIMIT_PUSH_INTERVAL_S 3600U       // a window's length
#define LIMIT_PUSH_CONNECT_MS 10000U      // to connect
#define LIMIT_PUSH_REQUEST_MS 60000U      // for a whole request
#define LIMIT_PUSH_PARTING_MS 5000U       // for the request in flight at a signal
#define LIMIT_PUSH_BACKOFF_MS 60000U      // between two attempts
#define LIMIT_PUSH_RETRY_AFTER_S 600U     // the longest wait that a server can ask for
#define LIMIT_PUSH_ONCE_ATTEMPTS 4U       // failures in a row, with --once
