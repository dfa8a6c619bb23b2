#include "profile/blocked_reader.h"

#include "base/clock.h"
#include "process/tracee.h"
#include "proto/request_limits.h"
#include "runtimes/still.h"

// Limit: processes whose blocked threads are read at once. Past it: the others wait their turn.
#define LIMIT_WALL_BATCHES 16U

enum {
  BATCH_THREADS = 32
};

struct question {
  uint32_t pid, count;
  uint32_t tids[BATCH_THREADS];
  struct runtime_plan plan;
};

// An answer has one of these for each thread, each followed by its stack, in whole words, and by
// what its runtime needed read.
struct reading {
  uint64_t start_ns, end_ns, stack_size, runtime_size;
  struct blocked_thread thread;
};

struct batch {
  struct blocked_reader *reader;
  enum {
    BATCH_FREE,
    BATCH_FILLING,
    BATCH_ASKED,
    BATCH_ANSWERED,
  } state;
  struct question question;
  struct helper_call call;
  int result;
  struct buffer answer;
  struct cursor unread;
  uint32_t taken;
};

struct blocked_reader {
  struct tracker *tracker;
  struct walker *walker;
  struct profile_stream *stream;
  struct sonde_job *job;
  struct helper_waiter waiter;
  struct batch batches[LIMIT_WALL_BATCHES];
};

#define FOR_EACH_BATCH(batch, reader)                                                              \
  for (struct batch * (batch) = (reader)->batches;                                                 \
       (batch) < (reader)->batches + LIMIT_WALL_BATCHES; (batch)++)

struct blocked_reader *blocked_reader_new(struct tracker *tracker, struct walker *walker,
                                          struct profile_stream *stream, struct sonde_job *job) {
  struct blocked_reader *reader = malloc(sizeof *reader);
  if (reader)
    *reader = (struct blocked_reader){tracker, walker, stream, job};
  return reader;
}

void blocked_reader_free(struct blocked_reader *reader) {
  if (!reader)
    return;
  FOR_EACH_BATCH(batch, reader) {
    helper_call_cancel(&batch->call);
    buffer_free(&batch->answer);
  }
  helper_waiter_stop(&reader->waiter);
  free(reader);
}

bool blocked_reader_add(struct blocked_reader *reader, uint32_t pid, uint32_t tid) {
  struct batch *chosen = NULL;
  FOR_EACH_BATCH(batch, reader) {
    if (batch->state != BATCH_FREE && batch->question.pid == pid) {
      chosen = batch;
      break;
    }
    if (batch->state == BATCH_FREE && !chosen)
      chosen = batch;
  }
  if (chosen && chosen->state == BATCH_FREE)
    *chosen = (struct batch){reader, BATCH_FILLING, {pid}};
  if (!chosen || chosen->state != BATCH_FILLING || chosen->question.count == BATCH_THREADS)
    return false;
  chosen->question.tids[chosen->question.count++] = tid;
  return true;
}

static int read_threads(struct helper_data *request, struct helper_data *answer) {
  const struct question *question = (const void *)request->bytes.data;
  for (uint32_t i = 0; i < question->count; i++) {
    struct reading reading = {clock_now_ns()};
    struct blocked_thread *thread = &reading.thread;
    uint8_t *place =
        buffer_reserve(&answer->bytes, sizeof reading + LIMIT_STACK_COPY_BYTES +
                                           RUNTIME_ENTRIES * sizeof(struct runtime_entry));
    if (!place)
      return -ENOMEM;
    blocked_thread_read(question->pid, question->tids[i], thread);
    if (thread->kind == BLOCKED_WAITING && thread->result == 0) {
      ssize_t size = tracee_read_some(question->tids[i], arch_stack_pointer(&thread->registers),
                                      place + sizeof reading, LIMIT_STACK_COPY_BYTES);
      thread->result = (int)MIN(size, 0);
      reading.stack_size = (uint64_t)MAX(size, 0) & ~UINT64_C(7);
      reading.runtime_size =
          sizeof(struct runtime_entry) *
          runtime_capture_still(&question->plan, question->tids[i], &thread->registers, 0,
                                (void *)(place + sizeof reading + reading.stack_size));
    }
    reading.end_ns = clock_now_ns();
    memcpy(place, &reading, sizeof reading);
    answer->bytes.size += sizeof reading + reading.stack_size + reading.runtime_size;
  }
  return 0;
}

static void batch_answered(struct helper_call *call, int result, struct helper_data *answer) {
  struct batch *batch = CONTAINER_OF(call, struct batch, call);
  batch->state = BATCH_ANSWERED;
  batch->result = result;
  if (result == 0) {
    batch->answer = answer->bytes;
    answer->bytes = (struct buffer){0};
    batch->unread = cursor_make(batch->answer.data, batch->answer.size);
  }
  job_at(batch->reader->job, 0);
}

// False while the process is being searched for a runtime.
static bool batch_take_plan(struct batch *batch) {
  struct blocked_reader *reader = batch->reader;
  struct question *question = &batch->question;
  struct thread *thread = tracker_thread(reader->tracker, question->pid, question->tids[0]);
  if (thread && tracker_find_runtime(reader->tracker, thread, &question->plan) == -EINPROGRESS) {
    helper_waiter_start(&reader->waiter, reader->job);
    return false;
  }
  return true;
}

void blocked_reader_submit(struct blocked_reader *reader) {
  FOR_EACH_BATCH(batch, reader) {
    if (batch->state != BATCH_FILLING || !batch_take_plan(batch))
      continue;
    batch->state = BATCH_ASKED;
    struct helper_request request = {read_threads, &batch->question, sizeof batch->question,
                                     helper_key(HELPER_KEY_PROCESS, batch->question.pid)};
    int result = helper_call_start(&batch->call, &request, batch_answered);
    if (result < 0)
      batch_answered(&batch->call, result, NULL);
  }
}

// A thread that could not be read is taken to wait, which the switch records will bear out or not.
static const uint8_t *next_reading(const struct batch *batch, struct cursor *unread,
                                   struct reading *reading) {
  const uint8_t *head = batch->result == 0 ? cursor_take(unread, sizeof *reading) : NULL;
  if (head)
    memcpy(reading, head, sizeof *reading);
  const uint8_t *stack =
      head ? cursor_take(unread, reading->stack_size + reading->runtime_size) : NULL;
  if (!head || unread->failed) {
    uint64_t now_ns = clock_now_ns();
    *reading = (struct reading){now_ns, now_ns,
                                .thread = {BLOCKED_WAITING, sonde_ThreadState_THREAD_WAITING,
                                           batch->result < 0 ? batch->result : -EIO}};
  }
  return stack;
}

static int batch_take(struct batch *batch, uint32_t *tid, struct blocked_sample *sample) {
  struct blocked_reader *reader = batch->reader;
  struct cursor unread = batch->unread;
  struct reading reading;
  const uint8_t *bytes = next_reading(batch, &unread, &reading);
  const struct blocked_thread *blocked = &reading.thread;
  *tid = batch->question.tids[batch->taken];
  *sample =
      (struct blocked_sample){reading.start_ns, reading.end_ns, blocked->kind, blocked->state};
  struct thread *thread = blocked->kind == BLOCKED_WAITING
                              ? tracker_thread(reader->tracker, batch->question.pid, *tid)
                              : NULL;
  struct stack stack = {.truncation = blocked_truncation(blocked->result)};
  if (thread && blocked->result == 0) {
    struct raw_sample raw = {{SAMPLE_BLOCKED, .pid = batch->question.pid, .tid = *tid,
                              .time_ns = reading.start_ns, .blocked.state = blocked->state},
                             USER_STATE_NATIVE,
                             {blocked->registers, bytes, (size_t)reading.stack_size},
                             .stack_is_full = reading.stack_size == LIMIT_STACK_COPY_BYTES,
                             .runtime = bytes + reading.stack_size,
                             .runtime_size = (size_t)reading.runtime_size};
    int result = walker_walk(reader->walker, reader->tracker, thread, &raw, &stack);
    if (result < 0)
      return result;
  }
  if (thread)
    sample->stack = profile_stream_hold(reader->stream, &stack);
  batch->unread = unread;
  if (++batch->taken == batch->question.count) {
    buffer_free(&batch->answer);
    batch->state = BATCH_FREE;
  }
  return 0;
}

int blocked_reader_take(struct blocked_reader *reader, uint32_t *tid,
                        struct blocked_sample *sample) {
  int outcome = -ENODATA;
  blocked_reader_submit(reader);
  FOR_EACH_BATCH(batch, reader) {
    if (batch->state == BATCH_FREE)
      continue;
    outcome = batch->state == BATCH_ANSWERED ? batch_take(batch, tid, sample) : -EINPROGRESS;
    if (outcome != -EINPROGRESS)
      break;
    if (batch->state == BATCH_ANSWERED)
      helper_waiter_start(&reader->waiter, reader->job);
  }
  return outcome;
}
