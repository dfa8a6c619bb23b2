#include "helper/call.h"

#include "base/clock.h"
#include "base/log.h"
#include "budget/cpu_budget.h"
#include "helper/helper.h"
#include "helper/worker.h"
#include "loop/loop.h"
#include "loop/timer.h"
#include <assert.h>
#include <poll.h>
#include <signal.h>

// Limit: helpers in the pool, stuck ones included. Past it: the one stuck longest is killed, and
// calls wait until a helper is free.
#define LIMIT_HELPERS 64U
// Limit: helpers that wait for one file system. Past it: calls about its files wait for those.
#define LIMIT_GROUP_HELPERS 4U
// Limit: calls that wait for a helper. Past it: the samples that needed the next are marked.
#define LIMIT_HELPER_CALLS (16 * KIB)
// Limit: a helper's answer. Past it: the call fails.
#define LIMIT_HELPER_ANSWER_BYTES (16 * MIB)

enum {
  PATIENCE_MS = 15,    // with a busy helper, before another is started
  IDLE_MS = 50,        // before a helper is let go
  WARM_IDLE_MS = 2000, // the same, while more calls are expected
  SWEEP_MS = 20,       // between looks at the deadlines of a long queue
  CLOSE_DEADLINE_MS = 60000,
};

struct helper_task {
  struct list link; // in the queue, until it begins
  struct helper_call *call;
  helper_procedure *procedure;
  uint64_t key, group, deadline_ns;
  struct helper_fds fds;
  bool is_urgent;
  size_t size;
  uint64_t offset; // of the procedure; the request follows it
};

struct worker {
  struct list link;
  uint32_t pid; // 0 once reaped
  int socket;   // -1 once it is let go
  struct sonde_job *job;
  struct helper_task *task;
  bool is_overdue, is_killed;
  uint64_t since_ns; // when its task began or ended
  struct helper_data answer;
};

static struct {
  struct list queue, workers, waiters;
  size_t queue_length, worker_count;
  struct helper_task *closing; // has not begun, so that more descriptors can join it
  struct loop_timer timer;
  uint64_t sweep_ns, cpu_ns;
  unsigned expecting;
  int start_error; // while there is no helper to wait for, and none can be started
  bool runs_in_place;
} pool = {LIST_INITIALIZER(pool.queue), LIST_INITIALIZER(pool.workers),
          LIST_INITIALIZER(pool.waiters)};

static void pool_run(struct loop_timer *timer);

static void pool_wake(void) {
  loop_timer_set(&pool.timer, 0, pool_run);
}

void helper_waiter_start(struct helper_waiter *waiter, struct sonde_job *job) {
  waiter->job = job;
  if (!list_is_linked(&waiter->link))
    list_append(&pool.waiters, &waiter->link);
}

void helper_waiter_stop(struct helper_waiter *waiter) {
  list_remove(&waiter->link);
}

static void task_dequeue(struct helper_task *task) {
  pool.queue_length -= list_is_linked(&task->link);
  list_remove(&task->link);
  if (pool.closing == task)
    pool.closing = NULL;
}

static void task_free(struct helper_task *task) {
  task_dequeue(task);
  if (task->call)
    task->call->task = NULL;
  helper_fds_close(&task->fds);
  free(task);
}

static void answer_free(struct helper_data *answer) {
  buffer_free(&answer->bytes);
  while (answer->fds.count)
    helper_close(&answer->fds.all[--answer->fds.count]);
}

// Tells the caller, if there still is one.
static void task_answer(struct helper_task *task, int result, struct helper_data *answer) {
  struct helper_call *call = task->call;
  task_dequeue(task);
  task->call = NULL;
  if (call) {
    call->task = NULL;
    call->handler(call, result, answer);
  }
  answer_free(answer);
  LIST_FOR_EACH (link, &pool.waiters) {
    list_remove(link);
    job_at(CONTAINER_OF(link, struct helper_waiter, link)->job, 0);
  }
}

static void task_fail(struct helper_task *task, int error) {
  task_answer(task, error, &(struct helper_data){0});
  task_free(task);
}

static void task_run_in_place(struct helper_task *task) {
  struct helper_data request = {.fds = task->fds}, answer = {0};
  task->fds.count = 0;
  buffer_append(&request.bytes, task + 1, task->size);
  int result = request.bytes.failed ? -ENOMEM : task->procedure(&request, &answer);
  helper_fds_close(&request.fds);
  buffer_free(&request.bytes);
  if (answer.bytes.failed) {
    buffer_free(&answer.bytes);
    result = -ENOMEM;
  }
  task_answer(task, result, &answer);
  task_free(task);
}

// Returns 0 if a call may begin, -EBUSY if it has to wait, or -ETIMEDOUT if that would be in vain.
static int keys_check(uint64_t key, uint64_t group) {
  unsigned busy = 0, overdue = 0;
  LIST_FOR_EACH (link, &pool.workers) {
    const struct worker *worker = CONTAINER_OF(link, struct worker, link);
    if (worker->task && worker->task->key == key)
      return worker->is_overdue ? -ETIMEDOUT : -EBUSY;
    if (worker->task && group && worker->task->group == group) {
      busy++;
      overdue += worker->is_overdue;
    }
  }
  return overdue >= LIMIT_GROUP_HELPERS ? -ETIMEDOUT : busy >= LIMIT_GROUP_HELPERS ? -EBUSY : 0;
}

bool helper_key_is_stuck(uint64_t key) {
  return keys_check(key, 0) == -ETIMEDOUT;
}

static void worker_finish(struct worker *worker, int result) {
  struct helper_task *task = worker->task;
  struct helper_data answer = worker->answer;
  worker->answer = (struct helper_data){0};
  worker->task = NULL;
  worker->is_overdue = false;
  worker->since_ns = clock_now_ns();
  if (result == -EPIPE || answer.bytes.failed) {
    result = answer.bytes.failed ? -ENOMEM : result;
    answer_free(&answer);
  }
  task_answer(task, result, &answer);
  task_free(task);
  pool_wake();
}

// It exits when it finds its socket closed, and counts against the limit until it has.
static void worker_let_go(struct worker *worker) {
  job_stop(worker->job);
  fd_close(&worker->socket);
  if (worker->task)
    worker_finish(worker, -EPIPE);
}

static void worker_free(struct worker *worker) {
  list_remove(&worker->link);
  pool.worker_count--;
  job_free(worker->job);
  free(worker);
}

static void worker_exited(void *context, uint32_t pid UNUSED, int status UNUSED) {
  worker_let_go(context);
  worker_free(context);
  pool_wake();
}

// `received` is helper_receive's result.
static void worker_hear(struct worker *worker, struct helper_packet *packet, int received) {
  struct worker_outcome outcome = {0};
  struct buffer *bytes = &worker->answer.bytes;
  if (packet->type == WORKER_ANSWER) {
    packet->size -= sizeof outcome;
    memcpy(&outcome, packet->bytes + packet->size, sizeof outcome);
    worker->answer.fds = packet->fds;
  }
  bytes->failed |= bytes->size + packet->size > LIMIT_HELPER_ANSWER_BYTES;
  buffer_append(bytes, packet->bytes, packet->size);
  if (packet->type != WORKER_ANSWER)
    return;
  worker->answer.cpu_ns = outcome.cpu_ns;
  pool.cpu_ns += outcome.cpu_ns;
  agent_cpu_budget_add(outcome.cpu_ns);
  if (received < 0)
    answer_free(&worker->answer);
  worker_finish(worker, received < 0 ? received : (int)outcome.result);
}

static void worker_readable(void *context) {
  struct helper_packet packet;
  struct worker *worker = context;
  int result;
  do {
    result = helper_receive(worker->socket, &packet);
    if (worker->task && (result > 0 || result == -EMFILE))
      worker_hear(worker, &packet, result);
    else if (result != -EAGAIN)
      result = 0;
  } while (result > 0 && worker->task && !loop_should_yield());
  if (result == 0 || (worker->task && job_watch(worker->job, worker->socket, POLLIN, false) < 0))
    worker_let_go(worker);
}

// The new one is the last of the workers.
static int worker_add(void) {
  struct worker *worker = calloc(1, sizeof *worker);
  if (!worker)
    return -ENOMEM;
  list_append(&pool.workers, &worker->link);
  pool.worker_count++;
  worker->job = job_new(worker_readable, worker);
  struct helper_launch launch = {WORKER_NAME, "", 1, -1, worker_exited, worker};
  int result = worker->socket = worker->job ? helper_spawn(&launch, &worker->pid) : -ENOMEM;
  if (result < 0) {
    worker_free(worker);
    return result;
  }
  pool.start_error = 0;
  return 0;
}

static void worker_begin(struct worker *worker, struct helper_task *task) {
  int result = helper_send_fds(worker->socket, WORKER_CALL, &task->offset,
                               sizeof task->offset + task->size, &task->fds);
  // It has died while it was idle, which is no fault of this call's.
  if (result == -EPIPE || result == -ECONNRESET) {
    worker_let_go(worker);
    return;
  }
  task_dequeue(task);
  worker->task = task;
  worker->since_ns = clock_now_ns();
  if (result == 0 && task->fds.count) {
    helper_fds_close(&task->fds);
    result = helper_send(worker->socket, WORKER_RELEASED, NULL, 0, -1);
  }
  if (result < 0 || job_watch(worker->job, worker->socket, POLLIN, false) < 0)
    worker_let_go(worker);
}

// A wait for a memory lock or for NFS ends with the process. One for FUSE may not.
static void workers_kill_longest_stuck(void) {
  struct worker *longest = NULL;
  LIST_FOR_EACH (link, &pool.workers) {
    struct worker *worker = CONTAINER_OF(link, struct worker, link);
    if (worker->is_overdue && !worker->is_killed &&
        (!longest || worker->since_ns < longest->since_ns))
      longest = worker;
  }
  if (longest) {
    longest->is_killed = true;
    kill((pid_t)longest->pid, SIGKILL);
  }
}

// Returns false if it has to wait. `*retry_ns` is then when that may have changed by itself.
static bool task_place(struct helper_task *task, uint64_t now_ns, uint64_t *retry_ns) {
  uint64_t patience_ns = 0;
  bool has_busy = false;
  LIST_FOR_EACH (link, &pool.workers) {
    struct worker *worker = CONTAINER_OF(link, struct worker, link);
    if (worker->socket >= 0 && !worker->task) {
      worker_begin(worker, task);
      return true;
    }
    has_busy |= worker->task != NULL;
    if (worker->task && !task->is_urgent)
      patience_ns = MAX(patience_ns, worker->since_ns + PATIENCE_MS * NS_PER_MS);
  }
  *retry_ns = now_ns < patience_ns ? patience_ns : now_ns + PATIENCE_MS * NS_PER_MS;
  if (now_ns < patience_ns)
    return false;
  bool is_full = pool.worker_count >= LIMIT_HELPERS;
  int result = is_full ? -EBUSY : worker_add();
  if (result == 0) {
    worker_begin(CONTAINER_OF(pool.workers.previous, struct worker, link), task);
  } else if (has_busy || is_full) {
    workers_kill_longest_stuck();
    return false;
  } else {
    if (!pool.start_error)
      log_error("cannot start a helper, and so cannot read targets: %s", strerror(-result));
    pool.start_error = result;
    task_fail(task, -ETIMEDOUT);
  }
  return true;
}

// Each of these returns when it next has something to do. A handler can cancel any other call, so
// they do not go on through a list after one has run.

static uint64_t workers_review(uint64_t now_ns) {
  uint64_t idle_ns = (pool.expecting ? WARM_IDLE_MS : IDLE_MS) * NS_PER_MS;
  uint64_t next_ns = UINT64_MAX;
  LIST_FOR_EACH (link, &pool.workers) {
    struct worker *worker = CONTAINER_OF(link, struct worker, link);
    if (worker->socket < 0 || worker->is_overdue)
      continue;
    uint64_t due_ns = worker->task ? worker->task->deadline_ns : worker->since_ns + idle_ns;
    if (now_ns < due_ns) {
      next_ns = MIN(next_ns, due_ns);
    } else if (worker->task) {
      worker->is_overdue = true;
      task_answer(worker->task, -ETIMEDOUT, &(struct helper_data){0});
    } else {
      worker_let_go(worker);
    }
  }
  return next_ns;
}

static uint64_t queue_sweep(uint64_t now_ns) {
  if (now_ns < pool.sweep_ns)
    return pool.sweep_ns;
  struct list late = LIST_INITIALIZER(late);
  LIST_FOR_EACH (link, &pool.queue) {
    const struct helper_task *task = CONTAINER_OF(link, struct helper_task, link);
    if (now_ns >= task->deadline_ns || keys_check(task->key, task->group) == -ETIMEDOUT) {
      list_remove(link);
      list_append(&late, link);
    }
  }
  while (!list_is_empty(&late))
    task_fail(CONTAINER_OF(late.next, struct helper_task, link), -ETIMEDOUT);
  return pool.sweep_ns = now_ns + SWEEP_MS * NS_PER_MS;
}

static uint64_t queue_dispatch(uint64_t now_ns) {
  LIST_FOR_EACH (link, &pool.queue) {
    struct helper_task *task = CONTAINER_OF(link, struct helper_task, link);
    uint64_t retry_ns = 0;
    if (keys_check(task->key, task->group) == 0)
      return task_place(task, now_ns, &retry_ns) ? 0 : retry_ns;
  }
  return UINT64_MAX;
}

static void pool_run(struct loop_timer *timer) {
  uint64_t now_ns = clock_now_ns(), next_ns = queue_dispatch(now_ns);
  if (!pool.queue_length)
    next_ns = UINT64_MAX;
  uint64_t review_ns = workers_review(now_ns);
  uint64_t sweep_ns = pool.queue_length ? queue_sweep(now_ns) : UINT64_MAX;
  next_ns = MIN(next_ns, MIN(review_ns, sweep_ns));
  // A handler may have set it already.
  if (next_ns != UINT64_MAX && !list_is_linked(&timer->link))
    loop_timer_set(timer, next_ns, pool_run);
}

// A caller that has been failed asks again at once, so it has to be refused at once.
static bool pool_is_out_of_reach(void) {
  if (!pool.start_error || pool.runs_in_place)
    return false;
  pool_wake(); // to let a new helper go, should this call not come about
  return worker_add() < 0;
}

int helper_pool_error(void) {
  return pool.start_error;
}

int helper_call_start(struct helper_call *call, const struct helper_request *request,
                      helper_handler *handler) {
  assert(request->size <= HELPER_REQUEST_BYTES && !(call && call->task));
  bool is_in_vain =
      keys_check(request->key, request->group) == -ETIMEDOUT || pool_is_out_of_reach();
  int result = is_in_vain ? -ETIMEDOUT : pool.queue_length >= LIMIT_HELPER_CALLS ? -ENOBUFS : 0;
  struct helper_task *task = result < 0 ? NULL : malloc(sizeof *task + request->size);
  if (!task) {
    struct helper_fds fds = request->fds;
    helper_fds_close(&fds);
    return result < 0 ? result : -ENOMEM;
  }
  uint64_t deadline_ms = request->deadline_ms ? request->deadline_ms : LIMIT_HELPER_DEADLINE_MS;
  *task = (struct helper_task){.call = call,
                               .procedure = request->procedure,
                               .key = request->key,
                               .group = request->group,
                               .deadline_ns = clock_now_ns() + deadline_ms * NS_PER_MS,
                               .fds = request->fds,
                               .is_urgent = request->is_urgent,
                               .size = request->size,
                               .offset = worker_procedure_offset(request->procedure)};
  if (request->size)
    memcpy(task + 1, request->data, request->size);
  if (call)
    *call = (struct helper_call){handler, task};
  if (pool.runs_in_place) {
    task_run_in_place(task);
    return 0;
  }
  list_append(&pool.queue, &task->link);
  pool.queue_length++;
  pool_wake();
  return 0;
}

void helper_call_cancel(struct helper_call *call) {
  struct helper_task *task = call->task;
  if (!task)
    return;
  call->task = NULL;
  task->call = NULL;
  if (list_is_linked(&task->link))
    task_free(task);
}

void helper_call_hurry(struct helper_call *call) {
  if (!call->task || !list_is_linked(&call->task->link))
    return;
  list_remove(&call->task->link);
  list_append(pool.queue.next, &call->task->link);
}

// A request's descriptors are closed in any case.
static int close_only(struct helper_data *request UNUSED, struct helper_data *answer UNUSED) {
  return 0;
}

void helper_close(int *fd) {
  static uint64_t batches;
  if (*fd < 0 || pool.runs_in_place) {
    fd_close(fd);
  } else if (pool.closing && pool.closing->fds.count < HELPER_MAX_FDS) {
    helper_fds_add(&pool.closing->fds, fd_take(fd));
  } else {
    struct helper_request request = {close_only, .key = helper_key(HELPER_KEY_CLOSE, ++batches),
                                     .group = helper_key(HELPER_KEY_CLOSE, 0),
                                     .deadline_ms = CLOSE_DEADLINE_MS, .fds = {1, {fd_take(fd)}}};
    if (helper_call_start(NULL, &request, NULL) == 0)
      pool.closing = CONTAINER_OF(pool.queue.previous, struct helper_task, link);
  }
}

void helper_calls_expect(bool is_beginning) {
  pool.expecting = is_beginning ? pool.expecting + 1 : pool.expecting - 1;
  if (!pool.expecting && pool.worker_count)
    pool_wake();
}

uint64_t helper_calls_cpu_ns(void) {
  return pool.cpu_ns;
}

void helper_calls_run_in_place(void) {
  pool.runs_in_place = true;
}

void helper_calls_deinit(void) {
  pool.runs_in_place = true;
  LIST_FOR_EACH (link, &pool.queue)
    task_free(CONTAINER_OF(link, struct helper_task, link));
  LIST_FOR_EACH (link, &pool.workers) {
    struct worker *worker = CONTAINER_OF(link, struct worker, link);
    if (worker->task)
      task_free(worker->task);
    worker->task = NULL;
    answer_free(&worker->answer);
    worker_let_go(worker);
    reaper_forget(worker->pid);
    worker_free(worker);
  }
  loop_timer_stop(&pool.timer);
}
