// A capture of an executor, on the connection that its session already has.
#pragma once

#include "capture/capture.h"
#include "formats/output.h"

// Zeroed is no profile at all, which every function here accepts.
struct profiling {
  const char *path;
  const struct profile_format *format;
  struct output_file *file;
  struct capture capture;
  bool is_running;
};

// Proves that `path` can be written. -EINVAL if it has no known extension.
int profiling_prepare(struct profiling *profiling, struct error *error);
int profiling_start(struct profiling *profiling, struct client *client, uint32_t pid,
                    struct error *error);
// Does what is due, without waiting.
void profiling_step(struct profiling *profiling);
// Takes the last samples.
void profiling_stop(struct profiling *profiling);
// Writes the file and the summary. Returns an exit status.
int profiling_write(struct profiling *profiling, const char *title);
// Before the client is closed.
void profiling_free(struct profiling *profiling);
