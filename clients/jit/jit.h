// What sonde's own programs need of a JIT session beyond sonde/jit.h.
#pragma once

#include "lib/client.h"
#include "proto/jit.pb.h"
#include "sonde/jit.h"

// Zeroed gives a session with no input, whose output goes to this process's own.
struct jit_options {
  uint32_t deadline_ms; // for each request; 0 for the agent's
  bool relays_input;    // this process's standard input becomes the code's
  sonde_jit_output_handler *output;
  sonde_jit_compiler *compile;
  // Runs during every wait, after traffic or a signal and at least once a second.
  void (*turn)(void *context);
  void *context;
};

// Takes over the client's handler of requests.
int jit_open(struct client *client, const struct jit_options *options, struct sonde_jit **opened,
             struct error *error);

// As it was when the session opened.
const sonde_JitInfo *jit_info(const struct sonde_jit *jit);
// Relays input and output, waiting up to `timeout_ms`, or until `other` (may be NULL) is ready.
void jit_poll(struct sonde_jit *jit, struct pollfd *other, int timeout_ms);
// Asks the agent to kill the executor, and does not wait.
void jit_cancel(struct sonde_jit *jit);
// Once true, jit_terminate_session gives the reason at once.
bool jit_has_ended(const struct sonde_jit *jit);
// Ends the session unless it has ended by itself, takes its last output, and says how it ended.
int jit_terminate_session(struct sonde_jit *jit, const sonde_JitEnd **end);
