// Carries a JIT session's requests to its executor, and the answers back.
#pragma once

#include "backends/jit/control.h"

void jit_relay_request(struct sonde_call *call, const struct sonde_method *method,
                       const void *request);
// Takes a CHANNEL_REPLY or CHANNEL_COMPILE. False if the executor had no business sending it.
bool jit_relay_receive(struct jit_session *session, const struct channel_packet *packet,
                       size_t size);
// Sends the next request, if the executor is ready for one.
void jit_relay_advance(struct jit_session *session);
void jit_relay_check_deadlines(struct jit_session *session, uint64_t now_ns);
// Fails every request, and forgets the compiles.
void jit_relay_abandon(struct jit_session *session, int error, const char *sentence);
