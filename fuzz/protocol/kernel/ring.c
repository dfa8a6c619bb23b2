// io_uring, under the real reactor. The agent never waits in it: the harness moves the clock.
// A helper that has a ring gives way to the others each time that it enters.
#include "fuzz/protocol/kernel/kernel.h"

#include "base/clock.h"
#include <liburing.h>
#include <poll.h>
#include <string.h>

enum {
  SUBMISSIONS = 16, // few, so that the queue is sometimes full
  COMPLETIONS = 2048,
  OPERATIONS = 1024,
};

struct operation {
  struct io_uring_sqe entry;
  struct file *file;
  uint64_t wakes; // when a repeating poll last fired
  bool is_cancelled;
};

struct ring_state {
  unsigned submit_head, submit_tail, flags, head, tail;
  struct io_uring_sqe submissions[SUBMISSIONS];
  struct io_uring_cqe completions[COMPLETIONS];
  struct operation operations[OPERATIONS];
  size_t count;
};

#define state (*kernel.current->ring)

STAND_IN(int, io_uring_queue_init, unsigned entries UNUSED, struct io_uring *ring,
         unsigned flags UNUSED) {
  static struct ring_state of_agent;
  kernel.current->ring = kernel.current->fiber ? zeroed(sizeof state) : &of_agent;
  state.submit_head = state.submit_tail = state.head = state.tail = 0;
  *ring = (struct io_uring){.sq = {.khead = &state.submit_head,
                                   .ktail = &state.submit_tail,
                                   .kflags = &state.flags,
                                   .sqes = state.submissions,
                                   .ring_mask = SUBMISSIONS - 1,
                                   .ring_entries = SUBMISSIONS},
                            .cq = {.khead = &state.head,
                                   .ktail = &state.tail,
                                   .cqes = state.completions,
                                   .ring_mask = COMPLETIONS - 1,
                                   .ring_entries = COMPLETIONS},
                            .features = IORING_FEAT_EXT_ARG | IORING_FEAT_RSRC_TAGS};
  return 0;
}

STAND_IN(void, io_uring_queue_exit, struct io_uring *ring UNUSED) {
  REQUIRE(!state.count, "%zu operations are still in the ring", state.count);
}

bool ring_has_completions(void) {
  return state.head != state.tail;
}

void ring_release(struct task *process) {
  if (!process->ring || process == kernel.agent)
    return;
  for (size_t i = 0; i < process->ring->count; i++)
    file_unref(process->ring->operations[i].file);
  free(process->ring);
  process->ring = NULL;
  process->wake_ns = 0;
}

STAND_IN(int, io_uring_register, unsigned fd UNUSED, unsigned opcode UNUSED,
         const void *argument UNUSED, unsigned count UNUSED) {
  return 0;
}

static void complete(const struct io_uring_sqe *entry, ssize_t result, unsigned flags) {
  REQUIRE(state.tail - state.head < COMPLETIONS, "completions are piling up");
  struct io_uring_cqe *completion = &state.completions[state.tail++ % COMPLETIONS];
  completion->user_data = entry->user_data;
  completion->res = (int)result;
  completion->flags = flags;
  kernel.activity++;
}

// The agent may close a descriptor between queueing an operation and its submission.
static void submit(const struct io_uring_sqe *entry) {
  kernel.activity++;
  if (entry->opcode == IORING_OP_ASYNC_CANCEL) {
    for (size_t i = 0; i < state.count; i++)
      state.operations[i].is_cancelled |= state.operations[i].entry.user_data == entry->addr;
    complete(entry, 0, 0);
  } else if (entry->fd < 0 || entry->fd >= MAX_FDS || !kernel.current->fds[entry->fd]) {
    complete(entry, -EBADF, 0);
  } else {
    REQUIRE(state.count < OPERATIONS, "operations are piling up");
    state.operations[state.count++] =
        (struct operation){*entry, file_ref(kernel.current->fds[entry->fd]), UINT64_MAX};
  }
}

static ssize_t attempt(struct operation *operation) {
  const struct io_uring_sqe *entry = &operation->entry;
  struct file *file = operation->file;
  void *data = (void *)(uintptr_t)entry->addr;
  size_t size = MIN(entry->len, kernel.transfer_limit);
  if (entry->opcode == IORING_OP_RECV)
    return file_read(file, data, size);
  if (entry->opcode == IORING_OP_SEND)
    return file_write(file, data, size);
  if (entry->opcode == IORING_OP_RECVMSG)
    return socket_receive(file, data);
  REQUIRE(entry->opcode == IORING_OP_POLL_ADD, "the ring was given operation %u", entry->opcode);
  uint32_t events = file_poll(file) & (entry->poll32_events | POLLHUP | POLLERR);
  uint64_t wakes = file_wakes(file, entry->poll32_events);
  if (!events || wakes == operation->wakes)
    return -EAGAIN;
  operation->wakes = wakes;
  return events;
}

// True if the operation is over.
static bool advance(struct operation *operation) {
  bool cancel_wins = operation->is_cancelled && !(kernel.shuffle & 0x80);
  ssize_t result = cancel_wins ? -EAGAIN : attempt(operation);
  if (result == -EAGAIN && !operation->is_cancelled)
    return false;
  bool goes_on = operation->entry.opcode == IORING_OP_POLL_ADD &&
                 operation->entry.len & IORING_POLL_ADD_MULTI && !operation->is_cancelled;
  complete(&operation->entry, result == -EAGAIN ? -ECANCELED : result,
           goes_on ? IORING_CQE_F_MORE : 0);
  return !goes_on;
}

STAND_IN(int, io_uring_submit, struct io_uring *ring) {
  for (; ring->sq.sqe_head != ring->sq.sqe_tail; ring->sq.sqe_head++)
    submit(&state.submissions[ring->sq.sqe_head % SUBMISSIONS]);
  state.submit_head = ring->sq.sqe_head;
  return 0;
}

// Helpers only poll.
static bool has_work(const void *context) {
  const struct task *process = context;
  const struct ring_state *ring = process->ring;
  for (const struct operation *it = ring->operations; it < ring->operations + ring->count; it++)
    if (it->is_cancelled || (file_poll(it->file) & (it->entry.poll32_events | POLLHUP | POLLERR) &&
                             file_wakes(it->file, it->entry.poll32_events) != it->wakes))
      return true;
  return ring->head != ring->tail || (process->wake_ns && kernel.now_ns >= process->wake_ns);
}

static int enter(struct io_uring *ring, uint64_t wake_ns) {
  fake_io_uring_submit(ring);
  if (kernel.current->fiber) {
    kernel.current->wake_ns = wake_ns;
    kernel.activity += has_work(kernel.current);
    helper_wait(has_work, kernel.current);
    kernel.current->wake_ns = 0;
  }
  unsigned first = state.tail;
  for (size_t i = 0; i < state.count; i++) {
    size_t place = (i + kernel.shuffle) % state.count;
    struct operation *operation =
        &state.operations[kernel.shuffle & 0x40 ? state.count - 1 - place : place];
    if (advance(operation)) {
      file_unref(operation->file);
      operation->file = NULL;
    }
    // The rest complete in later turns.
    if (kernel.shuffle & 0x20 && state.tail != first)
      break;
  }
  size_t kept = 0;
  for (size_t i = 0; i < state.count; i++)
    if (state.operations[i].file)
      state.operations[kept++] = state.operations[i];
  state.count = kept;
  return 0;
}

STAND_IN(int, io_uring_submit_and_get_events, struct io_uring *ring) {
  return enter(ring, kernel.now_ns);
}

STAND_IN(int, io_uring_submit_and_wait, struct io_uring *ring, unsigned count UNUSED) {
  return enter(ring, 0);
}

STAND_IN(int, io_uring_submit_and_wait_timeout, struct io_uring *ring,
         struct io_uring_cqe **first UNUSED, unsigned count UNUSED,
         struct __kernel_timespec *timeout, sigset_t *mask UNUSED) {
  return enter(ring, timeout ? kernel.now_ns + (uint64_t)timeout->tv_sec * NS_PER_S +
                                   (uint64_t)timeout->tv_nsec
                             : 0);
}

STAND_IN(int, __io_uring_get_cqe, struct io_uring *ring UNUSED,
         struct io_uring_cqe **completion UNUSED, unsigned submit_count UNUSED,
         unsigned count UNUSED, sigset_t *mask UNUSED) {
  return -EAGAIN;
}
