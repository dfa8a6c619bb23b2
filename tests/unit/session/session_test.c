#include "proto/rights.h"
#include "proto/session.pb.h"
#include "tests/unit/session/rig.h"
#include <criterion/criterion.h>
#include <errno.h>

static struct sonde_session *session;
static struct buffer output;

static bool try_next(struct frame *frame) {
  if (!output.size)
    rig_take(session, &output);
  if (frame_parse(output.data, output.size, LIMIT_FRAME_BODY_BYTES, frame) != 1)
    return false;
  buffer_consume(&output, FRAME_HEADER_BYTES + frame->size);
  return true;
}

static struct frame expect(enum frame_kind kind, uint32_t id, sonde_Status status) {
  struct frame frame;
  cr_assert(try_next(&frame));
  cr_assert(frame.kind == kind && frame.id == id && frame.status == status,
            "got kind %u, id %u, status %u", frame.kind, frame.id, frame.status);
  return frame;
}

static size_t take_data(void) {
  size_t size = 0;
  for (struct frame frame; try_next(&frame);)
    size += frame.kind == FRAME_DATA ? frame.size : 0;
  return size;
}

static void request(enum rig_method method, uint32_t id) {
  rig_send(session, (struct frame){.kind = FRAME_REQUEST,
                                   .service = RIG_SERVICE,
                                   .method = (uint16_t)method,
                                   .id = id});
}

static void send_body(enum frame_kind kind, uint32_t id, const void *body, uint32_t size) {
  rig_send(session, (struct frame){.kind = (uint8_t)kind, .id = id, .body = body, .size = size});
}

static void open_session(void) {
  rig_init();
  session = rig_session(SONDE_RIGHT_STATUS, "token");
  rig_hello(session, "token");
  expect(FRAME_REPLY, 1, sonde_Status_OK);
}

static void close_session(void) {
  session_free(session);
  rig_deinit();
  buffer_free(&output);
}

TestSuite(session, .init = open_session, .fini = close_session);

Test(session, a_slow_call_does_not_hold_back_a_later_one) {
  request(RIG_LATER, 3);
  request(RIG_ECHO, 5);
  expect(FRAME_REPLY, 5, sonde_Status_OK);
  rig_complete();
  expect(FRAME_REPLY, 3, sonde_Status_OK);
}

Test(session, no_handler_runs_without_its_right) {
  request(RIG_SECRET, 3);
  expect(FRAME_REPLY, 3, sonde_Status_DENIED);
  cr_assert_eq(rig.secrets, 0);
}

Test(session, a_cancelled_call_gets_one_reply) {
  request(RIG_LATER, 3);
  send_body(FRAME_CANCEL, 3, NULL, 0);
  send_body(FRAME_CANCEL, 3, NULL, 0);
  expect(FRAME_REPLY, 3, sonde_Status_CANCELLED);
  cr_assert_not(try_next(&(struct frame){0}));
}

Test(session, an_id_in_use_closes_the_session) {
  request(RIG_LATER, 3);
  request(RIG_ECHO, 3);
  expect(FRAME_END, 0, sonde_Status_PROTOCOL);
  cr_assert_eq(rig.closed_sessions, 1);
}

Test(session, calls_past_the_limit_are_refused) {
  for (uint32_t i = 0; i <= LIMIT_SESSION_CALLS; i++)
    request(RIG_LATER, 3 + 2 * i);
  expect(FRAME_REPLY, 3 + 2 * LIMIT_SESSION_CALLS, sonde_Status_EXHAUSTED);
}

Test(session, a_stream_sends_exactly_its_credit) {
  request(RIG_SOURCE, 3);
  cr_assert_eq(take_data(), STREAM_WINDOW_BYTES);
  send_body(FRAME_CREDIT, 3, &(uint32_t){1000001}, 4);
  cr_assert_eq(take_data(), 1000001);
}

Test(session, streams_with_endless_credit_take_turns_in_bounded_output) {
  size_t sizes[2] = {0};
  for (uint32_t id = 3; id <= 5; id += 2) {
    request(RIG_SOURCE, id);
    take_data();
  }
  AUTO_BUFFER struct buffer credits = {0};
  frame_append_credit(&credits, (struct frame){.id = 3}, 1U << 30);
  frame_append_credit(&credits, (struct frame){.id = 5}, 1U << 30);
  rig_feed(session, credits.data, credits.size);
  for (struct frame frame; sizes[0] + sizes[1] < 20 * MIB && try_next(&frame);) {
    cr_assert_lt(output.size, 2 * LIMIT_SESSION_OUTPUT_BYTES);
    sizes[frame.id == 5] += frame.size;
  }
  cr_assert(sizes[0] > 8 * MIB && sizes[1] > 8 * MIB, "%zu and %zu bytes", sizes[0], sizes[1]);
}

Test(session, an_upload_may_not_pass_its_credit) {
  static const uint8_t bytes[LIMIT_FRAME_BODY_BYTES];
  request(RIG_SINK, 3);
  expect(FRAME_REPLY, 3, sonde_Status_OK);
  for (int i = 0; i < 8; i++) {
    if (i == 4)
      rig_complete();
    send_body(FRAME_DATA, 3, bytes, sizeof bytes);
  }
  expect(FRAME_CREDIT, 3, sonde_Status_OK);
  send_body(FRAME_DATA, 3, bytes, 1);
  expect(FRAME_END, 0, sonde_Status_PROTOCOL);
  cr_assert_eq(rig.uploaded_bytes, 2 * STREAM_WINDOW_BYTES);
}

Test(session, the_agent_calls_the_client_and_serves_it_meanwhile) {
  request(RIG_ASK, 3);
  request(RIG_ASK, 5);
  cr_assert_eq(expect(FRAME_REQUEST, 2, sonde_Status_OK).method, 7);
  expect(FRAME_REQUEST, 4, sonde_Status_OK);
  request(RIG_ECHO, 7);
  expect(FRAME_REPLY, 7, sonde_Status_OK);
  send_body(FRAME_REPLY, 4, "\x0a\x02hi", 4);
  cr_assert_arr_eq(expect(FRAME_REPLY, 5, sonde_Status_OK).body, "\x0a\x02hi", 4);
  rig_send(session, (struct frame){.kind = FRAME_REPLY, .status = sonde_Status_BUSY, .id = 2});
  expect(FRAME_REPLY, 3, sonde_Status_BUSY);
}

Test(session, closing_ends_calls_in_both_directions_and_a_drain_may_outlive_it) {
  request(RIG_ASK, 3);
  request(RIG_LATER, 5);
  request(RIG_SOURCE, 7);
  session_free(session);
  session = NULL;
  cr_assert_eq(rig_registry.counters.open_calls, 1);
  rig_complete();
  cr_assert_eq(rig_registry.counters.open_calls, 0);
}

Test(session, an_event_keeps_its_place_among_replies) {
  request(RIG_NOTIFY, 3);
  struct frame event = expect(FRAME_EVENT, 0, sonde_Status_OK);
  cr_assert(event.service == RIG_SERVICE && event.method == 9);
  expect(FRAME_REPLY, 3, sonde_Status_OK);
}

Test(session, a_descriptor_goes_only_to_the_request_that_claims_it) {
  rig_pass_fd(session);
  request(RIG_TAKE_FD, 3);
  expect(FRAME_REPLY, 3, sonde_Status_FAILED);
  rig_send(session, (struct frame){.kind = FRAME_REQUEST,
                                   .flags = FRAME_FLAG_FD,
                                   .service = RIG_SERVICE,
                                   .method = RIG_TAKE_FD,
                                   .id = 5});
  expect(FRAME_REPLY, 5, sonde_Status_OK);
  cr_assert_eq(rig.open_fds, 0);
}

Test(session, shutdown_drains_calls_and_serves_only_what_finishes_them) {
  request(RIG_SOURCE, 3);
  take_data();
  session_shut_down(session);
  expect(FRAME_EVENT, 0, sonde_Status_OK);
  request(RIG_ECHO, 5);
  expect(FRAME_REPLY, 5, sonde_Status_SHUTDOWN);
  rig_complete();
  expect(FRAME_END, 3, sonde_Status_OK);
  request(RIG_NOTIFY, 7);
  expect(FRAME_EVENT, 0, sonde_Status_OK);
  expect(FRAME_REPLY, 7, sonde_Status_OK);
}

Test(session, a_large_frame_is_refused_before_authentication) {
  session_free(session);
  session = rig_session(RIGHTS_ALL, "token");
  rig_feed(session, (uint8_t[FRAME_HEADER_BYTES]){1, 2, 0, 0, FRAME_REQUEST}, FRAME_HEADER_BYTES);
  expect(FRAME_END, 0, sonde_Status_PROTOCOL);
  cr_assert_eq(rig.closed_sessions, 1, "backends never hear of a session that did not open");
}

Test(session, a_backend_of_another_abi_or_with_a_taken_name_is_refused) {
  struct error error;
  struct sonde_backend other = {SONDE_BACKEND_HEADER, .name = "rig"};
  cr_assert_eq(registry_add(&rig_registry, &other, NULL, &error), -EEXIST);
  other.abi_version++;
  cr_assert_eq(registry_add(&rig_registry, &other, NULL, &error), -EINVAL);
  cr_assert(strstr(error.message, "ABI version 2"));
}
