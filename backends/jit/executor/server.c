#include "backends/jit/executor/server.h"

#include "backends/jit/executor/blocks.h"
#include "backends/jit/executor/image.h"
#include "base/text.h"
#include <errno.h>
#include <pb_encode.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>

// Limit: compiles inside compiles. Past it: the call fails.
#define LIMIT_JIT_NESTED_COMPILES 32U

// A compile that the client has yet to answer.
struct wait {
  struct wait *outer;
  uint32_t depth; // its id
  bool is_answered;
  int result;
  uint64_t address;
  struct error *error;
};

static server_handler *serve_request;
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct wait *waits;
static _Thread_local unsigned own_waits;

// The agent says what happened, if it is still there: it ends an executor whose channel is closed.
static _Noreturn void server_lost(void) {
  for (close(CHANNEL_FD);;)
    pause();
}

void server_send(struct channel_header header, const void *body, size_t size) {
  struct iovec parts[] = {{&header, sizeof header}, {(void *)body, size}};
  struct msghdr message = {.msg_iov = parts, .msg_iovlen = ARRAY_SIZE(parts)};
  if (TEMP_FAILURE_RETRY(sendmsg(CHANNEL_FD, &message, MSG_NOSIGNAL)) < 0)
    server_lost();
}

void server_reply(uint32_t id, int result, const pb_msgdesc_t *type, const void *message,
                  const struct error *error) {
  struct channel_header header = {.kind = CHANNEL_REPLY, .error = result, .id = id};
  uint8_t bytes[sonde_JitInfo_size]; // the largest
  pb_ostream_t stream = pb_ostream_from_buffer(bytes, sizeof bytes);
  if (result < 0)
    server_send(header, error->message, strlen(error->message));
  else
    server_send(header, bytes,
                type && pb_encode(&stream, type, message) ? stream.bytes_written : 0);
}

// Another thread's requests may have changed the block since the transfer began.
static void serve_chunk(const struct channel_packet *packet) {
  const struct channel_header *header = &packet->header;
  bool is_read = header->kind == CHANNEL_READ;
  struct error error;
  int result =
      memory_check(header->address, header->size, is_read ? PROT_READ : PROT_WRITE, &error);
  if (result == 0 && !is_read)
    memcpy((void *)header->address, packet->body, header->size);
  if (result == 0 && is_read)
    server_send((struct channel_header){.kind = CHANNEL_REPLY, .id = header->id},
                (const void *)header->address, header->size);
  else
    server_reply(header->id, result, NULL, NULL, &error);
}

static void take_answer(const struct channel_packet *packet) {
  struct wait *wait = waits;
  while (wait && wait->depth != packet->header.id)
    wait = wait->outer;
  if (!wait)
    return;
  wait->is_answered = true;
  wait->result = packet->header.error;
  wait->address = packet->header.address;
  TEXT_COPY(wait->error->message, (const char *)packet->body);
}

static void serve_one(int flags) {
  static struct channel_packet packet;
  ssize_t got = recv(CHANNEL_FD, &packet, sizeof packet.header + CHANNEL_BODY_BYTES, flags);
  if (got < 0 && (errno == EAGAIN || errno == EINTR))
    return;
  if (got < (ssize_t)sizeof packet.header)
    server_lost();
  size_t size = (size_t)got - sizeof packet.header;
  packet.body[size] = 0;
  if (packet.header.kind == CHANNEL_REQUEST)
    serve_request(&packet, size);
  else if (packet.header.kind == CHANNEL_COMPILED)
    take_answer(&packet);
  else
    serve_chunk(&packet);
}

void server_run(server_handler *handler) {
  serve_request = handler;
  for (;;) {
    poll(&(struct pollfd){CHANNEL_FD, POLLIN}, 1, -1);
    pthread_mutex_lock(&lock);
    serve_one(MSG_DONTWAIT);
    pthread_mutex_unlock(&lock);
  }
}

// A call made during a compile keeps the lock, so that waits always end innermost first.
void server_pause(void) {
  image_publish();
  if (!own_waits)
    pthread_mutex_unlock(&lock);
}

void server_resume(void) {
  if (!own_waits)
    pthread_mutex_lock(&lock);
}

int server_compile(uint64_t trampoline, uint64_t *address, struct error *error) {
  if (own_waits >= LIMIT_JIT_NESTED_COMPILES)
    return ERROR(error, -ENOSPC, "compiles are nested %u deep, the limit", own_waits);
  pthread_mutex_lock(&lock);
  struct wait wait = {.outer = waits, .depth = ++own_waits, .error = error};
  waits = &wait;
  server_send((struct channel_header){CHANNEL_COMPILE, .id = wait.depth, .address = trampoline},
              NULL, 0);
  while (!wait.is_answered)
    serve_one(0);
  waits = wait.outer;
  own_waits--;
  image_publish();
  pthread_mutex_unlock(&lock);
  *address = wait.address;
  return wait.result;
}
