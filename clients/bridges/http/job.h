// One question, answered by a child process with its own connection to the agent. The server never
// waits for the agent or for a binary to be read, a fault in either costs one reply, and killing
// the child stops its capture and releases all that the agent held for it.
#pragma once

#include "bridges/http/question.h"
#include <sys/types.h>

// Limit: one reply. Past it: the request fails.
#define LIMIT_HTTP_REPLY_BYTES (64 * MIB)

struct job {
  struct reply reply; // whole once `fd` is -1
  int fd;             // to wait on
  pid_t pid;
  uint64_t deadline_ns;
};

// A job that cannot start is done at once.
void job_start(struct job *job, answerer *answer, const struct question *question,
               uint64_t limit_ns);
// Takes what has arrived, and minds the deadline. Returns whether the job is done.
bool job_advance(struct job *job);
// Ends the child, if there is one, and makes this the reply.
void job_abort(struct job *job, unsigned status, const char *sentence);
