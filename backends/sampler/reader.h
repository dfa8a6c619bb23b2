// Turns the records of a capture's rings into history for the tracker and stacks for the stream.
#pragma once

#include "backends/sampler/pace.h"
#include "backends/sampler/rings.h"
#include "backends/sampler/wall.h"
#include "process/target.h"
#include "profile/profile_stream.h"

// Borrows everything that it points to.
struct reader {
  struct rings *rings;
  struct target *target;
  struct tracker *tracker;
  struct walker *walker;
  struct profile_stream *stream;
  struct wall *wall; // NULL unless the capture is by wall clock
  struct pace *pace;
  uint32_t chosen_multiple; // for a sample whose walk is unfinished
  uint64_t fixed_period;
  // A thread born during the attach may have both inherited events and its own.
  bool may_see_twice;
  bool is_in_pass;
  uint64_t pass_ns;      // when the latest pass began
  uint64_t complete_ns;  // when the latest finished one did
  uint64_t new_stack_ns; // when a thread or a program was last seen to start
  uint64_t samples, second_sightings;
  uint64_t lost_samples, lost_history; // as far as lost records have told
  uint64_t *told_losses; // of samples, for each CPU; NULL unless they can be made up for
  bool knows_all_losses; // so lost records tell nothing new
};

// Reads all that had been written when the pass began. -EAGAIN: go on in a later turn.
int reader_drain(struct reader *reader, const struct sonde_host *host);

// Lets the unread samples make up for those that were dropped in a last rest. `losses` has all that
// each CPU has dropped, and there will be no more.
void reader_make_up_last_losses(struct reader *reader, const uint64_t *losses);

// The kernel writes a lost record only once it has another record to write, so the last losses
// are known only from the events' own counts.
void reader_settle_losses(struct reader *reader, uint64_t lost_samples, uint64_t lost_history);
