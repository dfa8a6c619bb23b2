#include "fuzz/protocol/oracle.h"

#include "base/hash.h"
#include "fuzz/protocol/agent.h"
#include "fuzz/protocol/messages.h"
#include "fuzz/protocol/rights.h"
#include "proto/profile.pb.h"
#include "proto/session.pb.h"
#include <string.h>

static uint64_t digest;

uint64_t oracles_take_digest(void) {
  uint64_t taken = digest;
  digest = 0;
  return taken;
}

static bool is_profile(const struct oracle_call *call) {
  return call->method && call->method->end_type == sonde_ProfileTotals_fields;
}

static void call_remove(struct oracle *oracle, struct oracle_call *call) {
  accounts_free(&call->accounts);
  memmove(call, call + 1, (size_t)(oracle->calls + --oracle->call_count - call) * sizeof *call);
}

static void note_request(struct oracle *oracle, const struct frame *frame) {
  oracle->is_swamped |= oracle->call_count == ORACLE_CALLS;
  if (oracle->is_swamped)
    return;
  struct oracle_call *call = &oracle->calls[oracle->call_count++];
  *call = (struct oracle_call){*frame, .credit = STREAM_WINDOW_BYTES};
  const struct sonde_backend *backend = frame->service && frame->service <= agent_registry.count
                                            ? agent_registry.backends[frame->service - 1]
                                            : NULL;
  for (size_t i = 0; backend && i < backend->method_count; i++)
    if (backend->methods[i].id == frame->method)
      call->method = &backend->methods[i];
  call->is_denied = call->method && rights_lacking(backend, call->method, oracle->rights);
  trace("request %u: %s.%s, %u bytes", frame->id, backend ? backend->name : "",
        call->method ? call->method->name : "", frame->size);
}

static bool is_good_hello(const struct oracle *oracle, const struct frame *frame) {
  sonde_HelloRequest hello;
  return oracle->rights && frame->kind == FRAME_REQUEST && frame->service == SESSION_SERVICE_ID &&
         frame->method == sonde_SessionMethod_SESSION_HELLO &&
         frame_decode(frame, sonde_HelloRequest_fields, &hello, NULL) &&
         hello.min_version <= PROTOCOL_VERSION && hello.max_version >= PROTOCOL_VERSION &&
         (!oracle->needs_token || (hello.token.size == strlen(AGENT_TOKEN) &&
                                   memcmp(hello.token.bytes, AGENT_TOKEN, hello.token.size) == 0));
}

static void note_sent(struct oracle *oracle, const struct frame *frame) {
  if (!oracle->has_greeted)
    oracle->is_admitted = is_good_hello(oracle, frame);
  oracle->has_greeted = true;
  if (frame->kind == FRAME_REQUEST)
    note_request(oracle, frame);
  else
    trace("the client sends kind %u for call %u, %u bytes", frame->kind, frame->id, frame->size);
  struct cursor body = cursor_make(frame->body, frame->size);
  uint32_t credit = frame->kind == FRAME_CREDIT ? cursor_u32(&body) : 0;
  for (size_t i = 0; i < oracle->call_count; i++)
    oracle->calls[i].credit += oracle->calls[i].request.id == frame->id ? credit : 0;
  for (size_t i = 0; frame->kind == FRAME_REPLY && i < oracle->question_count; i++)
    if (oracle->questions[i] == frame->id)
      oracle->questions[i] = oracle->questions[--oracle->question_count];
}

static void check_reply(struct oracle *oracle, struct oracle_call *call,
                        const struct frame *frame) {
  const struct sonde_method *method = call->method;
  REQUIRE(!call->is_streaming, "call %u has a second reply", frame->id);
  REQUIRE(!call->is_denied || frame->status == sonde_Status_DENIED,
          "%s was not denied to a session with the rights %#x", method->name, oracle->rights);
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
    call_remove(oracle, call);
}

static void check_stream(struct oracle *oracle, struct oracle_call *call,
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
    call_remove(oracle, call);
  } else {
    REQUIRE(frame->kind == FRAME_CREDIT && frame->size == 4, "the agent sent a stray frame");
  }
}

static void check_received(struct oracle *oracle, const struct frame *frame) {
  sonde_Failure failure = {""};
  REQUIRE(!frame->status ||
              (frame_decode(frame, sonde_Failure_fields, &failure, NULL) && failure.message[0]),
          "a failure has no sentence");
  trace("the agent sends kind %u for call %u, %u bytes, status %u %s", frame->kind, frame->id,
        frame->size, frame->status, failure.message);
  digest = hash_u64(digest ^ frame->id ^ (uint64_t)frame->kind << 32) ^
           hash_bytes(frame->body, MIN(frame->size, 4 * KIB));
  REQUIRE(!oracle->is_over, "a frame follows the session's last status");
  oracle->is_over = frame->kind == FRAME_END && !frame->id;
  if (oracle->is_over)
    return;
  REQUIRE(oracle->is_admitted, "the agent serves a client whose hello was no good");
  if (frame->kind == FRAME_REQUEST) {
    REQUIRE(frame->id && frame->id % 2 == 0, "the agent's call has the id %u", frame->id);
    REQUIRE(oracle->question_count < ORACLE_CALLS, "the agent has too many calls");
    oracle->questions[oracle->question_count++] = frame->id;
  }
  if (frame->kind == FRAME_REQUEST || frame->kind == FRAME_EVENT || oracle->is_swamped)
    return;
  struct oracle_call *call = oracle->calls, *end = call + oracle->call_count;
  while (call < end && call->request.id != frame->id)
    call++;
  REQUIRE(call < end, "a frame of kind %u is for call %u, which is over or never began",
          frame->kind, frame->id);
  REQUIRE(frame->service == call->request.service && frame->method == call->request.method,
          "a frame for call %u names another method", frame->id);
  if (frame->kind == FRAME_REPLY)
    check_reply(oracle, call, frame);
  else
    check_stream(oracle, call, frame);
}

// False if the bytes are no frames.
static bool take_frames(struct oracle *oracle, struct bytes *bytes,
                        void (*take)(struct oracle *oracle, const struct frame *frame)) {
  size_t done = 0;
  struct frame frame;
  int result;
  for (; (result = frame_parse(bytes->data + done, bytes->size - done, LIMIT_FRAME_BODY_BYTES,
                               &frame)) > 0;
       done += FRAME_HEADER_BYTES + frame.size)
    take(oracle, &frame);
  if (done)
    memmove(bytes->data, bytes->data + done, bytes->size -= done);
  return result == 0;
}

void oracle_sent(struct oracle *oracle, const uint8_t *bytes, size_t size) {
  if (oracle->is_broken)
    return;
  bytes_append(&oracle->sent, bytes, size);
  oracle->is_broken = !take_frames(oracle, &oracle->sent, note_sent);
}

void oracle_received(struct oracle *oracle, const uint8_t *bytes, size_t size) {
  bytes_append(&oracle->received, bytes, size);
  REQUIRE(take_frames(oracle, &oracle->received, check_received), "the agent sent a broken frame");
}

void oracle_free(struct oracle *oracle) {
  while (oracle->call_count)
    call_remove(oracle, &oracle->calls[oracle->call_count - 1]);
  bytes_free(&oracle->sent);
  bytes_free(&oracle->received);
}
