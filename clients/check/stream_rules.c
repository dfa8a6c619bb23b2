// The only stream that is harmless to ask for is the list of processes.
#include "check/requests.h"
#include "check/rules.h"
#include "proto/agent.pb.h"
#include "proto/record.h"
#include <errno.h>

enum {
  POLL_MS = 20,
  ABANDONED_CALLS = 4,
};

// Returns the call's id once its stream is open, or 0.
static uint32_t list_start(struct peer *peer, struct trial *trial, struct frame *list) {
  struct frame reply;
  if (!peer_open_for(peer, trial, HARMLESS_LIST_PROCESSES, list) ||
      !peer_await(peer, peer_ask(peer, *list), sonde_Status_OK, &reply))
    return 0;
  if (reply.flags & FRAME_FLAG_STREAM)
    return reply.id;
  return trial_fail(trial, "the reply does not say that a stream follows");
}

static int count_process(void *context, uint64_t type, struct cursor payload) {
  sonde_Process process;
  if (type != sonde_ProcessRecord_PROCESS_RECORD_PROCESS)
    return 0;
  ++*(size_t *)context;
  return record_decode(payload, sonde_Process_fields, &process) ? 0 : -EPROTO;
}

static void streams_records(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  AUTO_BUFFER struct buffer pending = {0};
  struct frame list, frame;
  struct error room;
  size_t count = 0;
  if (!list_start(&peer, trial, &list))
    return;
  do {
    if (!peer_next_in_session(&peer, &frame))
      return;
    if (frame.kind == FRAME_DATA &&
        record_feed(&pending, frame.body, frame.size, count_process, &count) < 0) {
      trial_fail(trial, "a record does not decode, after %zu processes", count);
      return;
    }
  } while (frame.kind != FRAME_END);
  if (frame.status || pending.size || !count)
    trial_fail(trial, "it ended with %s, after %zu processes and %zu bytes of another record",
               frame_describe_status(&frame, &room), count, pending.size);
  else
    peer_settle(&peer);
}

static void streams_refused(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  struct frame request;
  if (peer_open_for(&peer, trial, HARMLESS_READ_MODULE, &request) &&
      peer_expect(&peer, request, sonde_Status_NOT_FOUND))
    peer_settle(&peer);
}

static void streams_cancel(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  struct frame list, frame;
  struct error room;
  if (!peer_open_for(&peer, trial, HARMLESS_LIST_PROCESSES, &list))
    return;
  uint32_t id = peer_ask(&peer, list);
  for (uint32_t count = trial_pick(trial, 1, 3); count--;)
    peer_queue(&peer, frame_of_call(list, id, FRAME_CANCEL));
  do {
    if (!peer_next_in_session(&peer, &frame))
      return;
  } while (peer.call_count);
  if (frame.status && frame.status != sonde_Status_CANCELLED)
    trial_fail(trial, "the call ended with %s", frame_describe_status(&frame, &room));
  else
    peer_settle(&peer);
}

// Reads until the agent has no credit left. False if the call ended first.
static bool use_up_credit(struct peer *peer, uint32_t id) {
  struct frame frame;
  const struct peer_call *call;
  while ((call = peer_find_call(peer, id)) && call->credit)
    if (!peer_next_in_session(peer, &frame))
      return false;
  return call;
}

static void give_credit(struct peer *peer, struct frame list, uint32_t id, uint32_t bytes) {
  struct peer_call *call = peer_find_call(peer, id);
  if (call)
    call->credit += bytes;
  peer_queue(peer, frame_with_body(frame_of_call(list, id, FRAME_CREDIT), &bytes, sizeof bytes));
}

static void streams_credit(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  struct frame list;
  uint32_t id = list_start(&peer, trial, &list);
  peer.withholds_credit = true;
  if (!id || !use_up_credit(&peer, id)) {
    trial_skip(trial, "the list of processes fits in the first credit");
    return;
  }
  // Data that the agent has no credit for would come ahead of a ping's reply.
  if (!peer_expect(&peer, request_ping(), sonde_Status_OK))
    return;
  give_credit(&peer, list, id, trial_pick(trial, 1, 100));
  use_up_credit(&peer, id);
  if (trial->verdict != VERDICT_PASS || !peer_expect(&peer, request_ping(), sonde_Status_OK))
    return;
  peer.withholds_credit = false;
  give_credit(&peer, list, id, STREAM_WINDOW_BYTES);
  peer_settle(&peer);
}

// A frame that is a fault only while its call is open, and what leads up to it.
struct offence {
  size_t data_bytes;
  bool ends_data;
  enum frame_kind kind;
  size_t size;
};

// Returns false if the call was over too soon to tell.
static bool try_offence(struct trial *trial, struct offence offence) {
  static const uint8_t zeros[STREAM_WINDOW_BYTES / 8];
  AUTO_PEER struct peer peer = {0};
  struct frame list, frame;
  if (!peer_open_for(&peer, trial, HARMLESS_LIST_PROCESSES, &list))
    return true;
  peer.withholds_credit = true;
  uint32_t id = peer_ask(&peer, list);
  for (size_t sent = 0; sent < offence.data_bytes; sent += sizeof zeros)
    peer_queue(&peer, frame_with_body(frame_of_call(list, id, FRAME_DATA), zeros, sizeof zeros));
  if (offence.ends_data)
    peer_queue(&peer, frame_of_call(list, id, FRAME_END));
  uint32_t before = peer_ask(&peer, request_ping());
  peer_queue(&peer, frame_with_body(frame_of_call(list, id, offence.kind), zeros, offence.size));
  uint32_t after = peer_ask(&peer, request_ping());

  while (peer_find_call(&peer, before) ? peer_next_in_session(&peer, &frame)
                                       : peer_next(&peer, &frame)) {
    if (frame_is_last(&frame) || frame.id == after) {
      peer_judge_last(&peer, &frame, sonde_Status_PROTOCOL);
      break;
    }
    if (!peer_find_call(&peer, id) || frame.kind == FRAME_CREDIT)
      return false;
  }
  return true;
}

static void expect_close_for(struct trial *trial, struct offence offence) {
  for (int i = 0; i < (offence.data_bytes ? 1 : RACE_ATTEMPTS); i++)
    if (try_offence(trial, offence))
      return;
  trial_skip(trial, "the list of processes was over before the frame arrived");
}

static void streams_busy_id(struct trial *trial) {
  expect_close_for(trial, (struct offence){.kind = FRAME_REQUEST});
}

static void streams_overrun(struct trial *trial) {
  expect_close_for(trial, (struct offence){STREAM_WINDOW_BYTES, .kind = FRAME_DATA, .size = 1});
}

static void streams_after_end(struct trial *trial) {
  expect_close_for(trial, (struct offence){.ends_data = true, .kind = FRAME_DATA, .size = 1});
}

static void streams_short_credit(struct trial *trial) {
  expect_close_for(trial, (struct offence){.kind = FRAME_CREDIT, .size = trial_pick(trial, 0, 3)});
}

static bool read_status(struct trial *trial, sonde_AgentStatus *status) {
  struct client_call call = {.service = "agent",
                             .method = sonde_AgentMethod_AGENT_GET_STATUS,
                             .reply_type = sonde_AgentStatus_fields,
                             .reply = status};
  return client_call(trial->subject->bystander, &call) == 0 ||
         trial_skip(trial, "the agent's counters cannot be read: %s", call.error.message);
}

// The counters are the whole agent's, so they tell only while it has no other client.
// Open calls are a failure only if there were none before.
static bool await_idle(struct trial *trial, bool was_idle) {
  sonde_AgentStatus status = {0};
  for (unsigned i = 0; i < LIMIT_CHECK_SETTLE_MS / POLL_MS; i++) {
    if (!read_status(trial, &status))
      return false;
    if (status.sessions == 1 && !status.open_calls)
      return true;
    usleep(POLL_MS * 1000);
  }
  if (status.sessions != 1 || !was_idle)
    return trial_skip(trial, "the agent has other clients, whose calls count too");
  return trial_fail(trial, "%u calls of closed sessions are still open", status.open_calls);
}

static void streams_disconnect(struct trial *trial) {
  AUTO_PEER struct peer peer = {0};
  struct frame list;
  sonde_AgentStatus status = {0};
  if (!await_idle(trial, false) || !list_start(&peer, trial, &list) || !read_status(trial, &status))
    return;
  // A short list is over by now. These arrive together with the end of the connection.
  for (uint32_t i = 1; i < MIN(ABANDONED_CALLS, peer.hello.max_calls); i++)
    peer_ask(&peer, list);
  if (!peer_send(&peer, SIZE_MAX))
    return;
  peer_close(&peer);
  if (status.sessions == 1)
    trial_skip(trial, "each connection has an agent of its own");
  else
    await_idle(trial, true);
}

static void streams_profile(struct trial *trial) {
  trial_skip(trial, "a capture would take memory and a place from other clients");
}

const struct rule stream_rules[] = {
    {"streams.records", "a stream is a reply, whole records and an end", streams_records},
    {"streams.refused", "a failed reply completes a streaming call", streams_refused},
    {"streams.cancel", "a cancelled call ends once, and the session goes on", streams_cancel},
    {"streams.credit", "data stops at its credit, and goes on with more", streams_credit},
    {"streams.busy-id", "a request with an id in use closes the session", streams_busy_id},
    {"streams.overrun", "data beyond its credit closes the session", streams_overrun},
    {"streams.after-end", "data after its end closes the session", streams_after_end},
    {"streams.short-credit", "a credit with no count closes the session", streams_short_credit},
    {"streams.disconnect", "closing the connection leaves no call open", streams_disconnect},
    {"streams.profile", "a profile's records decode into stacks", streams_profile},
    {0},
};
