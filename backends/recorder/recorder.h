// One recorder: its settings, and whether it samples, waits for its target or has stopped.
#pragma once

#include "backends/recorder/segment_writer.h"
#include "process/target.h"

enum recorder_state {
  RECORDER_STOPPED,
  RECORDER_WAITING,   // until it next looks for its target
  RECORDER_SEARCHING, // for the target, which costs much less than failing to attach
  RECORDER_ATTACHING,
  RECORDER_RECORDING,
  RECORDER_STOPPING,
};

struct recorder {
  struct list link;
  sonde_StoredRecorder stored;
  enum recorder_state state;
  struct error reason; // why it is not recording
  struct segment_writer writer;

  struct sonde_job *job;
  struct target *probe;
  unsigned failed_attempts;
  uint64_t attempt_ns, attempt_cpu_ns; // when the latest began, and the writer's `cpu_ns` then
  uint64_t settling_ns;                // since when it has had a new state to tell, or 0
  struct capture *capture;
  struct profile_sink sink;
  struct sonde_call *call;       // a Start or a Stop that awaits the outcome
  sonde_StoredRecorder *earlier; // the settings to go back to if that Start fails
  bool is_discarded;
};

void recorders_init(const struct sonde_host *host, const struct profile_source *source);
// In the order in which they were made; NULL after the last.
struct recorder *recorders_next(const struct recorder *recorder);
// An empty id is the only one, or else "default". NULL with the reason if there is none.
struct recorder *recorders_find(const char *id, struct error *error);

// A stopped one. Returns 0, -EBUSY past the limit or -ENOMEM.
int recorder_new(const sonde_StoredRecorder *stored, struct store_summary summary,
                 struct recorder **made, struct error *error);
void recorder_free(struct recorder *recorder);

// Starts a stopped one with these settings. With a call, a target that is not there fails it. With
// none, the recorder waits for the target.
void recorder_start(struct recorder *recorder, const sonde_StoredRecorder *stored,
                    struct sonde_call *call);
// With no call, it is the agent that is stopping, and the next one will start the recorder again.
void recorder_stop(struct recorder *recorder, bool discard, struct sonde_call *call);
// Whether the history has every sample up to that time. If not, it soon will.
bool recorder_catch_up(struct recorder *recorder, uint64_t unix_ns);
// Whether the symbol snapshots that were due at that time are made, or no longer worth the wait.
bool recorder_has_kept_names(const struct recorder *recorder, uint64_t time_ns);
// Gives the state folder all that memory has of it, once more.
void recorder_store_again(struct recorder *recorder);
bool recorder_is_idle(const struct recorder *recorder);
void recorder_describe(const struct recorder *recorder, sonde_Recorder *description);
