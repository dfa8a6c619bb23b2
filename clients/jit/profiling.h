// A capture of an executor, on the connection that its session already has.
#pragma once

#include "capture/capture.h"
#include "capture/destinations.h"

// Zeroed, with no output added, is no profile at all, which every function here accepts.
struct profiling {
  struct destinations outputs;
  struct capture capture;
  bool is_running;
};

int profiling_start(struct profiling *profiling, struct client *client, uint32_t pid,
                    struct error *error);
// Does what is due, without waiting.
void profiling_step(struct profiling *profiling);
// Takes the last samples.
void profiling_stop(struct profiling *profiling);
// Writes the files and the summary. Returns an exit status.
int profiling_write(struct profiling *profiling, const char *title);
// Before the client is closed.
void profiling_free(struct profiling *profiling);
