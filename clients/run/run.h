// The course of every command that streams from an agent: connect, hold the COMMAND if there is
// one, start the stream, wait for its end or for a signal, and see the command out.
#pragma once

#include "proto/target.pb.h"
#include "run/launch.h"

// Zeroed is ready for run_connect. A caller with a connection of its own sets `client` instead.
struct run {
  struct client *client;
  const struct interrupts *interrupts; // NULL if signals are the caller's business
  struct launch *launch;               // NULL without a command
  uint64_t duration_ns;   // after which the stream should end by itself; 0 if it need not
  bool distrusts_silence; // gives up on a silent agent even before the end is due
  bool wants_stop;        // for a receiver, which may not call into the client, to set

  struct client_call *call;
  uint64_t start_ns;
  bool owns_client, command_is_target, is_stopping;
};

// `command` ends with NULL, and may be empty or NULL.
int run_connect(struct run *run, const char *address, const char *token_file, char *const *command,
                struct error *error);
// Kills a command that was never released. Closes the connection, if run_connect made it.
void run_free(struct run *run);

// From now on, Ctrl-C stops the stream in order, and a second one gives the agent up.
void run_catch_signals(struct run *run);
// Makes the command the target, unless there is another. Returns whether it did.
bool run_target_command(struct run *run, sonde_Target *target);
// Makes the call, which must outlive the run, and waits for its reply.
int run_start(struct run *run, struct client_call *call, struct error *error);
// Lets the command, if there is one, run. Returns 0, or else the exit status after saying why.
int run_release(struct run *run);

// Does what is due, waiting up to `timeout_ms`, or until `other` (which may be NULL) is ready.
// Returns false once the stream has ended, however it did.
bool run_step(struct run *run, struct pollfd *other, int timeout_ms);
void run_wait(struct run *run);
// Asks the agent to finish. What it has produced still arrives.
void run_stop(struct run *run);
// Says why the stream ended, if that was a failure or the agent's shutdown. Returns whether it did.
bool run_explain_end(const struct run *run);

// Waits for the command. It is first sent SIGTERM if the stream was stopped, or ended with the
// `end_reason` "duration". Returns the command's exit status, or if that is 0, `status`.
int run_finish(struct run *run, const char *end_reason, int status);
