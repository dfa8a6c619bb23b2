#include "loop/loop.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "loop/timer.h"
#include <assert.h>
#include <liburing.h>
#include <poll.h>
#include <string.h>

// Limit: work in one callback. Past it: it goes on in the next turn.
#define LIMIT_SLICE_US 500U

enum {
  RING_ENTRIES = 256,
  COMPLETIONS_PER_TURN = 64,
};

static struct {
  struct io_uring ring;
  struct list closed_scopes, stall_meters;
  size_t closing_scopes;
  uint64_t slice_end_ns, turn_count, cpu_ns;
} loop;

static int explain_refusal(int result, struct error *error) {
  char setting[16];
  file_read_text(setting, sizeof setting, "/proc/sys/kernel/io_uring_disabled");
  if (result == -EPERM && (setting[0] == '1' || setting[0] == '2'))
    return ERROR(error, -EOPNOTSUPP,
                 "the agent needs io_uring, which this kernel has switched off; allow it with: "
                 "sysctl kernel.io_uring_disabled=0");
  if (result == -EPERM || result == -EACCES || result == -ENOSYS)
    return ERROR(error, -EOPNOTSUPP,
                 "the agent needs io_uring, which is forbidden here (%s); in a container, use a "
                 "seccomp profile that allows io_uring_setup, io_uring_enter and "
                 "io_uring_register, or run the agent on the host; otherwise use a kernel built "
                 "with CONFIG_IO_URING",
                 strerror(-result));
  if (result == -EINVAL)
    return ERROR(error, -EOPNOTSUPP, "this kernel's io_uring is too old; use Linux 6.1 or later");
  return ERROR(error, result, "cannot set up io_uring: %s%s", strerror(-result),
               result == -ENOMEM ? "; raise the locked-memory limit (ulimit -l)" : "");
}

static int ring_restrict(void) {
  static const uint8_t allowed[] = {IORING_OP_ACCEPT, IORING_OP_RECV,     IORING_OP_RECVMSG,
                                    IORING_OP_SEND,   IORING_OP_POLL_ADD, IORING_OP_ASYNC_CANCEL};
  // Naming no flags forbids them all, IOSQE_ASYNC and IOSQE_IO_DRAIN among them.
  struct io_uring_restriction rules[ARRAY_SIZE(allowed)] = {0};
  for (size_t i = 0; i < ARRAY_SIZE(allowed); i++) {
    rules[i].opcode = IORING_RESTRICTION_SQE_OP;
    rules[i].sqe_op = allowed[i];
  }
  unsigned fd = (unsigned)loop.ring.ring_fd;
  int result = io_uring_register(fd, IORING_REGISTER_RESTRICTIONS, rules, ARRAY_SIZE(rules));
  return result < 0 ? result : io_uring_register(fd, IORING_REGISTER_ENABLE_RINGS, NULL, 0);
}

int loop_init(struct error *error) {
  memset(&loop, 0, sizeof loop);
  list_init(&loop.closed_scopes);
  list_init(&loop.stall_meters);
  int result = io_uring_queue_init(RING_ENTRIES, &loop.ring,
                                   IORING_SETUP_R_DISABLED | IORING_SETUP_SUBMIT_ALL |
                                       IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN);
  if (result < 0)
    return explain_refusal(result, error);
  result = ring_restrict();
  if (result < 0) {
    io_uring_queue_exit(&loop.ring);
    return explain_refusal(result, error);
  }
  loop.cpu_ns = clock_cpu_ns();
  return 0;
}

void loop_deinit(void) {
  while (loop.closing_scopes)
    loop_turn();
  io_uring_queue_exit(&loop.ring);
}

static void check_enter(int result) {
  if (result >= 0 || result == -ETIME || result == -EINTR || result == -EAGAIN || result == -EBUSY)
    return;
  log_error("io_uring_enter failed: %s", strerror(-result));
  abort();
}

static struct io_uring_sqe *next_entry(void) {
  struct io_uring_sqe *entry;
  while (!(entry = io_uring_get_sqe(&loop.ring)))
    check_enter(io_uring_submit(&loop.ring));
  return entry;
}

static void operation_submit(struct loop_operation *operation) {
  struct io_uring_sqe *entry = next_entry();
  switch (operation->kind) {
  case LOOP_ACCEPT:
    io_uring_prep_accept(entry, operation->fd, NULL, NULL, SOCK_CLOEXEC);
    break;
  case LOOP_RECEIVE:
    io_uring_prep_recv(entry, operation->fd, operation->data, operation->size, 0);
    break;
  case LOOP_RECEIVE_MESSAGE:
    io_uring_prep_recvmsg(entry, operation->fd, operation->data, MSG_CMSG_CLOEXEC);
    break;
  case LOOP_SEND:
    io_uring_prep_send(entry, operation->fd, operation->data, operation->size, MSG_NOSIGNAL);
    break;
  case LOOP_READ:
    io_uring_prep_poll_add(entry, operation->fd, POLLIN);
    break;
  case LOOP_WRITE:
    io_uring_prep_poll_add(entry, operation->fd, POLLOUT);
    break;
  case LOOP_POLL:
    io_uring_prep_poll_add(entry, operation->fd, operation->size);
    break;
  case LOOP_POLL_REPEATING:
    io_uring_prep_poll_multishot(entry, operation->fd, operation->size);
    break;
  }
  io_uring_sqe_set_data(entry, operation);
}

static void operation_start(struct loop_operation *operation, struct loop_operation wanted) {
  assert(!loop_is_pending(operation) && !wanted.scope->closed);
  *operation = wanted;
  list_append(&operation->scope->operations, &operation->link);
  operation_submit(operation);
}

void loop_accept(struct loop_operation *operation, struct loop_scope *scope, int fd,
                 loop_completion *completed) {
  operation_start(operation, (struct loop_operation){{0}, scope, completed, LOOP_ACCEPT, fd});
}

void loop_read(struct loop_operation *operation, struct loop_scope *scope,
               struct loop_channel channel, void *data, size_t size, loop_completion *completed) {
  operation_start(operation, (struct loop_operation){{0},
                                                     scope,
                                                     completed,
                                                     channel.is_socket ? LOOP_RECEIVE : LOOP_READ,
                                                     channel.fd,
                                                     (uint32_t)MIN(size, MIB),
                                                     data});
}

void loop_receive_message(struct loop_operation *operation, struct loop_scope *scope, int fd,
                          struct msghdr *message, loop_completion *completed) {
  operation_start(operation, (struct loop_operation){
                                 {0}, scope, completed, LOOP_RECEIVE_MESSAGE, fd, 0, message});
}

void loop_write(struct loop_operation *operation, struct loop_scope *scope,
                struct loop_channel channel, void *data, size_t size, loop_completion *completed) {
  operation_start(operation, (struct loop_operation){{0},
                                                     scope,
                                                     completed,
                                                     channel.is_socket ? LOOP_SEND : LOOP_WRITE,
                                                     channel.fd,
                                                     (uint32_t)MIN(size, MIB),
                                                     data});
}

void loop_poll(struct loop_operation *operation, struct loop_scope *scope, int fd, uint32_t events,
               bool repeat, loop_completion *completed) {
  operation_start(operation,
                  (struct loop_operation){
                      {0}, scope, completed, repeat ? LOOP_POLL_REPEATING : LOOP_POLL, fd, events});
}

void loop_scope_init(struct loop_scope *scope) {
  *scope = (struct loop_scope){0};
  list_init(&scope->operations);
}

void loop_scope_close(struct loop_scope *scope, void (*closed)(struct loop_scope *scope)) {
  assert(!scope->closed);
  scope->closed = closed;
  loop.closing_scopes++;
  LIST_FOR_EACH (link, &scope->operations) {
    struct io_uring_sqe *entry = next_entry();
    io_uring_prep_cancel(entry, CONTAINER_OF(link, struct loop_operation, link), 0);
    io_uring_sqe_set_data(entry, NULL);
  }
  if (list_is_empty(&scope->operations))
    list_append(&loop.closed_scopes, &scope->link);
}

static void slice_begin(void) {
  loop.slice_end_ns = clock_now_ns() + LIMIT_SLICE_US * NS_PER_US;
}

bool loop_should_yield(void) {
  return clock_now_ns() >= loop.slice_end_ns;
}

static void operation_discard(struct loop_operation *operation, int result) {
  // A cancelled operation can still succeed.
  if (operation->kind == LOOP_ACCEPT && result >= 0)
    close(result);
  list_remove(&operation->link);
  if (list_is_empty(&operation->scope->operations))
    list_append(&loop.closed_scopes, &operation->scope->link);
}

static void operation_complete(struct loop_operation *operation, int result, bool more_follow) {
  if (operation->scope->closed) {
    if (!more_follow)
      operation_discard(operation, result);
    return;
  }
  if (result >= 0 && (operation->kind == LOOP_READ || operation->kind == LOOP_WRITE)) {
    ssize_t moved = operation->kind == LOOP_READ
                        ? read(operation->fd, operation->data, operation->size)
                        : write(operation->fd, operation->data, operation->size);
    result = moved < 0 ? -errno : (int)moved;
  }
  if (result == -EAGAIN || result == -EINTR) {
    operation_submit(operation);
    return;
  }
  if (!more_follow) {
    // The kernel ends a repeating poll when the completion queue overflows.
    if (operation->kind == LOOP_POLL_REPEATING && result >= 0)
      operation_submit(operation);
    else
      list_remove(&operation->link);
  }
  slice_begin();
  operation->completed(operation, result);
}

static void ring_wait(void) {
  uint64_t due_ns = list_is_empty(&loop.closed_scopes) ? loop_timers_next_ns() : 0;
  uint64_t now_ns = clock_now_ns();
  if (due_ns <= now_ns || io_uring_cq_ready(&loop.ring)) {
    check_enter(io_uring_submit_and_get_events(&loop.ring));
  } else if (due_ns == UINT64_MAX) {
    check_enter(io_uring_submit_and_wait(&loop.ring, 1));
  } else {
    struct __kernel_timespec timeout = {(long long)((due_ns - now_ns) / NS_PER_S),
                                        (long long)((due_ns - now_ns) % NS_PER_S)};
    struct io_uring_cqe *first;
    check_enter(io_uring_submit_and_wait_timeout(&loop.ring, &first, 1, &timeout, NULL));
  }
}

static void run_completions(void) {
  struct io_uring_cqe *entry;
  for (int i = 0; i < COMPLETIONS_PER_TURN && io_uring_cq_ready(&loop.ring) &&
                  io_uring_peek_cqe(&loop.ring, &entry) == 0;
       i++) {
    struct loop_operation *operation = io_uring_cqe_get_data(entry);
    int result = entry->res;
    bool more_follow = entry->flags & IORING_CQE_F_MORE;
    io_uring_cqe_seen(&loop.ring, entry);
    if (operation)
      operation_complete(operation, result, more_follow);
  }
}

static void run_closed_scopes(void) {
  while (!list_is_empty(&loop.closed_scopes)) {
    struct loop_scope *scope = CONTAINER_OF(loop.closed_scopes.next, struct loop_scope, link);
    list_remove(&scope->link);
    loop.closing_scopes--;
    scope->closed(scope);
  }
}

void loop_turn(void) {
  ring_wait();
  run_completions();
  loop_timers_run(clock_now_ns(), slice_begin);
  run_closed_scopes();

  loop.turn_count++;
  uint64_t cpu_ns = clock_cpu_ns();
  LIST_FOR_EACH (link, &loop.stall_meters) {
    struct loop_stall_meter *meter = CONTAINER_OF(link, struct loop_stall_meter, link);
    meter->longest_ns = MAX(meter->longest_ns, cpu_ns - loop.cpu_ns);
  }
  loop.cpu_ns = cpu_ns;
}

uint64_t loop_turn_count(void) {
  return loop.turn_count;
}

void loop_stall_meter_start(struct loop_stall_meter *meter) {
  meter->longest_ns = 0;
  list_append(&loop.stall_meters, &meter->link);
}

void loop_stall_meter_stop(struct loop_stall_meter *meter) {
  list_remove(&meter->link);
}
