#include "helper/tracer_link.h"

#include "base/buffer.h"
#include "helper/call.h"
#include "loop/job.h"
#include "loop/loop.h"
#include "process/thread_stop.h"
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

enum {
  ALIGNMENT = 8,
  READ_BYTES = 128 * KIB,
};

struct header {
  uint32_t kind, id;
  uint64_t value, size;
};

union descriptor_space {
  struct cmsghdr header;
  char bytes[CMSG_SPACE(sizeof(int))];
};

struct tracer_link {
  int fd;
  uint32_t pid; // 0 in the tracer itself
  struct sonde_job *reader, *writer;
  tracer_receiver *receive;
  void *context;
  struct buffer in, out;
  struct buffer fds_in, fds_out; // queues of int
  bool is_broken, has_ended, is_delivering, is_closed;
};

static size_t padded(size_t size) {
  return (size + ALIGNMENT - 1) & -(size_t)ALIGNMENT;
}

static int fds_pop(struct buffer *fds) {
  int fd = -1;
  if (fds->size) {
    memcpy(&fd, fds->data, sizeof fd);
    buffer_consume(fds, sizeof fd);
  }
  return fd;
}

static void fds_push(struct buffer *fds, int fd) {
  buffer_append(fds, &fd, sizeof fd);
  if (fds->failed)
    fd_close(&fd);
}

static void fds_free(struct buffer *fds) {
  while (fds->size)
    fd_close(&(int){fds_pop(fds)});
  buffer_free(fds);
}

void tracer_link_close(struct tracer_link *link) {
  if (!link)
    return;
  link->is_closed = true;
  if (link->is_delivering)
    return;
  job_free(link->reader);
  job_free(link->writer);
  fd_close(&link->fd);
  fds_free(&link->fds_in);
  fds_free(&link->fds_out);
  buffer_free(&link->in);
  buffer_free(&link->out);
  free(link);
}

static void link_break(struct tracer_link *link) {
  link->is_broken = true;
  job_stop(link->writer);
  job_at(link->reader, 0);
}

// One descriptor goes with each write, so all but the last get a single byte, and none is later
// than its message.
static ssize_t link_write(struct tracer_link *link) {
  union descriptor_space space = {
      {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
  struct iovec bytes = {link->out.data, link->fds_out.size > sizeof(int) ? 1 : link->out.size};
  struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1};
  if (link->fds_out.size) {
    memcpy(CMSG_DATA(&space.header), link->fds_out.data, sizeof(int));
    message.msg_control = &space;
    message.msg_controllen = sizeof space;
  }
  ssize_t put = sendmsg(link->fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (put < 0)
    return -errno;
  fd_close(&(int){fds_pop(&link->fds_out)});
  buffer_consume(&link->out, (size_t)put);
  return put;
}

static void link_flush(void *context) {
  struct tracer_link *link = context;
  if (link->is_broken)
    return;
  ssize_t result = link->out.failed || link->fds_out.failed ? -ENOMEM : 0;
  while (result >= 0 && link->out.size)
    result = link_write(link);
  if (result == -EAGAIN)
    result = job_watch(link->writer, link->fd, POLLOUT, false);
  if (result < 0)
    link_break(link);
}

void tracer_link_send(struct tracer_link *link, struct tracer_message message) {
  static const uint8_t padding[ALIGNMENT];
  if (link->is_broken)
    return;
  bool was_waiting = link->out.size;
  buffer_append(&link->out, &(struct header){message.kind, message.id, message.value, message.size},
                sizeof(struct header));
  buffer_append(&link->out, message.body, message.size);
  buffer_append(&link->out, padding, padded(message.size) - message.size);
  if (link->pid && (!was_waiting || link->out.failed))
    link_flush(link);
}

void tracer_link_attach_fd(struct tracer_link *link, int fd) {
  if (link->is_broken)
    return;
  int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (copy < 0)
    link_break(link);
  else
    fds_push(&link->fds_out, copy);
}

int tracer_link_take_fd(struct tracer_link *link) {
  return fds_pop(&link->fds_in);
}

static ssize_t link_read(struct tracer_link *link) {
  union descriptor_space space = {0};
  struct iovec room = {buffer_reserve(&link->in, READ_BYTES), READ_BYTES};
  struct msghdr message = {
      .msg_iov = &room, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof space};
  if (!room.iov_base)
    return -ENOMEM;
  ssize_t got = recvmsg(link->fd, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  if (got <= 0)
    return got ? -errno : -ECONNRESET;
  link->in.size += (size_t)got;
  int fd = -1;
  if (CMSG_FIRSTHDR(&message))
    memcpy(&fd, CMSG_DATA(&space.header), sizeof fd);
  if (fd >= 0 || (message.msg_flags & MSG_CTRUNC))
    fds_push(&link->fds_in, fd);
  return link->fds_in.failed ? -ENOMEM : got;
}

// False if no whole message has come.
static bool link_deliver(struct tracer_link *link) {
  struct header header;
  if (link->in.size < sizeof header)
    return false;
  memcpy(&header, link->in.data, sizeof header);
  size_t size = sizeof header + padded(header.size);
  if (link->in.size < size)
    return false;
  link->receive(link->context,
                &(struct tracer_message){header.kind, header.id, header.value,
                                         link->in.data + sizeof header, header.size});
  buffer_consume(&link->in, size);
  return true;
}

static void link_readable(void *context) {
  struct tracer_link *link = context;
  ssize_t result = 0;
  link->is_delivering = true;
  while (result >= 0 && !link->is_closed) {
    if (!link_deliver(link)) {
      result = link->is_broken ? -EPIPE : link_read(link);
    } else if (loop_should_yield()) {
      job_at(link->reader, 0);
      break;
    }
  }
  if (result < 0 && result != -EAGAIN) {
    link->is_broken = link->has_ended = true;
    job_stop(link->reader);
    job_stop(link->writer);
    shutdown(link->fd, SHUT_WR);
    link->receive(link->context, NULL);
  }
  link->is_delivering = false;
  if (link->is_closed)
    tracer_link_close(link);
}

// Takes `fd`, even if it fails.
static int link_new(int fd, tracer_receiver *receive, void *context, struct tracer_link **made) {
  struct tracer_link *link = malloc(sizeof *link);
  if (!link) {
    fd_close(&fd);
    return -ENOMEM;
  }
  *link = (struct tracer_link){
      fd, 0, job_new(link_readable, link), job_new(link_flush, link), receive, context};
  if (!link->reader || !link->writer || job_watch(link->reader, fd, POLLIN, true) < 0) {
    tracer_link_close(link);
    return -ENOMEM;
  }
  *made = link;
  return 0;
}

int tracer_link_spawn(const char *name, tracer_receiver *receive, void *context,
                      struct tracer_link **link) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
    return -errno;
  AUTO_CLOSE int ours = ends[0];
  AUTO_CLOSE int theirs = ends[1];
  uint32_t pid;
  AUTO_CLOSE int control =
      helper_spawn(&(struct helper_launch){name, "", sizeof(char), theirs}, &pid);
  int result = control < 0 ? control : link_new(fd_take(&ours), receive, context, link);
  if (result == 0)
    (*link)->pid = pid;
  return result;
}

static int signal_fd = -1;

static void signal_arrived(void *context) {
  const struct tracer_program *program = context;
  struct signalfd_siginfo signal;
  while (read(signal_fd, &signal, sizeof signal) > 0)
    if (signal.ssi_signo == SIGTERM)
      thread_stops_give_up();
  if (restarts_have_given_up() && program->gave_up)
    program->gave_up();
}

static int signals_watch(const struct tracer_program *program) {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGTERM);
  sigprocmask(SIG_BLOCK, &set, NULL);
  signal_fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
  struct sonde_job *job = signal_fd < 0 ? NULL : job_new(signal_arrived, (void *)program);
  return job ? job_watch(job, signal_fd, POLLIN, true) : -ENOMEM;
}

int tracer_link_serve(const struct tracer_program *program, int fd) {
  struct error error;
  struct tracer_link *link = NULL;
  helper_outlive_agent();
  helper_calls_run_in_place();
  int result = loop_init(&error);
  if (result < 0 || (result = reaper_init()) < 0 || (result = signals_watch(program)) < 0 ||
      (result = link_new(fd, program->receive, NULL, &link)) < 0 ||
      (result = program->start(link)) < 0)
    return result;
  while (program->is_busy() || !link->has_ended || thread_stops_are_busy()) {
    link_flush(link);
    loop_turn();
  }
  return 0;
}
