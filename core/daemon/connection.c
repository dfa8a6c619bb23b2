#include "daemon/connection.h"

#include "base/clock.h"
#include "base/log.h"
#include "loop/loop.h"
#include "loop/timer.h"
#include "proto/frame.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

// Limit: peers that have not said hello. Past it: the oldest is dropped.
#define LIMIT_UNAUTHENTICATED_SESSIONS 128U
// Limit: sessions at once. Past it: a new one is refused.
#define LIMIT_SESSIONS 4096U
// Limit: for a closing peer to take its last frames. Past it: the connection is dropped.
#define LIMIT_SESSION_CLOSE_MS 2000U

enum {
  READ_BYTES = 16 * KIB,
  // Closing TCP with unread input sends a reset, which can destroy the last status on its way.
  LINGER_MS = 250,
};

enum connection_state {
  CONNECTION_SERVING,
  CONNECTION_FLUSHING,  // the session has closed, and its last output is on its way
  CONNECTION_LINGERING, // discarding input until the peer closes too
};

struct connection {
  struct list link;
  enum connection_state state;
  bool is_stranger, is_tcp, input_ended;
  uint64_t opened_ns;
  struct sonde_session *session;
  struct loop_scope scope;
  struct loop_channel in, out;
  struct loop_operation read, write;
  struct loop_timer pump, deadline;
  struct buffer sending;
  struct msghdr message;
  struct iovec message_bytes;
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(LIMIT_PASSED_FDS * sizeof(int))];
  uint8_t received[READ_BYTES];
};

// Strangers have not said a valid hello. Oldest first.
static struct list strangers = LIST_INITIALIZER(strangers);
static struct list members = LIST_INITIALIZER(members);
static size_t stranger_count;
static struct connection_counters counters;

static void close_both(int read_fd, int write_fd) {
  close(read_fd);
  if (write_fd != read_fd)
    close(write_fd);
}

static void close_passed_fd(int fd) {
  close(fd);
}

// With no session, closes them.
static void take_passed_fds(struct connection *connection, struct sonde_session *session) {
  const struct cmsghdr *header = (const struct cmsghdr *)(void *)connection->control;
  bool has_fds = header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS;
  for (size_t at = CMSG_LEN(0); has_fds && at + sizeof(int) <= header->cmsg_len;
       at += sizeof(int)) {
    int fd;
    memcpy(&fd, connection->control + at, sizeof fd);
    if (session)
      session_receive_fd(session, fd);
    else
      close(fd);
  }
  memset(connection->control, 0, sizeof *header);
}

static void connection_closed(struct loop_scope *scope) {
  struct connection *connection = CONTAINER_OF(scope, struct connection, scope);
  take_passed_fds(connection, NULL);
  close_both(connection->in.fd, connection->out.fd);
  buffer_free(&connection->sending);
  free(connection);
  counters.open--;
}

static void connection_drop(struct connection *connection) {
  log_debug("%s: disconnected", session_peer(connection->session));
  session_free(connection->session);
  list_remove(&connection->link);
  stranger_count -= connection->is_stranger;
  loop_timer_stop(&connection->pump);
  loop_timer_stop(&connection->deadline);
  loop_scope_close(&connection->scope, connection_closed);
}

static void connection_pump(struct loop_timer *timer);

static void connection_wake(void *context) {
  struct connection *connection = context;
  loop_timer_set(&connection->pump, 0, connection_pump);
}

static void deadline_passed(struct loop_timer *timer) {
  struct connection *connection = CONTAINER_OF(timer, struct connection, deadline);
  if (connection->state == CONNECTION_SERVING)
    session_close(connection->session, -ETIMEDOUT, "no hello came in time");
  else
    connection_drop(connection);
}

static void read_completed(struct loop_operation *operation, int result) {
  struct connection *connection = CONTAINER_OF(operation, struct connection, read);
  take_passed_fds(connection, connection->session);
  // Each later request would get the descriptor that was meant for another.
  if (connection->message.msg_flags & MSG_CTRUNC)
    session_close(connection->session, -EMFILE, "the agent has no room for a passed descriptor");
  if (result > 0)
    session_receive(connection->session, connection->received, (size_t)result);
  else
    connection->input_ended = true;
  connection_wake(connection);
}

static void write_completed(struct loop_operation *operation, int result) {
  struct connection *connection = CONTAINER_OF(operation, struct connection, write);
  if (result <= 0) {
    connection_drop(connection);
    return;
  }
  counters.bytes_sent += (uint64_t)result;
  buffer_consume(&connection->sending, (size_t)result);
  connection_wake(connection);
}

static void connection_read(struct connection *connection) {
  if (loop_is_pending(&connection->read))
    return;
  if (connection->is_tcp || !connection->in.is_socket) {
    loop_read(&connection->read, &connection->scope, connection->in, connection->received,
              sizeof connection->received, read_completed);
    return;
  }
  connection->message_bytes = (struct iovec){connection->received, sizeof connection->received};
  connection->message = (struct msghdr){.msg_iov = &connection->message_bytes,
                                        .msg_iovlen = 1,
                                        .msg_control = connection->control,
                                        .msg_controllen = sizeof connection->control};
  loop_receive_message(&connection->read, &connection->scope, connection->in.fd,
                       &connection->message, read_completed);
}

static void connection_write(struct connection *connection) {
  if (loop_is_pending(&connection->write))
    return;
  if (!connection->sending.size)
    session_take_output(connection->session, &connection->sending);
  if (connection->sending.size)
    loop_write(&connection->write, &connection->scope, connection->out, connection->sending.data,
               connection->sending.size, write_completed);
  else if (connection->sending.capacity > LIMIT_FRAME_BODY_BYTES)
    buffer_free(&connection->sending);
}

static void connection_serve(struct connection *connection) {
  enum session_step step;
  do
    step = session_step(connection->session);
  while (step == SESSION_STEPPED && !loop_should_yield());
  if (step == SESSION_STEPPED)
    connection_wake(connection);
  else if (step == SESSION_NEEDS_INPUT && connection->input_ended)
    session_close(connection->session, 0, NULL);
  else if (step == SESSION_NEEDS_INPUT)
    connection_read(connection);

  enum session_state state = session_state(connection->session);
  if (state == SESSION_CLOSED) {
    connection->state = CONNECTION_FLUSHING;
    loop_timer_set_in_ms(&connection->deadline, LIMIT_SESSION_CLOSE_MS, deadline_passed);
  } else if (state != SESSION_AWAITING_HELLO && connection->is_stranger) {
    connection->is_stranger = false;
    stranger_count--;
    list_remove(&connection->link);
    list_append(&members, &connection->link);
    loop_timer_stop(&connection->deadline);
  }
}

static void connection_pump(struct loop_timer *timer) {
  struct connection *connection = CONTAINER_OF(timer, struct connection, pump);
  if (connection->state == CONNECTION_SERVING)
    connection_serve(connection);
  connection_write(connection);
  if (connection->state == CONNECTION_SERVING || connection->sending.size)
    return;
  if (!connection->is_tcp || connection->input_ended) {
    connection_drop(connection);
    return;
  }
  if (connection->state == CONNECTION_FLUSHING) {
    connection->state = CONNECTION_LINGERING;
    shutdown(connection->out.fd, SHUT_WR);
    loop_timer_set_in_ms(&connection->deadline, LINGER_MS, deadline_passed);
  }
  connection_read(connection);
}

static struct loop_channel channel_for(int fd) {
  struct stat status;
  bool is_socket = fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode);
  if (!is_socket)
    fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
  return (struct loop_channel){fd, is_socket};
}

// Frees a descriptor by dropping the peer that has gone longest without a valid hello, if any.
static void evict_stranger(void) {
  if (list_is_empty(&strangers))
    return;
  counters.refused++;
  connection_drop(CONTAINER_OF(strangers.next, struct connection, link));
}

int connection_open(const struct connection_options *options) {
  if (stranger_count >= LIMIT_UNAUTHENTICATED_SESSIONS || counters.open >= LIMIT_SESSIONS)
    evict_stranger();
  // Left uninitialized, so that the read buffer costs no memory until it is used.
  struct connection *connection = malloc(sizeof *connection);
  struct sonde_session *session = session_new(
      &(struct session_options){options->registry, options->peer, options->rights, options->token,
                                connection_wake, connection, close_passed_fd});
  if (!connection || !session) {
    session_free(session);
    free(connection);
    close_both(options->read_fd, options->write_fd);
    counters.refused++;
    return -ENOMEM;
  }
  memset(connection, 0, offsetof(struct connection, received));
  connection->session = session;
  connection->is_stranger = true;
  connection->opened_ns = clock_now_ns();
  connection->is_tcp = options->is_tcp;
  connection->in = channel_for(options->read_fd);
  connection->out = channel_for(options->write_fd);
  loop_scope_init(&connection->scope);
  list_append(&strangers, &connection->link);
  stranger_count++;
  counters.open++;
  log_debug("%s: connected", options->peer);

  if (counters.open - stranger_count >= LIMIT_SESSIONS) {
    counters.refused++;
    session_close(session, -ENOSPC, "the agent has as many sessions as it can take");
  } else if (!options->rights) {
    counters.refused++;
    session_close(session, -EKEYREJECTED,
                  "this agent admits only root, its own user and the group given to its --group");
  }
  loop_timer_set_in_ms(&connection->deadline, LIMIT_HELLO_MS, deadline_passed);
  connection_wake(connection);
  return 0;
}

const struct connection_counters *connection_counters(void) {
  return &counters;
}

bool connections_evict_silent(uint32_t silence_ms) {
  size_t before = stranger_count;
  uint64_t now_ns = clock_now_ns();
  while (stranger_count &&
         now_ns - CONTAINER_OF(strangers.next, struct connection, link)->opened_ns >=
             silence_ms * NS_PER_MS)
    evict_stranger();
  return stranger_count < before;
}

static void connections_for_each(void (*visit)(struct connection *connection)) {
  LIST_FOR_EACH (link, &strangers)
    visit(CONTAINER_OF(link, struct connection, link));
  LIST_FOR_EACH (link, &members)
    visit(CONTAINER_OF(link, struct connection, link));
}

static void connection_shut_down(struct connection *connection) {
  session_shut_down(connection->session);
}

void connections_shut_down(void) {
  connections_for_each(connection_shut_down);
}

void connections_abort(void) {
  connections_for_each(connection_drop);
}
