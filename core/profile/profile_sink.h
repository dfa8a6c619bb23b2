// Where a profile stream goes: to the client that asked for it, or into a recorder's history.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "modules/module.h"
#include "sonde/backend.h"

struct profile_stream;

struct profile_sink {
  void (*opened)(struct profile_sink *sink, struct profile_stream *stream,
                 const sonde_ProfileStarted *started, uint64_t kernel_buffer_bytes);
  // Frames in the module are about to be written. May add to the description.
  int (*announce)(struct profile_sink *sink, struct module *module, sonde_Module *description);
  // Takes as much as it can. True if that was all.
  bool (*take)(struct profile_sink *sink, struct buffer *backlog);
  // One of these two comes last, after which the stream is gone.
  void (*ended)(struct profile_sink *sink, const sonde_ProfileTotals *totals);
  void (*failed)(struct profile_sink *sink, int error, const char *sentence);
  bool wants_totals; // now and then, as records
};

// The sink for a call. The session may read every module that is announced.
struct call_sink {
  struct profile_sink sink;
  const struct sonde_host *host;
  struct sonde_call *call;
  struct grants *grants;
};

int call_sink_init(struct call_sink *sink, const struct sonde_host *host, struct sonde_call *call);
// Accepts a zeroed one.
void call_sink_free(struct call_sink *sink);

// A sampler, as seen by a backend that runs captures for no client.
struct capture;

struct profile_source {
  // Samples into `sink`, at the least cost and in no hurry, with rings of up to `ring_bytes`.
  // Returns 0, and then ends or fails the sink in a later turn.
  int (*start)(const struct sonde_host *host, const sonde_ProfileRequest *request,
               uint64_t ring_bytes, struct profile_sink *sink, struct capture **capture,
               struct error *error);
  void (*stop)(struct capture *capture);
  // Gives the sink all that has been sampled up to now, soon.
  void (*hurry)(struct capture *capture);
  // Counts time that was spent elsewhere against the capture's CPU budget.
  void (*charge)(struct capture *capture, uint64_t cost_ns);
  uint32_t (*current_hz)(const struct capture *capture);
};
