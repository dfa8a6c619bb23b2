// The pool, with real helpers: the test program is its own.
#include "helper/call.h"
#include "loop/loop.h"
#include "process/reaper.h"
#include "tests/unit/emulated.h"
#include <criterion/criterion.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>

struct asked {
  struct helper_call call;
  int result;
  struct buffer bytes;
  int fd;
};

static bool is_set_up;

static void set_up(void) {
  struct error error;
  require_agent();
  cr_assert_eq(loop_init(&error), 0, "%s", error.message);
  is_set_up = true;
  cr_assert_eq(reaper_init(), 0);
}

static void tear_down(void) {
  if (!is_set_up)
    return;
  helper_calls_deinit();
  reaper_deinit();
  loop_deinit();
}

TestSuite(call, .init = set_up, .fini = tear_down, .timeout = 120);

static void answered(struct helper_call *call, int result, struct helper_data *answer) {
  struct asked *asked = CONTAINER_OF(call, struct asked, call);
  asked->result = result;
  asked->fd = helper_fds_take(&answer->fds, 0);
  buffer_append(&asked->bytes, answer->bytes.data, answer->bytes.size);
}

static int finish(struct asked *asked) {
  while (helper_call_is_pending(&asked->call))
    loop_turn();
  return asked->result;
}

static int ask(struct asked *asked, struct helper_request request) {
  request.deadline_ms = request.deadline_ms ? request.deadline_ms : 60000;
  int result = helper_call_start(&asked->call, &request, answered);
  return result < 0 ? result : finish(asked);
}

static int tell_pid(struct helper_data *request UNUSED, struct helper_data *answer UNUSED) {
  return getpid();
}

static int repeat(struct helper_data *request, struct helper_data *answer) {
  for (int i = 0; i < 100000; i++)
    buffer_append(&answer->bytes, request->bytes.data, request->bytes.size);
  return helper_fds_add(&answer->fds, helper_fds_take(&request->fds, 1));
}

static int wait_for_end_of_pipe(struct helper_data *request, struct helper_data *answer UNUSED) {
  return (int)read(request->fds.all[0], &(char){0}, 1);
}

static int die(struct helper_data *request UNUSED, struct helper_data *answer UNUSED) {
  return raise(SIGKILL);
}

static int open_socket(struct helper_data *request UNUSED, struct helper_data *answer UNUSED) {
  return socket(AF_UNIX, SOCK_STREAM, 0) < 0 ? -errno : 0;
}

// Leaves a helper stuck until the descriptor that it returns is closed.
static int get_stuck(uint64_t key, uint64_t group) {
  int ends[2];
  cr_assert_eq(pipe(ends), 0);
  struct asked asked = {0};
  cr_assert_eq(ask(&asked, (struct helper_request){wait_for_end_of_pipe, .key = key, .group = group,
                                                   .deadline_ms = 300, .fds = {1, {ends[0]}}}),
               -ETIMEDOUT);
  return ends[1];
}

Test(call, one_helper_serves_one_call_after_another) {
  struct asked asked = {0};
  int pid = ask(&asked, (struct helper_request){tell_pid, .key = 1});
  cr_assert(pid > 0 && pid != getpid());
  cr_assert_eq(ask(&asked, (struct helper_request){tell_pid, .key = 2}), pid);
}

Test(call, long_answers_and_descriptors_come_back) {
  int ends[2];
  cr_assert_eq(pipe(ends), 0);
  struct asked asked = {0};
  cr_assert_eq(ask(&asked, (struct helper_request){repeat, "0123456", 7,
                                                   .fds = {2, {dup(ends[0]), ends[1]}}}),
               0);
  cr_assert_eq(asked.bytes.size, 700000);
  for (size_t i = 0; i < asked.bytes.size; i += 7)
    if (memcmp(asked.bytes.data + i, "0123456", 7) != 0)
      cr_assert_fail("wrong bytes at %zu", i);
  char byte = 0;
  cr_assert(write(asked.fd, "x", 1) == 1 && read(ends[0], &byte, 1) == 1 && byte == 'x');
  buffer_free(&asked.bytes);
}

Test(call, a_stuck_key_fails_at_once_while_others_are_served_and_then_recovers) {
  int release = get_stuck(1, 0);
  struct asked asked = {0};
  struct helper_request same = {tell_pid, .key = 1};
  cr_assert_eq(helper_call_start(&asked.call, &same, answered), -ETIMEDOUT);
  cr_assert_gt(ask(&asked, (struct helper_request){tell_pid, .key = 2}), 0);
  close(release);
  while (ask(&asked, same) == -ETIMEDOUT)
    loop_turn();
  cr_assert_gt(asked.result, 0);
}

Test(call, a_stuck_group_takes_only_a_few_helpers) {
  struct asked asked = {0};
  uint64_t key = 1;
  for (; ask(&asked, (struct helper_request){tell_pid, .key = key, .group = 7}) > 0; key++)
    get_stuck(key, 7);
  cr_assert_eq(key, 5);
  cr_assert_gt(ask(&asked, (struct helper_request){tell_pid, .key = key, .group = 8}), 0);
}

Test(call, a_helper_that_dies_is_replaced) {
  struct asked asked = {0};
  cr_assert_eq(ask(&asked, (struct helper_request){die}), -EPIPE);
  cr_assert_gt(ask(&asked, (struct helper_request){tell_pid}), 0);
}

Test(call, a_cancelled_call_is_not_answered) {
  struct asked cancelled = {.result = 1}, asked = {0};
  cr_assert_eq(helper_call_start(&cancelled.call, &(struct helper_request){tell_pid}, answered), 0);
  loop_turn();
  helper_call_cancel(&cancelled.call);
  cr_assert_gt(ask(&asked, (struct helper_request){tell_pid}), 0);
  cr_assert_eq(cancelled.result, 1);
}

Test(call, helpers_have_no_network) {
  cr_assert_eq(ask(&(struct asked){0}, (struct helper_request){open_socket}), -EPERM);
}

Test(call, descriptors_are_closed_by_a_helper) {
  int ends[2];
  cr_assert_eq(pipe2(ends, O_NONBLOCK), 0);
  helper_close(&ends[1]);
  cr_assert_eq(read(ends[0], &(char){0}, 1), -1);
  while (read(ends[0], &(char){0}, 1) != 0)
    loop_turn();
}
