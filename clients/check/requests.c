#include "check/requests.h"

#include "proto/agent.pb.h"
#include "proto/debug.pb.h"
#include "proto/jit.pb.h"
#include "proto/symbols.pb.h"
#include "sonde/backend.h"

enum {
  FIRST_UNKNOWN_NUMBER = 0xf000,
};

static const struct {
  const char *service;
  uint16_t method;
  uint32_t right;
} harmless[HARMLESS_COUNT] = {
    [HARMLESS_GET_STATUS] = {"agent", sonde_AgentMethod_AGENT_GET_STATUS, SONDE_RIGHT_STATUS},
    [HARMLESS_LIST_PROCESSES] = {"agent", sonde_AgentMethod_AGENT_LIST_PROCESSES,
                                 SONDE_RIGHT_STATUS},
    [HARMLESS_READ_MODULE] = {"symbols", sonde_SymbolsMethod_SYMBOLS_READ_MODULE,
                              SONDE_RIGHT_PROFILE},
    [HARMLESS_DEBUG_STATUS] = {"debug", sonde_DebugMethod_DEBUG_GET_STATUS, SONDE_RIGHT_DEBUG},
    [HARMLESS_JIT_INFO] = {"jit", sonde_JitMethod_JIT_GET_REMOTE_INFO, SONDE_RIGHT_EXECUTE},
};

struct frame request_unknown(struct peer *peer) {
  uint32_t number = trial_pick(peer->trial, FIRST_UNKNOWN_NUMBER, UINT16_MAX);
  bool as_service = trial_pick(peer->trial, 0, 1);
  for (size_t i = 0; i < peer->hello.services_count; i++)
    as_service &= (uint16_t)peer->hello.services[i].id != number;
  return as_service ? request_make(number, 1) : request_make(SESSION_SERVICE_ID, number);
}

bool request_find(const struct peer *peer, enum harmless_method method, struct frame *request) {
  for (size_t i = 0; i < peer->hello.services_count; i++)
    if (strcmp(peer->hello.services[i].name, harmless[method].service) == 0) {
      *request = request_make(peer->hello.services[i].id, harmless[method].method);
      return true;
    }
  return false;
}

bool request_is_allowed(const struct peer *peer, enum harmless_method method) {
  return peer->hello.rights & harmless[method].right;
}

bool peer_open_for(struct peer *peer, struct trial *trial, enum harmless_method method,
                   struct frame *request) {
  if (!peer_open(peer, trial))
    return false;
  if (request_find(peer, method, request) && request_is_allowed(peer, method))
    return true;
  trial_skip(trial, "this needs the '%s' service, and the right to it", harmless[method].service);
  return false;
}
