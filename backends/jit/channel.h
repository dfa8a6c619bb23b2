// What the agent and an executor say to each other: one message a packet, on a socket pair. Both
// come from one build, so this is no public format. Client code can write to the executor's end,
// so the agent trusts nothing that it reads.
#pragma once

#include "base/macros.h"
#include "proto/frame.h"
#include "proto/jit.pb.h"

enum {
  CHANNEL_FD = 3, // in the executor
  CHANNEL_BODY_BYTES = LIMIT_FRAME_BODY_BYTES,
};

enum channel_kind {
  // To the executor.
  CHANNEL_REQUEST = 1, // the client's own message; for a transfer, only its range is checked
  CHANNEL_READ,        // `size` bytes at `address`
  CHANNEL_WRITE,       // the body, at `address`
  CHANNEL_COMPILED,    // `address`, or `error` and a sentence
  // To the agent.
  CHANNEL_REPLY,   // a message or bytes, or `error` and a sentence
  CHANNEL_COMPILE, // for the trampoline at `address`
  CHANNEL_DYING,   // of signal `size`; the body is what there is to add, in words
  CHANNEL_FRAME,   // at `address`; the body is its name
  CHANNEL_ROOT,    // the frames so far are the whole stack
};

struct channel_header {
  uint16_t kind, method;
  int32_t error;
  uint32_t id, size;
  uint64_t address;
};

struct channel_packet {
  struct channel_header header;
  uint8_t body[CHANNEL_BODY_BYTES + 1]; // with room to end a sentence
};

// The body of the first request, whose method is JIT_OPEN.
struct executor_settings {
  char version[32];
  sonde_JitLimits limits;
  uint32_t uid; // to take if started as root
  bool line_buffered;
};
