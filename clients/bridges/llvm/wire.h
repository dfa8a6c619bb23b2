// LLVM's remote executor protocol: its messages, and the "simple packed serialization" in them, in
// which everything is little-endian and a string or sequence begins with a 64-bit count.
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"

// Limit: an object, or one message of LLVM's. Past it: refused.
#define LIMIT_EPC_MESSAGE_BYTES (1024 * MIB)

enum epc_opcode {
  EPC_SETUP,
  EPC_HANGUP,
  EPC_RESULT,
  EPC_CALL,
};

struct epc_message {
  uint64_t opcode, sequence;
  uint64_t tag; // of a call, the function's address
  struct cursor body;
};

// Returns the size of the message that `input` begins with, 0 if it is not whole, or -EPROTO.
ssize_t epc_message_parse(const struct buffer *input, struct epc_message *message);
// Both block, and return a negative errno on failure. Reading returns 0 at the end, and else 1.
int epc_read_some(int fd, struct buffer *input);
int epc_message_write(int fd, enum epc_opcode opcode, uint64_t sequence, uint64_t tag,
                      const struct buffer *body);

static inline void sps_put_u64(struct buffer *out, uint64_t value) {
  buffer_append(out, &value, sizeof value);
}

static inline void sps_put_text(struct buffer *out, const char *text) {
  sps_put_u64(out, strlen(text));
  buffer_append_text(out, text);
}

static inline struct cursor sps_bytes(struct cursor *cursor) {
  return cursor_slice(cursor, cursor_u64(cursor));
}

// The count of a sequence whose elements take at least this much each; 0 if they cannot be there.
static inline uint64_t sps_count(struct cursor *cursor, size_t least_bytes) {
  uint64_t count = cursor_u64(cursor);
  if (count > cursor_left(cursor) / least_bytes)
    cursor_fail(cursor);
  return cursor->failed ? 0 : count;
}

#define EPC_DYLIB_MANAGER "__llvm_orc_SimpleExecutorDylibManager_"
#define EPC_MEMORY_MANAGER "__llvm_orc_SimpleExecutorMemoryManager_"
#define EPC_BOOTSTRAP "__llvm_orc_bootstrap_"
