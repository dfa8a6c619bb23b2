#include "run/run.h"

#include "base/clock.h"
#include "base/log.h"
#include "run/arguments.h"
#include <string.h>

enum {
  CHECK_INTERVAL_MS = 1000
};

int run_connect(struct run *run, const char *address, const char *token_file, char *const *command,
                struct error *error) {
  run->owns_client = true;
  int result = client_connect(address, token_file, &run->client, error);
  return result == 0 && command && command[0]
             ? launch_prepare(run->client, command, &run->launch, error)
             : result;
}

void run_free(struct run *run) {
  launch_free(run->launch);
  if (run->owns_client)
    client_close(run->client);
  else if (run->call)
    client_abandon(run->client, run->call);
  *run = (struct run){0};
}

void run_catch_signals(struct run *run) {
  run->interrupts = interrupts_catch();
  client_give_up_on(run->client, &run->interrupts->insisted);
}

bool run_target_command(struct run *run, sonde_Target *target) {
  run->command_is_target = run->launch && !target_is_set(target);
  if (run->command_is_target)
    target->pids[target->pids_count++] = launch_pid(run->launch);
  return run->command_is_target;
}

void run_stop(struct run *run) {
  if (!run->is_stopping)
    client_cancel(run->client, run->call);
  run->is_stopping = true;
}

// A network may yet come back, so silence ends the wait only once the stream should have ended.
static void check_silence(struct run *run) {
  if (run->distrusts_silence || run->is_stopping || !run->call->has_replied ||
      (run->duration_ns && clock_now_ns() - run->start_ns > run->duration_ns))
    client_probe_silence(run->client);
}

bool run_step(struct run *run, struct pollfd *other, int timeout_ms) {
  if (run->call->is_done)
    return false;
  struct launch *launch = run->call->has_replied ? run->launch : NULL;
  struct pollfd fds[] = {
      {run->interrupts && !run->is_stopping ? run->interrupts->fd : -1, POLLIN},
      launch ? launch_pollfd(launch) : (struct pollfd){-1},
      other ? *other : (struct pollfd){-1},
  };
  client_poll(run->client, fds, ARRAY_SIZE(fds), MIN(timeout_ms, CHECK_INTERVAL_MS));
  if (other)
    other->revents = fds[2].revents;
  if (launch)
    launch_service(launch, fds[1].revents);
  // The agent sees for itself when a command that it watches exits.
  if (run->wants_stop || (run->interrupts && run->interrupts->signal) ||
      (launch && launch_has_exited(launch) && !run->command_is_target))
    run_stop(run);
  if (!run->call->is_done)
    check_silence(run);
  return !run->call->is_done;
}

void run_wait(struct run *run) {
  while (run_step(run, NULL, CHECK_INTERVAL_MS))
    continue;
}

int run_start(struct run *run, struct client_call *call, struct error *error) {
  run->call = call;
  client_start(run->client, call);
  call->request = NULL;
  while (!call->has_replied && run_step(run, NULL, CHECK_INTERVAL_MS))
    continue;
  run->start_ns = clock_now_ns();
  *error = call->error;
  // A failure that came close behind the reply may have had data before it.
  return call->has_replied ? 0 : call->result;
}

int run_release(struct run *run) {
  struct error error;
  if (!run->launch || launch_release(run->launch, &error) == 0)
    return 0;
  log_error("%s", error.message);
  // As from a shell: 127 for a command that is not there.
  return MAX(launch_exit_status(run->launch), EXIT_FAILURE);
}

bool run_explain_end(const struct run *run) {
  if (run->call->result < 0)
    log_error("%s; keeping what was captured", run->call->error.message);
  else if (client_saw_shutdown(run->client))
    log_info("the capture ended because the agent is shutting down");
  return run->call->result < 0 || client_saw_shutdown(run->client);
}

int run_finish(struct run *run, const char *end_reason, int status) {
  bool has_failed = run->call->result < 0;
  status = status ? status : has_failed ? EXIT_FAILURE : EXIT_SUCCESS;
  if (!run->launch)
    return status;
  // Neither a failure nor a full buffer is a reason to end the program that was being watched.
  bool was_told_to_end = run->is_stopping || strcmp(end_reason, "duration") == 0 ||
                         (!run->command_is_target && strcmp(end_reason, "exit") == 0);
  launch_finish(run->launch, run->interrupts, was_told_to_end && !has_failed);
  return launch_exit_status(run->launch) ?: status;
}
