#include "bridges/llvm/bridge.h"

#include "base/clock.h"
#include "bridges/llvm/cpu.h"
#include <errno.h>

// Limit: for objects that are still being linked. Past it: `main` no longer waits.
#define LIMIT_EPC_FRAMES_MS 3000

void bridge_free(struct bridge *bridge) {
  table_free(&bridge->allocators);
  buffer_free(&bridge->segments);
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
static int bridge_read(struct bridge *bridge, struct buffer *input, bool holds_call) {
  struct pollfd linker = {bridge->in_fd, POLLIN};
  bool awaits_frames = holds_call && !bridge->unwritten_count;
  // EH frames are only guessed to be on their way, so the wait for them has an end.
  uint64_t end_ns = clock_now_ns() + LIMIT_EPC_FRAMES_MS * NS_PER_MS;
  while (!linker.revents && !jit_has_ended(bridge->jit)) {
    if (awaits_frames && clock_now_ns() >= end_ns) {
      bridge->unregistered_count = 0;
      return 1;
    }
    jit_poll(bridge->jit, &linker, awaits_frames ? LIMIT_EPC_FRAMES_MS / 10 : -1);
  }
  int result = linker.revents ? epc_read_some(bridge->in_fd, input) : 0;
  if (result < 0)
    return ERROR(&bridge->error, result, "cannot read from the linker: %s", strerror(-result));
  return result;
}

// Answers one message, or puts it into `held` until its time has come. Returns 1 to go on.
static int bridge_step(struct bridge *bridge, struct buffer *input, struct buffer *held) {
  struct epc_message message;
  if (epc_message_parse(held, &message) > 0 && !bridge_is_early(bridge, message.tag)) {
    int result = bridge_answer(bridge, &message);
    buffer_clear(held);
    return result;
  }
  ssize_t size = epc_message_parse(input, &message);
  if (size < 0)
    return ERROR(&bridge->error, -EPROTO, "the linker sent a malformed message, or one over 1 GiB");
  if (!size)
    return bridge_read(bridge, input, held->size);
  int result = 1;
  if (!held->size && bridge_is_early(bridge, message.tag))
    buffer_append(held, input->data, (size_t)size);
  else
    result = bridge_answer(bridge, &message);
  buffer_consume(input, (size_t)size);
  return held->failed ? ERROR(&bridge->error, -ENOMEM, "out of memory") : result;
}

int bridge_serve(struct bridge *bridge) {
  const struct cpu *cpu = cpu_of_triple(jit_info(bridge->jit)->triple);
  if (cpu && bridge->version < cpu->first_llvm)
    return ERROR(&bridge->error, -ENOTSUP,
                 "the agent's machine is %s, for which LLVM %u cannot link; use the llvm-jitlink "
                 "of the package llvm-%u",
                 cpu->name, bridge->version, cpu->first_llvm);
  AUTO_BUFFER struct buffer setup = {0}, input = {0}, held = {0};
  bridge_put_setup(bridge, &setup);
  int result = epc_message_write(bridge->out_fd, EPC_SETUP, 0, 0, &setup);
  if (result < 0)
    return ERROR(&bridge->error, result, "cannot greet the linker: %s", strerror(-result));
  do
    result = bridge_step(bridge, &input, &held);
  while (result > 0);
  return result;
}
