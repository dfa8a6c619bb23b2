#include "bridges/llvm/bridge.h"

#include <errno.h>

void bridge_free(struct bridge *bridge) {
  table_free(&bridge->allocators);
}

// Returns 1 to go on.
static int bridge_answer(struct bridge *bridge, const struct epc_message *message) {
  if (message->opcode == EPC_HANGUP)
    return 0;
  if (message->opcode != EPC_CALL)
    return ERROR(&bridge->error, -EPROTO, "the linker sent a message that no executor expects");
  AUTO_BUFFER struct buffer reply = {0};
  int result = bridge_call(bridge, message->tag, message->body, &reply);
  if (result < 0 || bridge->main_address)
    return result;
  result = epc_message_write(bridge->out_fd, EPC_RESULT, message->sequence, 0, &reply);
  if (result < 0)
    return ERROR(&bridge->error, result, "cannot answer the linker: %s", strerror(-result));
  return 1;
}

// Returns 1 to go on.
static int bridge_read(struct bridge *bridge, struct buffer *input) {
  struct pollfd linker = {bridge->in_fd, POLLIN};
  while (!linker.revents && !jit_has_ended(bridge->jit))
    jit_poll(bridge->jit, &linker, -1);
  int result = linker.revents ? epc_read_some(bridge->in_fd, input) : 0;
  if (result < 0)
    return ERROR(&bridge->error, result, "cannot read from the linker: %s", strerror(-result));
  return result;
}

int bridge_serve(struct bridge *bridge) {
  AUTO_BUFFER struct buffer setup = {0}, input = {0};
  bridge_put_setup(bridge, &setup);
  int result = epc_message_write(bridge->out_fd, EPC_SETUP, 0, 0, &setup);
  if (result < 0)
    return ERROR(&bridge->error, result, "cannot greet the linker: %s", strerror(-result));
  do {
    struct epc_message message;
    ssize_t size = epc_message_parse(&input, &message);
    if (size < 0)
      return ERROR(&bridge->error, -EPROTO,
                   "the linker sent a malformed message, or one over 1 GiB");
    result = size ? bridge_answer(bridge, &message) : bridge_read(bridge, &input);
    buffer_consume(&input, (size_t)size);
  } while (result > 0);
  return result;
}
