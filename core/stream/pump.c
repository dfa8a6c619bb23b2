#include "stream/pump.h"

#include "helper/call.h"
#include <errno.h>

enum {
  BATCH_BYTES = 32 * KIB
};

struct pump {
  const struct sonde_host *host;
  struct sonde_call *call;
  struct sonde_job *job;
  pump_producer *produce;
  void (*release)(void *context);
  void *context;
  struct buffer queue;
  struct helper_waiter waiter;
  int state;
  struct error error;
};

bool stream_flush(const struct sonde_host *host, struct sonde_call *call, struct buffer *queue) {
  for (size_t room; queue->size && (room = host->stream_room(call));) {
    size_t size = MIN(room, queue->size);
    host->stream_write(call, queue->data, size);
    buffer_consume(queue, size);
  }
  return !queue->size;
}

static void pump_finish(struct pump *pump) {
  if (pump->state < 0)
    pump->host->fail(pump->call, pump->state, "%s", pump->error.message);
  else
    pump->host->stream_end(pump->call, NULL);
  helper_waiter_stop(&pump->waiter);
  pump->host->job_free(pump->job);
  pump->release(pump->context);
  buffer_free(&pump->queue);
  free(pump);
}

static void pump_run(void *context) {
  struct pump *pump = context;
  const struct sonde_host *host = pump->host;
  if (pump->state == PUMP_WAITING)
    pump->state = PUMP_MORE;
  while (pump->state == PUMP_MORE && pump->queue.size < BATCH_BYTES) {
    pump->state = pump->produce(pump->context, &pump->queue, &pump->error);
    if (pump->queue.failed)
      pump->state = ERROR(&pump->error, -ENOMEM, "the agent ran out of memory");
    if (host->should_yield())
      break;
  }
  if (pump->state >= 0 && !stream_flush(host, pump->call, &pump->queue))
    return;
  if (pump->state == PUMP_MORE)
    host->job_at(pump->job, 0);
  else if (pump->state == PUMP_WAITING)
    helper_waiter_start(&pump->waiter, pump->job);
  else
    pump_finish(pump);
}

static void pump_wake(void *context) {
  struct pump *pump = context;
  pump->host->job_at(pump->job, 0);
}

static void pump_cancelled(void *context) {
  struct pump *pump = context;
  pump->state = ERROR(&pump->error, -ECANCELED, "the call was cancelled");
  pump_finish(pump);
}

void pump_start(const struct sonde_host *host, struct sonde_call *call, pump_producer *produce,
                void (*release)(void *context), void *context) {
  static const struct sonde_call_observer observer = {pump_cancelled, pump_wake};
  struct pump *pump = malloc(sizeof *pump);
  struct sonde_job *job = pump ? host->job_new(pump_run, pump) : NULL;
  if (!job) {
    free(pump);
    release(context);
    host->fail(call, -ENOMEM, "the agent ran out of memory");
    return;
  }
  *pump = (struct pump){host, call, job, produce, release, context, .state = PUMP_MORE};
  host->observe(call, &observer, pump);
  host->reply(call, NULL);
  pump_wake(pump);
}
