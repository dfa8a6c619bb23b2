// The sink of a recorder's capture: cuts the stream into segments, and keeps them within the
// recorder's time and memory.
#pragma once

#include "backends/recorder/archive.h"
#include "backends/recorder/module_cache.h"
#include "profile/profile_stream.h"

struct segment_writer {
  const sonde_RecorderStart *settings;
  struct history history;
  struct module_cache cache;
  struct archive archive;
  uint64_t most_bytes; // of the history and the module cache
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
int segment_writer_init(struct segment_writer *writer, const struct sonde_host *host,
                        const sonde_StoredRecorder *settings, struct store_summary stored);
void segment_writer_free(struct segment_writer *writer);

// What of a memory budget is left for rings and history.
uint64_t segment_writer_usable_bytes(uint64_t memory_budget_bytes);

// The parts of struct profile_sink.
void segment_writer_open(struct segment_writer *writer, struct profile_stream *stream,
                         const sonde_ProfileStarted *started, uint64_t ring_bytes);
int segment_writer_announce(struct segment_writer *writer, struct module *module,
                            sonde_Module *description);
void segment_writer_take(struct segment_writer *writer, struct buffer *backlog);
void segment_writer_close(struct segment_writer *writer);

// Frees the oldest segment for the sake of memory. False if there is none.
bool segment_writer_evict(struct segment_writer *writer);
// Up to when it has every sample; UINT64_MAX if no more are coming.
uint64_t segment_writer_complete_unix_ns(const struct segment_writer *writer);
// Fills in the times, the sizes and the counters.
void segment_writer_describe(const struct segment_writer *writer, sonde_Recorder *description);
