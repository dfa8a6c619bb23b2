// Each operation is attempted without blocking, and again whenever its descriptor signals. epoll
// takes a descriptor only once, so the operations on one share an edge-triggered registration.
#include "base/array.h"
#include "base/clock.h"
#include "base/log.h"
#include "loop/queue.h"
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

enum {
  EVENTS_PER_WAIT = 64,
};

struct descriptor {
  struct loop_operation *waiters;
  // One that was closed while registered can go on signalling, if a child still has it.
  uint32_t generation;
};

static struct {
  int fd, timer_fd; // epoll's own timeout has only milliseconds
  uint64_t timer_ns;
  struct descriptor *descriptors;
  size_t count, capacity;
  struct list due;
} state;

static void epoll_close(void) {
  fd_close(&state.fd);
  fd_close(&state.timer_fd);
  free(state.descriptors);
}

static int epoll_open(void) {
  memset(&state, 0, sizeof state);
  list_init(&state.due);
  state.fd = epoll_create1(EPOLL_CLOEXEC);
  state.timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
  if (state.fd >= 0 && state.timer_fd >= 0 &&
      epoll_ctl(state.fd, EPOLL_CTL_ADD, state.timer_fd,
                &(struct epoll_event){EPOLLIN | EPOLLET, {.u64 = UINT64_MAX}}) == 0)
    return 0;
  int result = -errno;
  epoll_close();
  return result;
}

static uint32_t events_awaited(const struct loop_operation *operation) {
  if (operation->kind == LOOP_POLL || operation->kind == LOOP_POLL_REPEATING)
    return operation->size;
  return operation->kind == LOOP_SEND || operation->kind == LOOP_WRITE ? POLLOUT : POLLIN;
}

static void make_due(struct loop_operation *operation, int outcome) {
  operation->epoll.outcome = outcome;
  if (!list_is_linked(&operation->epoll.link))
    list_append(&state.due, &operation->epoll.link);
}

static int descriptor_register(int fd, int change) {
  struct descriptor *descriptor = &state.descriptors[fd];
  struct epoll_event event = {EPOLLET,
                              {.u64 = (uint64_t)descriptor->generation << 32 | (uint32_t)fd}};
  for (const struct loop_operation *waiter = descriptor->waiters; waiter;
       waiter = waiter->epoll.next)
    event.events |= events_awaited(waiter);
  return epoll_ctl(state.fd, change, fd, &event) < 0 ? -errno : 0;
}

static int waiter_add(struct loop_operation *operation) {
  for (; state.count <= (size_t)operation->fd; state.count++) {
    if (ARRAY_RESERVE(state.descriptors, state.capacity, state.count + 1) < 0)
      return -ENOMEM;
    state.descriptors[state.count] = (struct descriptor){0};
  }
  struct descriptor *descriptor = &state.descriptors[operation->fd];
  for (const struct loop_operation *waiter = descriptor->waiters; waiter;
       waiter = waiter->epoll.next)
    if (waiter == operation)
      return 0;
  operation->epoll.next = descriptor->waiters;
  descriptor->waiters = operation;
  return descriptor_register(operation->fd, operation->epoll.next ? EPOLL_CTL_MOD : EPOLL_CTL_ADD);
}

static void waiter_remove(struct loop_operation *operation) {
  if ((size_t)operation->fd >= state.count)
    return;
  struct descriptor *descriptor = &state.descriptors[operation->fd];
  struct loop_operation **place = &descriptor->waiters;
  while (*place && *place != operation)
    place = &(*place)->epoll.next;
  if (!*place)
    return;
  *place = operation->epoll.next;
  descriptor->generation += !descriptor->waiters;
  descriptor_register(operation->fd, descriptor->waiters ? EPOLL_CTL_MOD : EPOLL_CTL_DEL);
}

static void epoll_submit(struct loop_operation *operation) {
  if (operation->kind == LOOP_ACCEPT)
    fcntl(operation->fd, F_SETFL, fcntl(operation->fd, F_GETFL) | O_NONBLOCK);
  make_due(operation, operation->fd < 0 ? -EBADF : 0);
}

static void epoll_cancel(struct loop_operation *operation) {
  waiter_remove(operation);
  make_due(operation, -ECANCELED);
}

static void descriptor_signalled(const struct epoll_event *event) {
  uint32_t fd = (uint32_t)event->data.u64;
  if (fd >= state.count || state.descriptors[fd].generation != event->data.u64 >> 32)
    return;
  for (struct loop_operation *waiter = state.descriptors[fd].waiters; waiter;
       waiter = waiter->epoll.next) {
    uint32_t events = event->events & (events_awaited(waiter) | POLLERR | POLLHUP);
    if (events)
      make_due(waiter, (int)events);
  }
}

static void epoll_await(uint64_t due_ns) {
  bool may_sleep = list_is_empty(&state.due) && due_ns > clock_now_ns();
  if (may_sleep && due_ns != state.timer_ns) {
    struct itimerspec time = {0};
    if (due_ns != UINT64_MAX)
      time.it_value = (struct timespec){(time_t)(due_ns / NS_PER_S), (long)(due_ns % NS_PER_S)};
    timerfd_settime(state.timer_fd, TFD_TIMER_ABSTIME, &time, NULL);
    state.timer_ns = due_ns;
  }
  struct epoll_event events[EVENTS_PER_WAIT];
  int count = epoll_wait(state.fd, events, EVENTS_PER_WAIT, may_sleep ? -1 : 0);
  if (count < 0 && errno != EINTR) {
    log_error("epoll_wait failed: %m");
    abort();
  }
  for (int i = 0; i < count; i++)
    descriptor_signalled(&events[i]);
}

// A perf ring reports a wake-up only to the first who asks, and registering with epoll asks twice.
static ssize_t poll_now(const struct loop_operation *operation) {
  struct pollfd question = {operation->fd, (short)events_awaited(operation)};
  if (poll(&question, 1, 0) > 0 && !(question.revents & POLLNVAL))
    return question.revents;
  errno = question.revents ? EBADF : EAGAIN;
  return -1;
}

static ssize_t attempt(const struct loop_operation *operation) {
  switch (operation->kind) {
  case LOOP_ACCEPT:
    return accept4(operation->fd, NULL, NULL, SOCK_CLOEXEC);
  case LOOP_RECEIVE:
    return recv(operation->fd, operation->data, operation->size, MSG_DONTWAIT);
  case LOOP_RECEIVE_MESSAGE:
    return recvmsg(operation->fd, operation->data, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  case LOOP_SEND:
    return send(operation->fd, operation->data, operation->size, MSG_DONTWAIT | MSG_NOSIGNAL);
  default:
    return operation->epoll.outcome ? operation->epoll.outcome : poll_now(operation);
  }
}

static bool epoll_next(struct loop_result *result) {
  while (!list_is_empty(&state.due)) {
    struct loop_operation *operation =
        CONTAINER_OF(state.due.next, struct loop_operation, epoll.link);
    list_remove(&operation->epoll.link);
    int value = operation->epoll.outcome;
    if (value >= 0 && (value = (int)attempt(operation)) < 0)
      value = -errno;
    bool waits = value == -EAGAIN || (value >= 0 && operation->kind == LOOP_POLL_REPEATING);
    int refusal = waits ? waiter_add(operation) : 0;
    // epoll takes no plain file. That is always ready, and so never becomes ready anew.
    if (refusal < 0 && !(refusal == -EPERM && value >= 0)) {
      value = refusal;
      waits = false;
    }
    if (!waits)
      waiter_remove(operation);
    *result = (struct loop_result){operation, value, waits};
    if (value != -EAGAIN)
      return true;
  }
  return false;
}

const struct loop_queue loop_epoll = {"epoll",      epoll_open,  epoll_close, epoll_submit,
                                      epoll_cancel, epoll_await, epoll_next};
