// What jit.c, which has the session, shares with requests.c.
#pragma once

#include "jit/jit.h"

struct sonde_jit {
  struct client *client;
  struct jit_options options;
  struct client_call open;
  sonde_JitInfo info;
  struct sonde_jit_target target;
  sonde_JitEnd end;
  struct buffer pending; // the start of a record
  int output_result;     // once it is below 0, output is dropped
  struct error error;
};

// One step of a wait.
void jit_turn(struct sonde_jit *jit);
// Waits until a started call is done, and keeps its error.
int jit_wait(struct sonde_jit *jit, struct client_call *call);
