// The reactor: the process's one io_uring, or epoll where the kernel refuses that.
//
// The ring admits only accept, recv, send, poll and cancel, none of which needs a kernel worker
// thread. Anything that is not a socket is polled through the ring and then read or written with
// a plain, non-blocking call.
//
// The caller owns each operation, and each belongs to a scope. Closing a scope cancels its
// operations and reports when the kernel has let go of the last one; only then may their memory
// and descriptors be released.
#pragma once

#include "base/error.h"
#include "base/list.h"
#include <sys/socket.h>

struct loop_scope {
  struct list operations;
  struct list link;
  void (*closed)(struct loop_scope *scope); // set once closing
};

struct loop_operation;
// `result` is the system call's, or a negative errno.
typedef void loop_completion(struct loop_operation *operation, int result);

// Zeroed is idle.
struct loop_operation {
  struct list link;
  struct loop_scope *scope;
  loop_completion *completed;
  enum {
    LOOP_ACCEPT,
    LOOP_RECEIVE,
    LOOP_RECEIVE_MESSAGE,
    LOOP_SEND,
    LOOP_READ,
    LOOP_WRITE,
    LOOP_POLL,
    LOOP_POLL_REPEATING,
  } kind;
  int fd;
  uint32_t size; // for a poll, its events
  void *data;
  struct {
    struct list link;            // while it is due for an attempt
    struct loop_operation *next; // of those that wait for the same descriptor
    int outcome;                 // poll events, or a negative errno
  } epoll;
};

// A descriptor to read or write. One that is not a socket must be non-blocking.
struct loop_channel {
  int fd;
  bool is_socket;
};

// Keeps the longest turn since it was started, in CPU time and in wall time. The second includes
// waits in the kernel, and for a CPU.
struct loop_stall_meter {
  struct list link;
  uint64_t longest_ns, longest_wall_ns;
};

int loop_init(struct error *error);
// Waits for the scopes that are still closing.
void loop_deinit(void);
// Waits until something is due, and runs its callbacks.
void loop_turn(void);
// "io_uring" or "epoll", only to be shown.
const char *loop_reactor_name(void);

// True once the running callback has had its share of the loop.
bool loop_should_yield(void);
uint64_t loop_turn_count(void);
void loop_stall_meter_start(struct loop_stall_meter *meter);
void loop_stall_meter_stop(struct loop_stall_meter *meter);

void loop_scope_init(struct loop_scope *scope);
// No completion of the scope is delivered after this. `closed` runs later, never from here.
void loop_scope_close(struct loop_scope *scope, void (*closed)(struct loop_scope *scope));

static inline bool loop_is_pending(const struct loop_operation *operation) {
  return list_is_linked(&operation->link);
}

void loop_accept(struct loop_operation *operation, struct loop_scope *scope, int fd,
                 loop_completion *completed);
void loop_read(struct loop_operation *operation, struct loop_scope *scope,
               struct loop_channel channel, void *data, size_t size, loop_completion *completed);
// For a socket that can carry descriptors. Some may arrive even if the scope is closed meanwhile.
void loop_receive_message(struct loop_operation *operation, struct loop_scope *scope, int fd,
                          struct msghdr *message, loop_completion *completed);
void loop_write(struct loop_operation *operation, struct loop_scope *scope,
                struct loop_channel channel, void *data, size_t size, loop_completion *completed);
void loop_poll(struct loop_operation *operation, struct loop_scope *scope, int fd, uint32_t events,
               bool repeat, loop_completion *completed);
