// Pipes and Unix sockets.
#include "fuzz/protocol/kernel/kernel.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

enum {
  PIPE_BYTES = 64 * KIB,
  SOCKET_BYTES = 208 * KIB,
};

static struct queue *queue_new(size_t capacity, bool keeps_boundaries) {
  struct queue *queue = zeroed(sizeof *queue);
  *queue = (struct queue){.capacity = capacity, keeps_boundaries, true, true, .references = 2};
  return queue;
}

void pipe_new(struct file *ends[2]) {
  ends[0] = file_new(FILE_PIPE, O_RDONLY);
  ends[1] = file_new(FILE_PIPE, O_WRONLY);
  ends[0]->in = ends[1]->out = queue_new(PIPE_BYTES, false);
}

void sockets_new(struct file *ends[2], bool keeps_boundaries) {
  ends[0] = file_new(FILE_SOCKET, O_RDWR);
  ends[1] = file_new(FILE_SOCKET, O_RDWR);
  ends[0]->in = ends[1]->out = queue_new(SOCKET_BYTES, keeps_boundaries);
  ends[1]->in = ends[0]->out = queue_new(SOCKET_BYTES, keeps_boundaries);
}

static void queue_pop(struct queue *queue) {
  struct packet *packet = queue->first;
  queue->first = packet->next;
  queue->size -= packet->size - packet->start;
  for (size_t i = 0; i < MAX_PASSED; i++)
    file_unref(packet->passed[i]);
  free(packet);
}

static void queue_unref(struct queue *queue) {
  kernel.activity++;
  if (!--queue->references)
    free(queue);
}

void queues_close(struct file *file) {
  if (file->in) {
    while (file->in->first)
      queue_pop(file->in);
    file->in->has_reader = false;
    file->in->reads++;
    queue_unref(file->in);
  }
  if (file->out) {
    file->out->has_writer = false;
    file->out->writes++;
    queue_unref(file->out);
  }
}

ssize_t queue_write(struct queue *queue, const void *data, size_t size, struct file *passed) {
  if (!queue->has_reader || !queue->has_writer)
    return -EPIPE;
  if (queue->size >= queue->capacity)
    return -EAGAIN;
  if (!queue->keeps_boundaries)
    size = MIN(size, queue->capacity - queue->size);
  if (!size)
    return 0;
  struct packet *packet = zeroed(sizeof *packet + size);
  *packet = (struct packet){.passed = {file_ref(passed)}, .size = size};
  memcpy(packet->data, data, size);
  *(queue->first ? &queue->last->next : &queue->first) = packet;
  queue->last = packet;
  queue->size += size;
  queue->writes++;
  kernel.activity++;
  return (ssize_t)size;
}

ssize_t queue_read(struct queue *queue, void *out, size_t size, struct file **passed) {
  if (!queue->first)
    return queue->has_writer ? -EAGAIN : 0;
  size_t done = 0;
  for (bool is_last = false; !is_last && queue->first && done < size;) {
    struct packet *packet = queue->first;
    size_t part = MIN(size - done, packet->size - packet->start);
    memcpy((uint8_t *)out + done, packet->data + packet->start, part);
    done += part;
    packet->start += part;
    queue->size -= part;
    is_last = queue->keeps_boundaries || packet->passed[0];
    if (passed) {
      memcpy(passed, packet->passed, sizeof packet->passed);
      memset(packet->passed, 0, sizeof packet->passed);
    }
    if (queue->keeps_boundaries || packet->start == packet->size)
      queue_pop(queue);
  }
  queue->reads++;
  kernel.activity++;
  return (ssize_t)done;
}

ssize_t socket_receive(struct file *file, struct msghdr *message) {
  static uint8_t bytes[SOCKET_BYTES];
  size_t size = 0;
  for (size_t i = 0; i < message->msg_iovlen; i++)
    size += message->msg_iov[i].iov_len;
  if (!file->in->keeps_boundaries)
    size = MIN(size, kernel.transfer_limit);
  struct file *passed[MAX_PASSED] = {0};
  ssize_t got = queue_read(file->in, bytes, MIN(size, sizeof bytes), passed);
  if (got < 0)
    return got;
  for (size_t i = 0, done = 0; done < (size_t)got; i++) {
    size_t part = MIN(message->msg_iov[i].iov_len, (size_t)got - done);
    memcpy(message->msg_iov[i].iov_base, bytes + done, part);
    done += part;
  }
  int fds[MAX_PASSED];
  size_t count = 0;
  message->msg_flags = 0;
  for (size_t i = 0; i < MAX_PASSED && passed[i]; i++) {
    if (!message->msg_flags && CMSG_LEN((count + 1) * sizeof(int)) <= message->msg_controllen &&
        !call_fails() && (fds[count] = fd_install(file_ref(passed[i]))) >= 0)
      count++;
    else
      message->msg_flags = MSG_CTRUNC;
    file_unref(passed[i]);
  }
  message->msg_controllen = count ? CMSG_SPACE(count * sizeof(int)) : 0;
  if (count) {
    struct cmsghdr *header = message->msg_control;
    *header = (struct cmsghdr){CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), fds, count * sizeof(int));
  }
  return got;
}

static int pair_install(struct file *ends[2], int fds[2], int flags) {
  if (call_fails() || (fd_count(kernel.current) + 2 > MAX_FDS && refuse(EMFILE))) {
    file_unref(ends[0]);
    file_unref(ends[1]);
    return -1;
  }
  for (int i = 0; i < 2; i++) {
    ends[i]->flags |= flags & O_NONBLOCK;
    fds[i] = kernel.last_pipe[i] = fd_install(ends[i]);
  }
  return 0;
}

STAND_IN(int, pipe2, int fds[2], int flags) {
  struct file *ends[2];
  pipe_new(ends);
  return pair_install(ends, fds, flags);
}

STAND_IN(int, socketpair, int domain UNUSED, int type, int protocol UNUSED, int fds[2]) {
  struct file *ends[2];
  sockets_new(ends, (type & 0xf) != SOCK_STREAM);
  return pair_install(ends, fds, type);
}

static bool is_readable(const void *file) {
  return file_poll(file) & POLLIN;
}

static bool is_writable(const void *file) {
  return file_poll(file) & (POLLOUT | POLLERR);
}

static struct file *socket_await(int fd, int flags, bool (*is_ready)(const void *file)) {
  struct file *file = fd_file(fd);
  REQUIRE(!file || file->kind == FILE_SOCKET, "descriptor %d is not a socket", fd);
  if (file && !(file->flags & O_NONBLOCK) && !(flags & MSG_DONTWAIT))
    task_wait(is_ready, file);
  return file;
}

STAND_IN(ssize_t, send, int fd, const void *data, size_t size, int flags) {
  return libc_result(file_write(socket_await(fd, flags, is_writable), data, size));
}

STAND_IN(ssize_t, recv, int fd, void *out, size_t size, int flags) {
  struct file *file = socket_await(fd, flags, is_readable);
  const struct packet *first = file ? file->in->first : NULL;
  if (!first || !(flags & MSG_PEEK))
    return libc_result(file_read(file, out, size));
  size = MIN(size, first->size - first->start);
  memcpy(out, first->data + first->start, size);
  return (ssize_t)size;
}

STAND_IN(ssize_t, sendmsg, int fd, const struct msghdr *message, int flags) {
  struct file *file = socket_await(fd, flags, is_writable);
  if (!file || call_fails())
    return -1;
  int passed[MAX_PASSED];
  const struct cmsghdr *header = CMSG_FIRSTHDR(message);
  size_t count = header ? (header->cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
  if (header)
    memcpy(passed, CMSG_DATA(header), count * sizeof(int));
  struct bytes bytes = {0};
  for (size_t i = 0; i < message->msg_iovlen; i++)
    bytes_append(&bytes, message->msg_iov[i].iov_base, message->msg_iov[i].iov_len);
  ssize_t put = queue_write(file->out, bytes.data, bytes.size, NULL);
  for (size_t i = 0; put > 0 && i < count; i++)
    file->out->last->passed[i] = file_ref(fd_file(passed[i]));
  bytes_free(&bytes);
  return libc_result(put);
}

STAND_IN(ssize_t, recvmsg, int fd, struct msghdr *message, int flags) {
  struct file *file = socket_await(fd, flags, is_readable);
  return file ? libc_result(socket_receive(file, message)) : -1;
}

STAND_IN(int, shutdown, int fd, int how UNUSED) {
  struct file *file = fd_file(fd);
  if (!file || !file->out)
    return refuse(ENOTSOCK);
  file->out->has_writer = false;
  file->out->writes++;
  return 0;
}
