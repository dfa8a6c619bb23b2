// A JIT executor that grants every request and runs nothing. Calls take until the script ends them.
#include "fuzz/protocol/kernel/kernel.h"

#include "backends/jit/channel.h"
#include <string.h>

static struct channel_packet packet;

static void executor_send(struct task *process, struct channel_header header, size_t size) {
  packet.header = header;
  file_write(process->fds[CHANNEL_FD], &packet, sizeof header + size);
}

void executor_run(struct task *process) {
  ssize_t got = file_read(process->fds[CHANNEL_FD], &packet, sizeof packet);
  struct channel_header header = packet.header;
  if (got == 0 || (got > 0 && header.kind == CHANNEL_REQUEST &&
                   header.method == sonde_JitMethod_JIT_TERMINATE_SESSION)) {
    process_end(process, 0);
    return;
  }
  if (got < 0 || header.kind == CHANNEL_COMPILED)
    return;
  if (header.method >= sonde_JitMethod_JIT_CALL_INT_VOID &&
      header.method <= sonde_JitMethod_JIT_CALL_MAIN) {
    process->message = process->message << 8 | (header.id & 0xff);
    return;
  }
  size_t size = header.kind == CHANNEL_READ ? MIN(header.size, CHANNEL_BODY_BYTES) : 0;
  memset(packet.body, 0, size);
  executor_send(process, (struct channel_header){CHANNEL_REPLY, header.method, .id = header.id},
                size);
}

// `message` is a stack of the running calls' ids.
void executor_act(struct task *process, uint8_t detail) {
  struct channel_header header = {.kind = (uint16_t)(CHANNEL_REPLY + detail % 6),
                                  .error = detail & 0x40 ? -EFAULT : 0,
                                  .id = process->message & 0xff,
                                  .size = SIGSEGV,
                                  .address = CODE_START};
  if (header.kind == CHANNEL_REPLY)
    process->message >>= 8;
  memcpy(packet.body, "word\n", sizeof "word\n");
  executor_send(process, header, detail & 0x80 ? sizeof "word\n" : 0);
}
