#include "fuzz/protocol/peer.h"

#include "fuzz/protocol/agent.h"
#include "proto/session.pb.h"
#include <string.h>

enum {
  // An endless stream or a long upload would only make an input slow.
  TRAFFIC_BYTES = 3 * MIB
};

void peer_connect(struct peer *peer, enum transport transport, uint32_t rights) {
  peer_close(peer);
  memset(peer, 0, sizeof *peer);
  peer->transport = transport;
  peer->next_id = 1;
  peer->oracle.rights = rights;
  peer->oracle.needs_token = transport == TRANSPORT_TCP;
  trace("a client connects over transport %d with the rights %#x", transport, rights);
  struct file *up[2], *down[2];
  if (transport == TRANSPORT_PIPES) {
    pipe_new(up);
    pipe_new(down);
  } else {
    sockets_new(up, false);
    down[0] = file_ref(up[1]);
    down[1] = up[0];
  }
  peer->out = up[1];
  peer->in = down[0];
  agent_connect(up[0], down[1], rights, transport == TRANSPORT_TCP);
}

void peer_close_output(struct peer *peer) {
  if (peer->out) {
    peer->out->out->has_writer = false;
    peer->out->out->writes++;
  }
  file_unref(peer->out);
  peer->out = NULL;
}

void peer_close(struct peer *peer) {
  if (peer->in)
    trace("a client with the rights %#x leaves", peer->oracle.rights);
  peer_close_output(peer);
  file_unref(peer->in);
  file_unref(peer->passing);
  peer->in = peer->passing = NULL;
  bytes_free(&peer->outbox);
  oracle_free(&peer->oracle);
}

void peer_queue(struct peer *peer, struct frame frame) {
  if (!peer->out || peer->outbox.size > TRAFFIC_BYTES)
    return;
  AUTO_BUFFER struct buffer bytes = {0};
  frame_append(&bytes, frame);
  peer->last_frame = peer->outbox.size;
  bytes_append(&peer->outbox, bytes.data, bytes.size);
}

void peer_queue_hello(struct peer *peer) {
  static const char body[] = "\x08\x01\x10\x01\x1a\x06" AGENT_TOKEN;
  peer_queue(peer, (struct frame){sizeof body - 1, FRAME_REQUEST,
                                  .method = sonde_SessionMethod_SESSION_HELLO, .id = peer->next_id,
                                  .body = (const uint8_t *)body});
  peer->next_id += 2;
}

void peer_queue_credit(struct peer *peer, uint32_t id, uint32_t bytes) {
  peer_queue(peer,
             (struct frame){sizeof bytes, FRAME_CREDIT, .id = id, .body = (const uint8_t *)&bytes});
}

bool peer_send(struct peer *peer, size_t most) {
  struct bytes *outbox = &peer->outbox;
  if (!peer->out || !outbox->size)
    return false;
  ssize_t put = queue_write(peer->out->out, outbox->data, MIN(most, outbox->size), peer->passing);
  if (put <= 0)
    return false;
  file_unref(peer->passing);
  peer->passing = NULL;
  oracle_sent(&peer->oracle, outbox->data, (size_t)put);
  memmove(outbox->data, outbox->data + put, outbox->size -= (size_t)put);
  peer->last_frame -= MIN(peer->last_frame, (size_t)put);
  return true;
}

bool peer_receive(struct peer *peer, size_t most) {
  static uint8_t bytes[256 * KIB];
  if (!peer->in || peer->received_bytes > TRAFFIC_BYTES)
    return false;
  ssize_t got = file_read(peer->in, bytes, MIN(most, sizeof bytes));
  peer->has_seen_end |= got == 0;
  if (got <= 0)
    return false;
  peer->received_bytes += (size_t)got;
  oracle_received(&peer->oracle, bytes, (size_t)got);
  return true;
}

bool peer_is_owed_answers(const struct peer *peer) {
  const struct oracle *oracle = &peer->oracle;
  return peer->out && !peer->has_seen_end && peer->received_bytes <= TRAFFIC_BYTES &&
         !oracle->is_over && !oracle->is_swamped && !oracle->sent.size && oracle->call_count;
}
