// A client's end of one connection.
#pragma once

#include "fuzz/protocol/oracle.h"

enum transport {
  TRANSPORT_UNIX,
  TRANSPORT_TCP,
  TRANSPORT_PIPES,
  TRANSPORT_COUNT,
};

struct peer {
  enum transport transport;
  struct file *in, *out; // NULL once closed
  struct file *passing;  // goes with the next bytes
  struct bytes outbox;
  size_t last_frame; // where it starts in the outbox
  bool is_holding;   // the outbox is sent only on demand
  bool is_stalled;   // it reads nothing
  bool has_seen_end;
  uint32_t next_id;
  size_t received_bytes;
  struct oracle oracle;
};

void peer_connect(struct peer *peer, enum transport transport, uint32_t rights);
void peer_close(struct peer *peer);
void peer_close_output(struct peer *peer);
void peer_queue(struct peer *peer, struct frame frame);
void peer_queue_hello(struct peer *peer);
void peer_queue_credit(struct peer *peer, uint32_t id, uint32_t bytes);
// These two return false if no byte moved.
bool peer_send(struct peer *peer, size_t most);
bool peer_receive(struct peer *peer, size_t most);
// Whether the agent has all that it needs to answer every call.
bool peer_is_owed_answers(const struct peer *peer);
