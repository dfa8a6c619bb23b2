// Decodes the stream of a dump: the samples of a window, and the accounts of the time around them.
// The agent is not trusted to be well formed.
#pragma once

#include "profile/recording.h"

enum {
  REPLAY_GAPS_KEPT = 3
};

struct replay_gap {
  uint64_t from_unix_ns, to_unix_ns;
};

// The caller zeroes it, and sets `recording` and that recording's window.
struct replay {
  struct recording *recording;
  sonde_ProfileStarted started; // with the shortest period that any segment has
  sonde_ProfileTotals totals;
  uint64_t covered_ns, covered_to_unix_ns;
  struct replay_gap gaps[REPLAY_GAPS_KEPT]; // the first ones
  uint64_t gap_count, malformed_segments;

  bool is_in_segment;
  struct buffer pending;
};

void replay_free(struct replay *replay);
// Returns 0, -EPROTO or -ENOMEM. A malformed segment costs only the rest of itself.
int replay_feed(struct replay *replay, const uint8_t *bytes, size_t size);
// After the last bytes.
void replay_finish(struct replay *replay);
