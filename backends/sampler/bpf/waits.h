// The agent's side of the programs for waits: it tells them how many to report, lists the threads
// that are in old ones, and counts what they could not send.
#pragma once

#include "backends/sampler/bpf/programs/wait_records.h"
#include "base/buffer.h"
#include "profile/source.h"

enum {
  // The buckets of the table of threads, and the tables that CPUs share.
  BPF_WAITS_MAP_BYTES = LIMIT_BPF_WAITING_THREADS * 16 + 64 * KIB
};

// Zeroed has not begun.
struct bpf_waits {
  struct sample_source *source;
  struct wait_control *control, counted;
  int threads_fd;
  int64_t clock_offset_ns;
  uint64_t drawn, drawn_since_ns; // records that came only for the totals
  uint32_t scarcity;              // by which a tight CPU budget lengthens the intervals

  enum {
    LISTING_IDLE,
    LISTING_COPYING,
    LISTING_COPIED,
  } listing;
  uint64_t listing_ns, position;
  struct buffer found;
  size_t yielded_bytes;
};

// Has the programs begin.
void bpf_waits_start(struct bpf_waits *waits, struct sample_source *source,
                     struct wait_control *control, int threads_fd, int64_t clock_offset_ns);
void bpf_waits_free(struct bpf_waits *waits);

// These two go before and after each pass through the ring, and return 0 or -EAGAIN. A listing is
// thus yielded after every record that came before it.
int bpf_waits_begin_pass(struct bpf_waits *waits);
int bpf_waits_end_pass(struct bpf_waits *waits);
// For each sample of a wait that has been yielded.
void bpf_waits_count(struct bpf_waits *waits, const struct sample_header *header);
