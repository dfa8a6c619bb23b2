// Turns the records of a capture's rings into raw samples and sideband for the engine.
#pragma once

#include "backends/sampler/perf/attach.h"

// Borrows everything that it points to.
struct reader {
  struct sample_source *source;
  struct rings *rings;
  struct attachment *attachment;
  uint64_t fixed_period;
  int64_t clock_offset_ns; // from the kernel's times to ours
  uint64_t weight;         // of a sample that the engine has yet to take, or 0
  bool is_in_pass;
  uint64_t pass_ns;      // when the latest pass began
  uint64_t new_stack_ns; // when a thread or a program was last seen to start
  uint64_t sampled_weight, duplicate_weight;
  uint64_t lost_samples, lost_sideband; // as far as lost records have told
  uint64_t *told_losses;                // of samples, for each CPU
  bool knows_all_losses;                // so lost records tell nothing new
};

// Reads all that had been written when the pass began. -EAGAIN: go on in a later turn.
int reader_drain(struct reader *reader);

// Lets the unread samples make up for those that were dropped in a last rest. `losses` has all that
// each CPU has dropped, and there will be no more.
void reader_make_up_last_losses(struct reader *reader, const uint64_t *losses);

// The kernel writes a lost record only once it has another record to write, so the last losses
// are known only from the events' own counts.
void reader_settle_losses(struct reader *reader, uint64_t lost_samples, uint64_t lost_sideband);
