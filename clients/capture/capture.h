// The client's side of one profile: the run, the stream, and the names.
#pragma once

#include "heap/estimate.h"
#include "profile/heap_profile.h"
#include "profile/recording.h"
#include "profile/symbolizer.h"
#include "run/run.h"

enum capture_mode {
  CAPTURE_MODE_CPU,
  CAPTURE_MODE_WALL,
  CAPTURE_MODE_INTERRUPT,
  CAPTURE_MODE_MEMORY,
};

// Refuses memory mode, which only `record` has.
int capture_mode_parse(const char *text, enum capture_mode *mode, struct error *error);
const char *capture_mode_name(enum capture_mode mode);

// The caller zeroes it and fills in the first part.
struct capture {
  sonde_ProfileRequest request;
  char *const *command; // ends with NULL; may be empty
  struct symbol_options symbols;
  enum capture_mode mode;
  enum profile_times times;
  // May be NULL. Points `call` at another service, whose request holds this one.
  void (*redirect)(struct capture *capture, const sonde_ProfileRequest *request);
  enum heap_value heap_value; // to show in memory mode
  uint32_t slowdown_ppm;      // that its probes may cause; 0 for the default

  struct run run;
  struct client_call call;
  sonde_ProfileStarted started;
  sonde_ProfileTotals final_totals;
  struct recording recording;
  struct symbolizer symbolizer;
  struct heap_observations heap;
  struct heap_estimate estimate; // by capture_build_profile
  uint64_t end_ns, refreshed_ns, stream_bytes;
  uint32_t shown_notices;
};

// Connects and starts sampling. From then on, Ctrl-C stops the capture in order. A command waits
// for run_release.
int capture_start(struct capture *capture, const char *address, const char *token_file,
                  struct error *error);
// Only starts sampling, for a caller that has set `run.client`.
int capture_begin(struct capture *capture, struct error *error);
// Drops the stream and all that it brought, and starts another for the rest of the duration.
// Returns false, having done nothing, if the end is near.
bool capture_restart(struct capture *capture);
void capture_free(struct capture *capture);

// Adds what the user can do, if the failure was a denial of perf events.
void capture_name_ways_forward(int result, bool can_interrupt, struct error *error);

// As run_step, and keeps the names up to date.
bool capture_step(struct capture *capture, struct pollfd *other, int timeout_ms);
// Logs what the agent has had to say since the last call.
void capture_show_notices(struct capture *capture);

// The agent's last word, which after a lost connection is an earlier one.
const sonde_ProfileTotals *capture_totals(const struct capture *capture);
