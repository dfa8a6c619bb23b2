// An input is a script over two sessions of the real session layer: raw bytes, well-formed frames,
// output taken late, calls completed late, descriptors, shutdown and disconnection. The output is
// checked as a client would see it.
#include "base/cursor.h"
#include "fuzz/harness.h"
#include "proto/session.pb.h"
#include "tests/unit/session/rig.h"

#define REQUIRE(condition) ((condition) ? (void)0 : abort())

enum {
  IDS = 256,
  STEPS = 400,
  OUTPUT_BUDGET_BYTES = 8 * MIB,
};

struct peer {
  struct sonde_session *session;
  bool is_tracked; // raw bytes may hold requests and credits that the script does not know of
  bool has_token, gave_token, saw_last_status;
  unsigned unanswered[IDS];
  bool is_streaming[IDS];
  uint64_t credit[IDS]; // at least what the session may still send
  size_t output_bytes;
};

static void check_frame(struct peer *peer, const struct frame *frame) {
  REQUIRE(!peer->saw_last_status);
  peer->saw_last_status = frame->kind == FRAME_END && !frame->id;
  if (frame->status)
    REQUIRE(frame_decode(frame, sonde_Failure_fields, &(sonde_Failure){0}, NULL));
  if (!peer->is_tracked || peer->saw_last_status || frame->kind == FRAME_EVENT)
    return;
  REQUIRE(!peer->has_token || peer->gave_token);
  if (frame->kind == FRAME_REQUEST) {
    REQUIRE(frame->id % 2 == 0);
    return;
  }
  REQUIRE(frame->id < IDS);
  if (frame->kind == FRAME_REPLY) {
    REQUIRE(peer->unanswered[frame->id]-- > 0 && !peer->is_streaming[frame->id]);
    peer->is_streaming[frame->id] = !frame->status && frame->service == RIG_SERVICE &&
                                    (frame->method == RIG_SOURCE || frame->method == RIG_SINK);
    peer->credit[frame->id] += STREAM_WINDOW_BYTES;
    return;
  }
  REQUIRE(peer->is_streaming[frame->id]);
  peer->is_streaming[frame->id] = frame->kind != FRAME_END;
  if (frame->kind == FRAME_DATA) {
    REQUIRE(frame->size <= peer->credit[frame->id]);
    peer->credit[frame->id] -= frame->size;
  }
}

static bool take_output(struct peer *peer) {
  AUTO_BUFFER struct buffer output = {0};
  if (peer->output_bytes < OUTPUT_BUDGET_BYTES)
    rig_take(peer->session, &output);
  REQUIRE(output.size < 4 * LIMIT_SESSION_OUTPUT_BYTES);
  peer->output_bytes += output.size;
  bool had_output = output.size;
  for (struct frame frame; output.size; buffer_consume(&output, FRAME_HEADER_BYTES + frame.size)) {
    REQUIRE(frame_parse(output.data, output.size, LIMIT_FRAME_BODY_BYTES, &frame) == 1);
    check_frame(peer, &frame);
  }
  return had_output;
}

static void send_frame(struct peer *peer, struct cursor *script) {
  static const uint8_t zeros[LIMIT_FRAME_BODY_BYTES];
  uint8_t shape = cursor_u8(script), route = cursor_u8(script);
  struct frame frame = {.kind = (uint8_t)(shape % 8 ? shape % 8 : FRAME_REQUEST),
                        .flags = shape >> 3 & 1,
                        .status = shape & 0x10 ? cursor_u8(script) : 0,
                        .service = route >> 6,
                        .method = route & 15,
                        .id = cursor_u8(script)};
  frame.size = shape & 0x20 ? sizeof zeros : shape & 0x40 ? cursor_u8(script) : 0;
  frame.body = shape & 0x20 ? zeros : cursor_take(script, frame.size);
  if (script->failed)
    return;
  struct cursor body = cursor_make(frame.body, frame.size);
  peer->unanswered[frame.id] += frame.kind == FRAME_REQUEST;
  peer->credit[frame.id] += frame.kind == FRAME_CREDIT ? cursor_u32(&body) : 0;
  // A hello's body could be spelled out here, token and all.
  peer->gave_token |= frame.kind == FRAME_REQUEST && memmem(frame.body, frame.size, "secret", 6);
  rig_send(peer->session, frame);
}

static void peer_open(struct peer *peer, uint8_t setup) {
  *peer = (struct peer){.has_token = setup & 0x20, .is_tracked = true};
  peer->session = rig_session(setup & 0x1f, peer->has_token ? "secret" : NULL);
}

// Once the backend has nothing left to do, only a call that waits for the client is unanswered.
static void peer_check_settled(struct peer *peer) {
  while (take_output(peer) || rig_complete())
    continue;
  unsigned unanswered = 0;
  for (size_t id = 0; id < IDS; id++)
    unanswered += peer->unanswered[id];
  if (peer->is_tracked && peer->output_bytes < OUTPUT_BUDGET_BYTES &&
      session_state(peer->session) == SESSION_OPEN)
    REQUIRE(unanswered <= rig_registry.counters.open_calls);
}

static void run_step(struct peer *peer, uint8_t operation, struct cursor *script) {
  switch (operation) {
  case 0: {
    struct cursor raw = cursor_slice(script, cursor_u8(script));
    peer->is_tracked = false;
    rig_feed(peer->session, raw.at, cursor_left(&raw));
    break;
  }
  case 1:
  case 2:
    peer->gave_token |= operation == 1;
    peer->unanswered[1]++;
    rig_hello(peer->session, operation == 1 ? "secret" : "secre");
    break;
  case 3:
    take_output(peer);
    break;
  case 4:
    rig_complete();
    break;
  case 5:
    rig_pass_fd(peer->session);
    break;
  case 6:
    session_shut_down(peer->session);
    break;
  case 7:
    session_free(peer->session);
    peer_open(peer, cursor_u8(script));
    break;
  default:
    send_frame(peer, script);
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  struct cursor script = cursor_make(data, size);
  rig_init();
  struct peer peers[2];
  for (size_t i = 0; i < ARRAY_SIZE(peers); i++)
    peer_open(&peers[i], cursor_u8(&script));
  for (int step = 0; step < STEPS && cursor_left(&script); step++) {
    uint8_t choice = cursor_u8(&script);
    run_step(&peers[choice >> 7], choice & 15, &script);
  }
  peer_check_settled(&peers[0]);
  for (size_t i = 0; i < ARRAY_SIZE(peers); i++)
    session_free(peers[i].session);
  rig_deinit();
  return 0;
}
