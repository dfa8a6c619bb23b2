// One recorder: its settings, and whether it samples, waits for its target or has stopped.
#pragma once

#include "backends/recorder/tape.h"
#include "process/target.h"

enum flight_state {
  FLIGHT_STOPPED,
  FLIGHT_WAITING,   // until it next looks for its target
  FLIGHT_SEARCHING, // for the target, which costs much less than failing to attach
  FLIGHT_ATTACHING,
  FLIGHT_RECORDING,
  FLIGHT_STOPPING,
};

struct flight {
  struct list link;
  sonde_StoredRecorder stored;
  enum flight_state state;
  struct error reason; // why it is not recording
  struct tape tape;

  struct sonde_job *job;
  struct target *probe;
  unsigned failed_attempts;
  uint64_t attempt_ns, attempt_cpu_ns; // when the latest began, and the tape's `cpu_ns` then
  struct capture *capture;
  struct profile_sink sink;
  struct sonde_call *call;       // a Start or a Stop that awaits the outcome
  sonde_StoredRecorder *earlier; // the settings to go back to if that Start fails
  bool is_discarded;
};

void flights_init(const struct sonde_host *host, const struct profile_source *source);
// In the order in which they were made; NULL after the last.
struct flight *flights_next(const struct flight *flight);
// An empty id is the only one, or else "default". NULL with the reason if there is none.
struct flight *flights_find(const char *id, struct error *error);

// A stopped one. Returns 0, -EBUSY past the limit or -ENOMEM.
int flight_new(const sonde_StoredRecorder *stored, struct store_summary summary,
               struct flight **made, struct error *error);
void flight_free(struct flight *flight);

// Starts a stopped one with these settings. With a call, a target that is not there fails it. With
// none, the recorder waits for the target.
void flight_start(struct flight *flight, const sonde_StoredRecorder *stored,
                  struct sonde_call *call);
// With no call, it is the agent that is stopping, and the next one will start the recorder again.
void flight_stop(struct flight *flight, bool discard, struct sonde_call *call);
// Soon, the tape will have everything up to now.
void flight_hurry(struct flight *flight);
bool flight_is_idle(const struct flight *flight);
void flight_describe(const struct flight *flight, sonde_Recorder *description);
