// The client's side of one profile: the connection, the command if there is one, the stream, and
// the names.
#pragma once

#include "profile/symbolizer.h"
#include "run/launch.h"

enum capture_mode {
  CAPTURE_MODE_DEFAULT, // by CPU, or by interrupts where perf events are denied
  CAPTURE_MODE_CPU,
  CAPTURE_MODE_WALL,
  CAPTURE_MODE_INTERRUPT,
};

int capture_mode_parse(const char *text, enum capture_mode *mode, struct error *error);
const char *capture_mode_name(enum capture_mode mode);

// The caller zeroes it and fills in the first part.
struct capture {
  sonde_ProfileRequest request;
  char *const *command; // ends with NULL; may be empty
  struct symbol_options symbols;
  enum capture_mode mode; // once started, the one in use
  bool wants_timeline;

  struct client *client;
  const struct interrupts *interrupts;
  struct launch *launch;
  struct client_call call;
  sonde_ProfileStarted started;
  sonde_ProfileTotals final_totals;
  struct recording recording;
  struct symbolizer symbolizer;
  bool is_stopping;
  uint64_t start_ns, end_ns, refreshed_ns, stream_bytes;
};

// Connects and starts sampling. From then on, Ctrl-C stops the capture in order.
int capture_start(struct capture *capture, const char *address, const char *token_file,
                  struct error *error);
// Only starts sampling, for a caller that has set `client`.
int capture_begin(struct capture *capture, struct error *error);
void capture_free(struct capture *capture);

// Does what is due, waiting up to `timeout_ms`, or until `other` (which may be NULL) is ready.
// Returns false once the stream has ended, however it did.
bool capture_step(struct capture *capture, struct pollfd *other, int timeout_ms);
void capture_stop(struct capture *capture);

// The agent's last word, which after a lost connection is an earlier one.
const sonde_ProfileTotals *capture_totals(const struct capture *capture);

// Deals with a command that is still running, and returns the exit status.
int capture_finish(struct capture *capture);
