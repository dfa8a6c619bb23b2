// Targets that work on request, so that a profiler can be switched on and off between pieces of
// equal work. A request is a line with a number of units, and the answer is a line.
#pragma once

#include "bench/suite.h"

struct bench_server {
  const char *name;
  const char *arguments[8];    // of a program, or else the name of `function`
  const char *before, *after;  // the text around a request's number; NULL for none
  int (*function)(void *self); // built in
  size_t stack_bytes;          // in use while it works
  unsigned thread_count;
};

// Reads the clock for so many microseconds, and answers with the nanoseconds that it lost to
// interrupts and those that it ran for.
int spinner_main(void *server);
// Its threads do nothing but wake one another in turn, on one CPU.
int switcher_main(void *server);

extern const struct bench_server bench_two_switching_threads;

// The programs that do ordinary work. NULL past the last, and they need not be installed.
const struct bench_server *bench_server_at(size_t index);
// The first of them that is installed.
const struct bench_server *bench_server_usual(void);
bool bench_server_is_installed(const struct bench_server *server);
