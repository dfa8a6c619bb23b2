#include "bridges/http/job.h"

#include "base/child.h"
#include "base/clock.h"
#include "base/file.h"
#include <errno.h>
#include <fcntl.h>
#include <microhttpd.h>
#include <string.h>
#include <sys/wait.h>

enum {
  CHILD_FD = STDERR_FILENO + 1,
  READ_BYTES = 64 * KIB,
};

static _Noreturn void child_run(answerer *answer, const struct question *question, int fd) {
  // A copy of a client's socket would keep its connection open.
  if (fd != CHILD_FD && dup3(fd, CHILD_FD, O_CLOEXEC) < 0)
    _exit(EXIT_FAILURE);
  closefrom(CHILD_FD + 1);
  struct reply reply = {0};
  answer(question, &reply);
  if (reply.body.failed)
    reply_say(&reply, MHD_HTTP_SERVICE_UNAVAILABLE, "out of memory");
  else if (reply.body.size > LIMIT_HTTP_REPLY_BYTES)
    reply_say(&reply, MHD_HTTP_BAD_GATEWAY, "the agent's answer takes over %u MiB",
              LIMIT_HTTP_REPLY_BYTES / MIB);
  _exit(file_write_all(CHILD_FD, &reply.head, sizeof reply.head) < 0 ||
        file_write_all(CHILD_FD, reply.body.data, reply.body.size) < 0);
}

void job_start(struct job *job, answerer *answer, const struct question *question,
               uint64_t limit_ns) {
  *job = (struct job){.fd = -1, .deadline_ns = clock_now_ns() + limit_ns};
  int ends[2] = {-1, -1};
  pid_t parent = getpid(), pid = pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();
  if (pid == 0) {
    child_unblock_signals();
    child_follow_parent(parent, SIGKILL);
    child_run(answer, question, ends[1]);
  }
  if (pid < 0) {
    reply_say(&job->reply, MHD_HTTP_SERVICE_UNAVAILABLE, "cannot start a process: %m");
  } else {
    job->pid = pid;
    job->fd = fd_take(&ends[0]);
    fcntl(job->fd, F_SETFL, O_NONBLOCK);
  }
  fd_close(&ends[0]);
  fd_close(&ends[1]);
}

static int reap(struct job *job) {
  int status = 0;
  fd_close(&job->fd);
  TEMP_FAILURE_RETRY(waitpid(job->pid, &status, 0));
  return status;
}

void job_abort(struct job *job, unsigned status, const char *sentence) {
  if (job->fd < 0)
    return;
  kill(job->pid, SIGKILL);
  reap(job);
  reply_say(&job->reply, status, "%s", sentence);
}

static void finish(struct job *job) {
  struct reply *reply = &job->reply;
  int status = reap(job);
  if (status != 0 || reply->body.size < sizeof reply->head) {
    reply_say(reply, MHD_HTTP_INTERNAL_SERVER_ERROR, "the process for this request failed: %s",
              WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it gave no answer");
    return;
  }
  memcpy(&reply->head, reply->body.data, sizeof reply->head);
  buffer_consume(&reply->body, sizeof reply->head);
}

bool job_advance(struct job *job) {
  struct buffer *body = &job->reply.body;
  while (job->fd >= 0) {
    uint8_t *room = buffer_reserve(body, READ_BYTES);
    ssize_t size = room ? read(job->fd, room, READ_BYTES) : -1;
    if (size > 0)
      body->size += (size_t)size;
    else if (size == 0)
      finish(job);
    else if (!room)
      job_abort(job, MHD_HTTP_SERVICE_UNAVAILABLE, "out of memory");
    else if (clock_now_ns() >= job->deadline_ns)
      job_abort(job, MHD_HTTP_GATEWAY_TIMEOUT, "no answer came from the agent in time");
    else
      return false;
  }
  return true;
}
