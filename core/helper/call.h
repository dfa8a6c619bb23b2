// Runs a function of the agent's in a helper, and brings its answer back to the loop by a deadline.
// This is for whatever can wait on a target (its files, mappings, command line and memory), and for
// the kernel's slow calls.
//
// All calls share a pool of confined helpers, which is empty while the agent is idle. One helper
// serves them in order, and another starts only when those there are seem stuck. A call that misses
// its deadline is abandoned: its helper is left to it, and until that comes back every call with
// the same key fails at once. So does every call while no helper can be started.
#pragma once

#include "base/buffer.h"
#include "base/list.h"
#include "helper/packet.h"
#include "loop/job.h"

// Limit: for a helper to answer about a target. Past it: the samples that needed the answer are
// marked, and the question is asked again once the target responds.
#define LIMIT_HELPER_DEADLINE_MS 3000U

// A request or an answer. Whatever descriptors are left in it get closed.
struct helper_data {
  struct buffer bytes; // aligned for any structure
  struct helper_fds fds;
  uint64_t cpu_ns; // that an answer took
};

// Runs in a helper, where it may block. It sees none of the agent's variables, and must leave
// nothing behind. The result, negative for an errno, reaches the handler with the answer.
typedef int helper_procedure(struct helper_data *request, struct helper_data *answer);

enum {
  HELPER_REQUEST_BYTES = HELPER_MESSAGE_BYTES - 8
};

struct helper_request {
  helper_procedure *procedure; // of the agent's own program, not of a plug-in
  const void *data;            // copied
  size_t size;                 // at most HELPER_REQUEST_BYTES
  // What the call can get stuck on. Calls with one key run one at a time, in order.
  uint64_t key;
  // 0, or what many keys can get stuck on together. A group gets only a few helpers.
  uint64_t group;
  uint32_t deadline_ms;  // 0 for LIMIT_HELPER_DEADLINE_MS
  struct helper_fds fds; // taken over, even on failure
  bool is_urgent;        // another helper is started at once if all are busy
};

enum helper_key_kind {
  HELPER_KEY_PROCESS = 1, // by pid: its memory lock
  HELPER_KEY_VIEW,        // by pid: the folders that it sees
  HELPER_KEY_FILE,
  HELPER_KEY_DEVICE,
  HELPER_KEY_KERNEL, // by any number of the caller's choice
  HELPER_KEY_CLOSE,
};

static inline uint64_t helper_key(enum helper_key_kind kind, uint64_t id) {
  return id << 4 | kind;
}

struct helper_call;
// `result` is the procedure's, -ETIMEDOUT, or -EPIPE if the helper died. The handler may take the
// answer's bytes and descriptors, and may start or free the call.
typedef void helper_handler(struct helper_call *call, int result, struct helper_data *answer);

// The caller owns it. Zeroed is idle.
struct helper_call {
  helper_handler *handler;
  struct helper_task *task;
};

// After a result of 0, `handler` runs once, in a later turn, unless the call is cancelled. Fails
// with -ETIMEDOUT while the key or the group is stuck, and -ENOBUFS if too many calls wait. With a
// NULL `call` and `handler` the answer is dropped.
int helper_call_start(struct helper_call *call, const struct helper_request *request,
                      helper_handler *handler);
// Accepts an idle call. A procedure that has begun still runs to its end.
void helper_call_cancel(struct helper_call *call);
// Puts a call that has not begun ahead of the others.
void helper_call_hurry(struct helper_call *call);

static inline bool helper_call_is_pending(const struct helper_call *call) {
  return call->task;
}

bool helper_key_is_stuck(uint64_t key);
// Why no helper can be started, if that is why calls fail with -ETIMEDOUT, and otherwise 0.
int helper_pool_error(void);

// Closes a descriptor whose last close can wait: a tracepoint's event, or a deleted file. Sets it
// to -1, and accepts that.
void helper_close(int *fd);

// Functions that have asked a helper and lack its answer return -EINPROGRESS, and are repeated once
// it may have come. Zeroed is idle.
struct helper_waiter {
  struct list link;
  struct sonde_job *job;
};

// Runs `job` once, after the next answer or missed deadline of any call.
void helper_waiter_start(struct helper_waiter *waiter, struct sonde_job *job);
void helper_waiter_stop(struct helper_waiter *waiter);

// Brackets a time in which calls come now and then, so that a helper is kept a while for the next.
void helper_calls_expect(bool is_beginning);
// The CPU time that the pool has spent so far.
uint64_t helper_calls_cpu_ns(void);
// For a process that may block, such as a helper: from now on helper_call_start runs the procedure
// and the handler itself, so that nothing returns -EINPROGRESS.
void helper_calls_run_in_place(void);
// At the agent's exit: abandons whatever is left.
void helper_calls_deinit(void);
