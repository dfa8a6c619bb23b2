// Every request that a check can send. None changes anything in the agent or on its machine, even
// if the agent fails to refuse one that it should.
#pragma once

#include "check/frames.h"
#include "check/peer.h"

// A number that no service has, or a method far above those of service 0. Never a guess at a
// method of another service, which may be a plug-in's.
struct frame request_unknown(struct peer *peer);

enum harmless_method {
  HARMLESS_GET_STATUS,
  HARMLESS_LIST_PROCESSES,
  HARMLESS_READ_MODULE, // finds nothing, as a check's sessions are told of no module
  HARMLESS_DEBUG_STATUS,
  HARMLESS_JIT_INFO, // finds nothing, as they open no JIT session
  HARMLESS_COUNT,
};

// False if the agent lacks the service.
bool request_find(const struct peer *peer, enum harmless_method method, struct frame *request);
bool request_is_allowed(const struct peer *peer, enum harmless_method method);
// Opens the peer and finds a method that it may call. Otherwise the trial has its verdict.
bool peer_open_for(struct peer *peer, struct trial *trial, enum harmless_method method,
                   struct frame *request);
