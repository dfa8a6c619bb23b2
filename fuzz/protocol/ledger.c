#include "fuzz/protocol/ledger.h"

#include "base/hash.h"
#include "fuzz/protocol/agent.h"
#include "fuzz/protocol/messages.h"
#include "fuzz/protocol/rights.h"
#include "proto/profile.pb.h"
#include "proto/session.pb.h"
#include <string.h>

static uint64_t digest;

uint64_t ledgers_take_digest(void) {
  uint64_t taken = digest;
  digest = 0;
  return taken;
}

static bool is_profile(const struct ledger_call *call) {
  return call->method && call->method->end_type == sonde_ProfileTotals_fields;
}

static void call_remove(struct ledger *ledger, struct ledger_call *call) {
  accounts_free(&call->accounts);
  memmove(call, call + 1, (size_t)(ledger->calls + --ledger->call_count - call) * sizeof *call);
}

static void note_request(struct ledger *ledger, const struct frame *frame) {
  ledger->is_swamped |= ledger->call_count == LEDGER_CALLS;
  if (ledger->is_swamped)
    return;
  struct ledger_call *call = &ledger->calls[ledger->call_count++];
  *call = (struct ledger_call){*frame, .credit = STREAM_WINDOW_BYTES};
  const struct sonde_backend *backend = frame->service && frame->service <= agent_registry.count
                                            ? agent_registry.backends[frame->service - 1]
                                            : NULL;
  for (size_t i = 0; backend && i < backend->method_count; i++)
    if (backend->methods[i].id == frame->method)
      call->method = &backend->methods[i];
  call->is_denied = call->method && rights_expected(backend, call->method) & ~ledger->rights;
  trace("request %u: %s.%s, %u bytes", frame->id, backend ? backend->name : "",
        call->method ? call->method->name : "", frame->size);
}

static bool is_good_hello(const struct ledger *ledger, const struct frame *frame) {
  sonde_HelloRequest hello;
  return ledger->rights && frame->kind == FRAME_REQUEST && frame->service == SESSION_SERVICE_ID &&
         frame->method == sonde_SessionMethod_SESSION_HELLO &&
         frame_decode(frame, sonde_HelloRequest_fields, &hello, NULL) &&
         hello.min_version <= PROTOCOL_VERSION && hello.max_version >= PROTOCOL_VERSION &&
         (!ledger->needs_token || (hello.token.size == strlen(AGENT_TOKEN) &&
                                   memcmp(hello.token.bytes, AGENT_TOKEN, hello.token.size) == 0));
}

static void note_sent(struct ledger *ledger, const struct frame *frame) {
  if (!ledger->has_greeted)
    ledger->is_welcome = is_good_hello(ledger, frame);
  ledger->has_greeted = true;
  if (frame->kind == FRAME_REQUEST)
    note_request(ledger, frame);
  else
    trace("the client sends kind %u for call %u, %u bytes", frame->kind, frame->id, frame->size);
  struct cursor body = cursor_make(frame->body, frame->size);
  uint32_t credit = frame->kind == FRAME_CREDIT ? cursor_u32(&body) : 0;
  for (size_t i = 0; i < ledger->call_count; i++)
    ledger->calls[i].credit += ledger->calls[i].request.id == frame->id ? credit : 0;
  for (size_t i = 0; frame->kind == FRAME_REPLY && i < ledger->question_count; i++)
    if (ledger->questions[i] == frame->id)
      ledger->questions[i] = ledger->questions[--ledger->question_count];
}

static void check_reply(struct ledger *ledger, struct ledger_call *call,
                        const struct frame *frame) {
  const struct sonde_method *method = call->method;
  REQUIRE(!call->is_streaming, "call %u has a second reply", frame->id);
  REQUIRE(!call->is_denied || frame->status == sonde_Status_DENIED,
          "%s was not denied to a session with the rights %#x", method->name, ledger->rights);
  REQUIRE(method || !call->request.service || frame->status == sonde_Status_UNIMPLEMENTED,
          "an unknown method has the status %u", frame->status);
  call->is_streaming = !frame->status && method && method->flags & SONDE_METHOD_STREAM;
  REQUIRE(call->is_streaming == !!(frame->flags & FRAME_FLAG_STREAM), "a reply has the wrong flag");
  if (method && !frame->status) {
    REQUIRE(message_is_sound(method->reply_type, frame->body, frame->size),
            "the reply to %s is malformed", method->name);
    message_remember(frame->body, frame->size);
    sonde_ProfileStarted started;
    call->accounts.counts_events =
        is_profile(call) &&
        strcmp(agent_registry.backends[frame->service - 1]->name, "sampler") == 0 &&
        frame_decode(frame, sonde_ProfileStarted_fields, &started, NULL) && !started.weight_is_time;
  }
  if (!call->is_streaming)
    call_remove(ledger, call);
}

static void check_stream(struct ledger *ledger, struct ledger_call *call,
                         const struct frame *frame) {
  REQUIRE(call->is_streaming || frame->kind == FRAME_CREDIT,
          "call %u has a frame of kind %u before its reply", frame->id, frame->kind);
  if (frame->kind == FRAME_DATA) {
    REQUIRE(frame->size <= call->credit, "call %u has data beyond its credit", frame->id);
    call->credit -= frame->size;
    if (is_profile(call))
      accounts_take_data(&call->accounts, frame->body, frame->size);
  } else if (frame->kind == FRAME_END) {
    REQUIRE(frame->status || message_is_sound(call->method->end_type, frame->body, frame->size),
            "the end of %s is malformed", call->method->name);
    if (is_profile(call) && !frame->status)
      accounts_close(&call->accounts, frame->body, frame->size);
    call_remove(ledger, call);
  } else {
    REQUIRE(frame->kind == FRAME_CREDIT && frame->size == 4, "the agent sent a stray frame");
  }
}

static void check_received(struct ledger *ledger, const struct frame *frame) {
  sonde_Failure failure = {""};
  REQUIRE(!frame->status ||
              (frame_decode(frame, sonde_Failure_fields, &failure, NULL) && failure.message[0]),
          "a failure has no sentence");
  trace("the agent sends kind %u for call %u, %u bytes, status %u %s", frame->kind, frame->id,
        frame->size, frame->status, failure.message);
  digest = hash_u64(digest ^ frame->id ^ (uint64_t)frame->kind << 32) ^
           hash_bytes(frame->body, MIN(frame->size, 4 * KIB));
  REQUIRE(!ledger->is_over, "a frame follows the session's last status");
  ledger->is_over = frame->kind == FRAME_END && !frame->id;
  if (ledger->is_over)
    return;
  REQUIRE(ledger->is_welcome, "the agent serves a client whose hello was no good");
  if (frame->kind == FRAME_REQUEST) {
    REQUIRE(frame->id && frame->id % 2 == 0, "the agent's call has the id %u", frame->id);
    REQUIRE(ledger->question_count < LEDGER_CALLS, "the agent has too many calls");
    ledger->questions[ledger->question_count++] = frame->id;
  }
  if (frame->kind == FRAME_REQUEST || frame->kind == FRAME_EVENT || ledger->is_swamped)
    return;
  struct ledger_call *call = ledger->calls, *end = call + ledger->call_count;
  while (call < end && call->request.id != frame->id)
    call++;
  REQUIRE(call < end, "a frame of kind %u is for call %u, which is over or never began",
          frame->kind, frame->id);
  REQUIRE(frame->service == call->request.service && frame->method == call->request.method,
          "a frame for call %u names another method", frame->id);
  if (frame->kind == FRAME_REPLY)
    check_reply(ledger, call, frame);
  else
    check_stream(ledger, call, frame);
}

// False if the bytes are no frames.
static bool take_frames(struct ledger *ledger, struct bytes *bytes,
                        void (*take)(struct ledger *ledger, const struct frame *frame)) {
  size_t done = 0;
  struct frame frame;
  int result;
  for (; (result = frame_parse(bytes->data + done, bytes->size - done, LIMIT_FRAME_BODY_BYTES,
                               &frame)) > 0;
       done += FRAME_HEADER_BYTES + frame.size)
    take(ledger, &frame);
  if (done)
    memmove(bytes->data, bytes->data + done, bytes->size -= done);
  return result == 0;
}

void ledger_sent(struct ledger *ledger, const uint8_t *bytes, size_t size) {
  if (ledger->is_broken)
    return;
  bytes_append(&ledger->sent, bytes, size);
  ledger->is_broken = !take_frames(ledger, &ledger->sent, note_sent);
}

void ledger_received(struct ledger *ledger, const uint8_t *bytes, size_t size) {
  bytes_append(&ledger->received, bytes, size);
  REQUIRE(take_frames(ledger, &ledger->received, check_received), "the agent sent a broken frame");
}

void ledger_free(struct ledger *ledger) {
  while (ledger->call_count)
    call_remove(ledger, &ledger->calls[ledger->call_count - 1]);
  bytes_free(&ledger->sent);
  bytes_free(&ledger->received);
}
