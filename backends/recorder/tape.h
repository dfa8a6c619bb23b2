// The sink of a recorder's capture: cuts the stream into segments, and keeps them within the
// recorder's time and memory.
#pragma once

#include "backends/recorder/archive.h"
#include "backends/recorder/shelf.h"
#include "profile/profile_stream.h"

struct tape {
  const sonde_RecorderStart *settings;
  struct history history;
  struct shelf shelf;
  struct archive archive;
  uint64_t most_bytes; // of the history and the shelf
  uint64_t samples, lost, truncated, cpu_ns, appended_bytes, evicted_segments;
  uint64_t tidied_ns;
  bool is_awaited; // a dump wants the accounts of all that has been taken

  // While there is a capture.
  struct profile_stream *stream;
  sonde_ProfileStarted started;
  uint64_t ring_bytes;
  uint64_t clock_offset_ns;          // from CLOCK_MONOTONIC to Unix time, in the open segment
  uint64_t segment_ns, accounted_ns; // when it began, and how far it has accounts
};

// Borrows `settings`.
int tape_init(struct tape *tape, const struct sonde_host *host,
              const sonde_StoredRecorder *settings, struct store_summary stored);
void tape_free(struct tape *tape);

// What of a memory budget is left for rings and history.
uint64_t tape_usable_bytes(uint64_t memory_budget_bytes);

// The parts of struct profile_sink.
void tape_open(struct tape *tape, struct profile_stream *stream,
               const sonde_ProfileStarted *started, uint64_t ring_bytes);
int tape_announce(struct tape *tape, struct module *module, sonde_Module *description);
void tape_take(struct tape *tape, struct buffer *backlog);
void tape_close(struct tape *tape);

// Frees the oldest segment for the sake of memory. False if there is none.
bool tape_evict(struct tape *tape);
// Up to when it has every sample; UINT64_MAX if no more are coming.
uint64_t tape_complete_unix_ns(const struct tape *tape);
// Fills in the times, the sizes and the counters.
void tape_describe(const struct tape *tape, sonde_Recorder *description);
