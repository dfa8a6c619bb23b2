#include "backends/debug/stacks_sampler.h"

#include "base/clock.h"
#include "profile/pipeline.h"
#include <errno.h>

static bool begin(struct stacks_sampler *sampler, const struct source_type *type,
                  const struct sample_source *outer) {
  struct error error;
  AUTO_FREE struct sample_source *source = type ? calloc(1, type->size) : NULL;
  if (!source)
    return false;
  sampler->request = *outer->request;
  *source = (struct sample_source){.type = type,
                                   .request = &sampler->request,
                                   .call = outer->call,
                                   .target = outer->target,
                                   .tracker = outer->tracker,
                                   .throttle = &sampler->throttle,
                                   .pipeline = outer->pipeline,
                                   .job = outer->job,
                                   .most_buffer_bytes = outer->most_buffer_bytes};
  if (type->init(source, &error) < 0 || source->least_buffer_bytes > source->most_buffer_bytes)
    return false;
  source->keeps_every_sample = true;
  throttle_init(&sampler->throttle, 0, &source->description, false);
  outer->pipeline->first_ns = UINT64_MAX;
  sampler->source = source;
  source = NULL;
  return true;
}

static int plan(struct sample_source *source) {
  uint32_t pid = source->request->target.pids[0];
  const struct thread *thread = tracker_thread(source->tracker, pid, pid);
  struct runtime_plan plan = {0};
  if (thread)
    tracker_find_runtime(source->tracker, thread, &plan);
  return plan.kind ? source->type->set_runtime_plan(source, pid, &plan) : 0;
}

bool stacks_sampler_run(struct stacks_sampler *sampler, const struct source_type *type,
                        struct sample_source *outer) {
  if (sampler->state == SAMPLER_UNUSED)
    sampler->state = begin(sampler, type, outer) ? SAMPLER_OPENING : SAMPLER_FAILED;
  struct sample_source *source = sampler->source;
  struct error error;
  if (sampler->state == SAMPLER_OPENING || sampler->state == SAMPLER_PLANNING) {
    int result = sampler->state == SAMPLER_OPENING ? type->open(source, &error) : plan(source);
    if (result != -EAGAIN && result != -EINPROGRESS)
      sampler->state = result < 0 ? SAMPLER_FAILED : sampler->state + 1;
    if (sampler->state == SAMPLER_RUNNING)
      outer->pipeline->first_ns = clock_now_ns();
    if (result != -EINPROGRESS || sampler->state == SAMPLER_OPENING)
      return result != -EINPROGRESS;
  }
  return sampler->state != SAMPLER_FAILED && type->read(source) == -EAGAIN;
}

int stacks_sampler_close(struct stacks_sampler *sampler) {
  int result = sampler->source ? sampler->source->type->close(sampler->source) : 0;
  if (result < 0)
    return result;
  throttle_free(&sampler->throttle);
  free(sampler->source);
  *sampler = (struct stacks_sampler){SAMPLER_FAILED};
  return 0;
}
