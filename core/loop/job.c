#include "loop/job.h"

#include "loop/loop.h"
#include "loop/timer.h"
#include <errno.h>

// Apart from its job, because the kernel may hold on to it for longer.
struct watch {
  struct loop_scope scope;
  struct loop_operation poll;
  struct sonde_job *job;
};

struct sonde_job {
  void (*run)(void *context);
  void *context;
  struct loop_timer timer;
  struct watch *watch;
};

struct sonde_job *job_new(void (*run)(void *context), void *context) {
  struct sonde_job *job = malloc(sizeof *job);
  if (job)
    *job = (struct sonde_job){.run = run, .context = context};
  return job;
}

static void watch_closed(struct loop_scope *scope) {
  free(CONTAINER_OF(scope, struct watch, scope));
}

static void job_unwatch(struct sonde_job *job) {
  if (job->watch)
    loop_scope_close(&job->watch->scope, watch_closed);
  job->watch = NULL;
}

void job_stop(struct sonde_job *job) {
  loop_timer_stop(&job->timer);
  job_unwatch(job);
}

void job_free(struct sonde_job *job) {
  if (job)
    job_stop(job);
  free(job);
}

static void job_timer_fired(struct loop_timer *timer) {
  struct sonde_job *job = CONTAINER_OF(timer, struct sonde_job, timer);
  job->run(job->context);
}

void job_at(struct sonde_job *job, uint64_t time_ns) {
  loop_timer_set(&job->timer, time_ns, job_timer_fired);
}

static void job_polled(struct loop_operation *poll, int result UNUSED) {
  struct sonde_job *job = CONTAINER_OF(poll, struct watch, poll)->job;
  job->run(job->context);
}

int job_watch(struct sonde_job *job, int fd, uint32_t events, bool repeat) {
  if (job->watch && loop_is_pending(&job->watch->poll)) {
    const struct loop_operation *poll = &job->watch->poll;
    if (poll->fd == fd && poll->size == events && (poll->kind == LOOP_POLL_REPEATING) == repeat)
      return 0;
    job_unwatch(job);
  }
  if (!job->watch) {
    job->watch = calloc(1, sizeof *job->watch);
    if (!job->watch)
      return -ENOMEM;
    job->watch->job = job;
    loop_scope_init(&job->watch->scope);
  }
  loop_poll(&job->watch->poll, &job->watch->scope, fd, events, repeat, job_polled);
  return 0;
}
