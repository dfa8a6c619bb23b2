// A callback with a timer and a poll, which can be freed at any moment. This is the reactor as
// backends see it; sonde/backend.h describes each function.
#pragma once

#include "base/macros.h"

struct sonde_job;

struct sonde_job *job_new(void (*run)(void *context), void *context);
void job_free(struct sonde_job *job);
void job_at(struct sonde_job *job, uint64_t time_ns);
int job_watch(struct sonde_job *job, int fd, uint32_t events, bool repeat);
void job_stop(struct sonde_job *job);
