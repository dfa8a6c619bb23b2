#include "backends/recorder/listing.h"

#include "backends/recorder/recorder.h"
#include "base/clock.h"
#include "proto/record.h"
#include "stream/pump.h"
#include <errno.h>

enum {
  POLL_MS = 2,
  LONGEST_WAIT_MS = 500,
};

struct listing {
  const struct sonde_host *host;
  struct sonde_call *call;
  struct sonde_job *job;
  uint64_t asked_unix_ns, deadline_ns;
};

static int produce(void *context UNUSED, struct buffer *out, struct error *error UNUSED) {
  for (const struct recorder *recorder = NULL; (recorder = recorders_next(recorder));) {
    sonde_Recorder description;
    recorder_describe(recorder, &description);
    record_append_message(out, sonde_RecorderRecord_RECORDER_RECORD_RECORDER, sonde_Recorder_fields,
                          &description);
  }
  return PUMP_DONE;
}

static void listing_free(struct listing *listing) {
  listing->host->job_free(listing->job);
  free(listing);
}

// A new recorder rests to pay off its start, with its first samples still in the kernel's rings.
// The others are left to their own pace, as whoever may list has no right to spend their budgets.
static void listing_run(void *context) {
  struct listing *listing = context;
  const struct sonde_host *host = listing->host;
  bool is_behind = false;
  for (struct recorder *recorder = NULL; (recorder = recorders_next(recorder));)
    is_behind |= !recorder->writer.samples && !recorder_catch_up(recorder, listing->asked_unix_ns);
  if (is_behind && clock_now_ns() < listing->deadline_ns) {
    host->job_at(listing->job, clock_now_ns() + POLL_MS * NS_PER_MS);
    return;
  }
  pump_start(host, listing->call, produce, free, NULL);
  listing_free(listing);
}

static void listing_cancelled(void *context) {
  struct listing *listing = context;
  listing->host->fail(listing->call, -ECANCELED, "the call was cancelled");
  listing_free(listing);
}

void listing_start(const struct sonde_host *host, struct sonde_call *call) {
  static const struct sonde_call_observer observer = {listing_cancelled};
  struct listing *listing = malloc(sizeof *listing);
  struct sonde_job *job = listing ? host->job_new(listing_run, listing) : NULL;
  if (!job) {
    free(listing);
    host->fail(call, -ENOMEM, "the agent ran out of memory");
    return;
  }
  *listing = (struct listing){host, call, job, clock_read_ns(CLOCK_REALTIME),
                              clock_now_ns() + LONGEST_WAIT_MS * NS_PER_MS};
  host->observe(call, &observer, listing);
  listing_run(listing);
}
