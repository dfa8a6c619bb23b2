// The way of every sample, from its source to the stream: throttle, track, walk, encode.
#pragma once

#include "profile/parked.h"
#include "profile/source.h"
#include "profile/throttle.h"
#include "profile/wall.h"

// For a source.

// Both return 0 once they have taken it, or -EAGAIN: yield the same again in a later turn.
int source_yield(struct sample_source *source, struct raw_sample *raw);
int source_yield_sideband(struct sample_source *source, const struct sideband *sideband);

// The steps of source_yield, for a source that must see a stack before it is sent. Nothing is
// thinned. If the client has no room, source_admit counts a sample as lost and returns false.
bool source_admit(struct sample_source *source);
// Returns 0, -ENOMEM, or as walker_walk. The sample is valid until the next walk.
int source_walk(struct sample_source *source, struct raw_sample *raw, struct sample *sample);
void source_emit(struct sample_source *source, const struct sample *sample);

// For a source that can wait for the client instead.
bool source_has_room(const struct sample_source *source);
// A record of the source's own service, in its place among the samples.
void source_add_record(struct sample_source *source, unsigned record, const pb_msgdesc_t *type,
                       const void *message);
// CPU time of a child that works for the source, which counts as the agent's.
void source_charge_child(struct sample_source *source, uint64_t cpu_ns);

// Counts samples that were taken and cannot be yielded.
void source_lose(struct sample_source *source, const char *reason, uint64_t count);
// Counts anything else that lowers the quality, in its own unit.
void source_warn(struct sample_source *source, const char *what, uint64_t count);
// Has the engine call the hook that is due, in the next turn.
void source_wake(struct sample_source *source);

// For the engine, which owns what this points to.
struct pipeline {
  struct walker *walker;
  struct profile_stream *stream;
  struct wall *wall; // NULL unless the capture is by wall clock
  // If set, it is given the samples of running threads in place of the stream.
  void (*take_running)(struct sample_source *taker, const struct sample *sample);
  struct sample_source *taker;
  struct parked_samples parked;
  uint32_t chosen_multiple;  // for a sample whose walk is unfinished
  bool is_repeat;            // likewise, for a wait or a waker
  struct measured_wait wait; // that one's, as the wall clock has completed it
  uint32_t loading_pid;      // of an unfinished SIDEBAND_PROCESS
  uint64_t first_ns;         // earlier samples are from before the capture
  uint64_t sampled_ns;       // the CPU time that the delivered samples stand for
  uint64_t orphans_ns; // about how much of that was in processes that have left the target's tree
};

// Walks the samples that waited for a helper. Those from before `overdue_ns` wait no longer.
// Returns 0 if none is left, -EAGAIN or -EINPROGRESS.
int pipeline_resume(struct sample_source *source, uint64_t overdue_ns);
