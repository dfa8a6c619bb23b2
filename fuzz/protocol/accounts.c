#include "fuzz/protocol/accounts.h"

#include "fuzz/protocol/messages.h"
#include "proto/profile.pb.h"
#include "proto/record.h"
#include <inttypes.h>

static void check_totals(struct accounts *accounts, struct cursor payload) {
  sonde_ProfileTotals totals;
  REQUIRE(record_decode(payload, sonde_ProfileTotals_fields, &totals), "totals are malformed");
  uint64_t lost = 0;
  for (size_t i = 0; i < totals.lost_count; i++)
    lost += totals.lost[i].count;
  REQUIRE(totals.seen == totals.delivered + lost && totals.seen >= accounts->seen,
          "%" PRIu64 " samples were seen, %" PRIu64 " delivered and %" PRIu64 " lost", totals.seen,
          totals.delivered, lost);
  REQUIRE(totals.delivered == accounts->samples,
          "%" PRIu64 " samples count as delivered, and %" PRIu64 " came", totals.delivered,
          accounts->samples);
  accounts->seen = totals.seen;
  accounts->counts_events &= !totals.slowed_ns; // a budget thins the samples out
}

static void take_span(struct accounts *accounts, struct cursor payload, bool stays_open) {
  uint64_t thread = cursor_varint(&payload);
  cursor_varint(&payload); // the stack
  cursor_varint(&payload); // the state
  accounts->samples += cursor_varint(&payload);
  if (stays_open && table_put(&accounts->open_waits, thread, accounts) < 0)
    abort();
}

static int take_record(void *context, uint64_t type, struct cursor payload) {
  struct accounts *accounts = context;
  switch (type) {
  case sonde_ProfileRecord_PROFILE_RECORD_SAMPLE:
    accounts->samples++;
    break;
  case sonde_ProfileRecord_PROFILE_RECORD_SPAN:
  case sonde_ProfileRecord_PROFILE_RECORD_WAIT:
    take_span(accounts, payload, type == sonde_ProfileRecord_PROFILE_RECORD_WAIT);
    break;
  case sonde_ProfileRecord_PROFILE_RECORD_WAITS_GO_ON:
    accounts->samples += cursor_varint(&payload) * accounts->open_waits.count;
    break;
  case sonde_ProfileRecord_PROFILE_RECORD_WAIT_END:
    table_remove(&accounts->open_waits, cursor_varint(&payload));
    break;
  case sonde_ProfileRecord_PROFILE_RECORD_RESET:
    table_free(&accounts->open_waits);
    break;
  case sonde_ProfileRecord_PROFILE_RECORD_TOTALS:
    check_totals(accounts, payload);
    break;
  case sonde_ProfileRecord_PROFILE_RECORD_MODULE:
    message_remember(payload.at, cursor_left(&payload));
    break;
  default:
    break;
  }
  return 0;
}

void accounts_free(struct accounts *accounts) {
  buffer_free(&accounts->pending);
  table_free(&accounts->open_waits);
}

void accounts_take_data(struct accounts *accounts, const uint8_t *bytes, size_t size) {
  REQUIRE(record_feed(&accounts->pending, bytes, size, take_record, accounts) == 0,
          "a profile stream has a malformed record");
}

void accounts_close(struct accounts *accounts, const uint8_t *bytes, size_t size) {
  REQUIRE(!accounts->pending.size, "a profile stream ends within a record");
  check_totals(accounts, cursor_make(bytes, size));
  // The agent drops the duplicates that inheritance makes.
  if (accounts->counts_events && kernel.capture_count == 1 && !kernel.has_inherited_samples)
    REQUIRE(accounts->seen == kernel.sample_count,
            "the kernel took %" PRIu64 " samples, and the agent saw %" PRIu64, kernel.sample_count,
            accounts->seen);
}
