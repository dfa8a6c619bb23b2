#include "profile/snapshot_tracer.h"

#include "base/clock.h"
#include "base/maps.h"
#include "loop/job.h"
#include "process/procfs.h"
#include "process/thread_stop.h"
#include "process/tracee.h"
#include "profile/blocked.h"
#include "profile/single_sample.h"
#include "runtimes/still.h"
#include <poll.h>

// Limit: for a thread to stop at a tick. Past it: the sample is counted as lost.
#define LIMIT_INTERRUPT_WAIT_MS 100U
// Limit: for a running thread to be sampled, or to stop, for `sonde stacks`. Past it: it is
// stopped, or shown without a stack.
#define LIMIT_SNAPSHOT_WAIT_MS 2000U
// Limit: that a thread runs in the kernel, where an ordinary user may not sample it. Past it: it is
// stopped.
#define LIMIT_SNAPSHOT_UNSAMPLED_MS 20U

enum {
  LOOK_AGAIN_MS = 2
};

struct work {
  uint32_t id;
  struct snapshot_request request;
  // Of a look at a thread that is not blocked.
  struct sonde_job *job;
  struct single_sample sample;
  uint64_t start_ns, start_cpu_ns;
};

static struct tracer_link *agent;
static struct buffer message;
static unsigned sample_count;

static void work_free(struct work *work) {
  job_free(work->job);
  sample_count -= work->sample.ring != NULL;
  single_sample_close(&work->sample);
  free(work);
}

static uint8_t *stack_room(size_t size) {
  uint8_t *room = buffer_reserve(&message, sizeof(struct snapshot_answer) + size);
  return room ? room + sizeof(struct snapshot_answer) : NULL;
}

// The stack is in stack_room already.
static void answer_send(uint32_t id, struct snapshot_answer *answer, size_t stack_size) {
  static uint64_t reported_cpu_ns;
  uint64_t cpu_ns = clock_cpu_ns();
  answer->cost_ns = cpu_ns - reported_cpu_ns;
  reported_cpu_ns = cpu_ns;
  if (stack_size)
    memcpy(message.data, answer, sizeof *answer);
  tracer_link_send(agent,
                   (struct tracer_message){.id = id,
                                           .body = stack_size ? (void *)message.data : answer,
                                           .size = sizeof *answer + stack_size});
  buffer_clear(&message);
}

static void work_finish(struct work *work, struct snapshot_answer *answer, size_t stack_size) {
  answer_send(work->id, answer, answer->result < 0 ? 0 : stack_size);
  work_free(work);
}

static size_t stack_read_for(const struct snapshot_request *request,
                             struct snapshot_answer *answer) {
  uint8_t *room = stack_room(request->stack_bytes + RUNTIME_ENTRIES * sizeof(struct runtime_entry));
  ssize_t size = room ? tracee_read_some(request->tid, arch_stack_pointer(&answer->registers), room,
                                         request->stack_bytes)
                      : -ENOMEM;
  answer->result = (int)MIN(size, 0);
  answer->stack_is_full = size == (ssize_t)request->stack_bytes;
  if (size <= 0)
    return 0;
  size &= ~7;
  answer->runtime_size = sizeof(struct runtime_entry) *
                         runtime_capture_still(&request->plan, request->tid, &answer->registers, 0,
                                               (void *)(room + size));
  return (size_t)size + answer->runtime_size;
}

static void thread_stopped(void *context, int result, const struct user_regs_struct *registers) {
  struct work *work = context;
  const struct snapshot_request *request = &work->request;
  struct snapshot_answer answer = {result, .time_ns = clock_now_ns()};
  size_t stack_size = 0;
  answer.is_native = result == 0 && registers_are_native(registers) &&
                     arch_registers_from_user_regs(&answer.registers, registers, sizeof *registers);
  if (answer.is_native)
    stack_size = stack_read_for(request, &answer);
  if (answer.result == 0 && request->way == SNAPSHOT_TICK) {
    answer.result = maps_fingerprint(request->tid, &answer.fingerprint);
    answer.usage = thread_usage_read(request->pid, request->tid);
  }
  work_finish(work, &answer, stack_size);
}

static void stop_begin(struct work *work) {
  const struct snapshot_request *request = &work->request;
  bool is_tick = request->way == SNAPSHOT_TICK;
  // If the process holds its memory lock, wait for that while the thread still runs.
  tracee_read(request->tid, 0, &(char){0}, 1);
  if (!is_tick && !request->is_forced && !restart_would_be_exact(request->pid, request->tid)) {
    work_finish(work, &(struct snapshot_answer){-ECANCELED}, 0);
    return;
  }
  int result = thread_stop_request(&(struct thread_stop){
      request->pid, request->tid, is_tick,
      is_tick ? LIMIT_INTERRUPT_WAIT_MS : LIMIT_SNAPSHOT_WAIT_MS, thread_stopped, work});
  if (result < 0)
    work_finish(work, &(struct snapshot_answer){result == -EALREADY ? -ETIMEDOUT : result}, 0);
}

// False if it is not blocked, or ran while it was being read.
static bool blocked_take(struct work *work) {
  const struct snapshot_request *request = &work->request;
  struct thread_usage before = thread_usage_read(request->pid, request->tid);
  struct blocked_thread thread;
  blocked_thread_read(request->pid, request->tid, &thread);
  if (thread.kind == BLOCKED_NOT)
    return false;
  struct snapshot_answer answer = {thread.kind == BLOCKED_GONE            ? -ESRCH
                                   : thread.kind == BLOCKED_KERNEL_THREAD ? -ENOEXEC
                                                                          : thread.result,
                                   thread.state, true, .registers = thread.registers,
                                   .time_ns = clock_now_ns()};
  size_t stack_size = answer.result == 0 ? stack_read_for(request, &answer) : 0;
  if (answer.result == 0 &&
      !thread_usage_equals(before, thread_usage_read(request->pid, request->tid)))
    return false;
  work_finish(work, &answer, stack_size);
  return true;
}

static bool sample_take(struct work *work) {
  struct raw_sample raw;
  if (!single_sample_take(&work->sample, &raw))
    return false;
  uint8_t *room = stack_room(raw.user.stack_size);
  if (room && raw.user.stack_size)
    memcpy(room, raw.user.stack, raw.user.stack_size);
  work_finish(work,
              &(struct snapshot_answer){!room                               ? -ENOMEM
                                        : raw.user_state == USER_STATE_NONE ? -ENOEXEC
                                                                            : 0,
                                        sonde_ThreadState_THREAD_RUNNING,
                                        raw.user_state == USER_STATE_NATIVE, raw.stack_is_full,
                                        raw.user.registers, clock_now_ns()},
              raw.user.stack_size);
  return true;
}

// Returns whether a sample may yet come. Rings are scarce for an ordinary user, but come free.
static bool sample_await(struct work *work) {
  // A perf event cannot read the frames that an interpreter keeps in its heap.
  if (!work->request.is_last && work->request.plan.kind && work->request.plan.kind != RUNTIME_V8)
    return false;
  uint64_t cpu_ns = thread_usage_read(work->request.pid, work->request.tid).cpu_ns;
  if (clock_now_ns() - work->start_ns > LIMIT_SNAPSHOT_WAIT_MS * NS_PER_MS)
    return false;
  if (work->sample.ring)
    return cpu_ns - work->start_cpu_ns < LIMIT_SNAPSHOT_UNSAMPLED_MS * NS_PER_MS;
  work->start_cpu_ns = cpu_ns;
  if (single_sample_open(&work->sample, work->request.tid) < 0)
    return sample_count;
  sample_count++;
  job_watch(work->job, work->sample.fd, POLLIN, false);
  return true;
}

// A thread that is running now may block before it is sampled.
static void look(void *context) {
  struct work *work = context;
  if (sample_take(work) || blocked_take(work))
    return;
  if (!work->job)
    work->job = job_new(look, work);
  if (work->job && sample_await(work))
    job_at(work->job,
           clock_now_ns() + MAX(LOOK_AGAIN_MS * NS_PER_MS, (clock_now_ns() - work->start_ns) / 4));
  else if (!sample_take(work))
    work_finish(work, &(struct snapshot_answer){-EAGAIN}, 0);
}

static void receive(void *context UNUSED, const struct tracer_message *request) {
  if (!request)
    return;
  struct work *work = malloc(sizeof *work);
  if (!work) {
    answer_send(request->id, &(struct snapshot_answer){-ENOMEM}, 0);
    return;
  }
  *work = (struct work){request->id, *(const struct snapshot_request *)request->body,
                        .start_ns = clock_now_ns()};
  if (work->request.way == SNAPSHOT_LOOK)
    look(work);
  else
    stop_begin(work);
}

static int start(struct tracer_link *link) {
  agent = link;
  return 0;
}

static bool is_busy(void) {
  return false;
}

const struct tracer_program snapshot_tracer = {start, receive, is_busy};
