// Clocks, in nanoseconds.
#pragma once

#include <stdint.h>
#include <sys/time.h>
#include <time.h>

#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S UINT64_C(1000000000)

static inline uint64_t timespec_ns(struct timespec time) {
  return (uint64_t)time.tv_sec * NS_PER_S + (uint64_t)time.tv_nsec;
}

static inline uint64_t timeval_ns(struct timeval time) {
  return (uint64_t)time.tv_sec * NS_PER_S + (uint64_t)time.tv_usec * NS_PER_US;
}

static inline uint64_t clock_read_ns(clockid_t clock) {
  struct timespec now = {0};
  clock_gettime(clock, &now);
  return timespec_ns(now);
}

static inline uint64_t clock_now_ns(void) {
  return clock_read_ns(CLOCK_MONOTONIC);
}

// 0 if it is gone.
static inline uint64_t clock_process_cpu_ns(uint32_t pid) {
  return clock_read_ns((clockid_t)(~pid << 3 | 2));
}

// CPU time used by this process. Unlike the others, this costs a system call.
static inline uint64_t clock_cpu_ns(void) {
  return clock_read_ns(CLOCK_PROCESS_CPUTIME_ID);
}
