#include "trace/driver_capture.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include <errno.h>

enum {
  STATS_VERSION = 1,
  CHECK_INTERVAL_MS = 1000,
};

int driver_option_parse(struct driver_capture *capture, int option, const char *value,
                        struct error *error) {
  int result = 0;
  if (option == OPTION_DURATION)
    result = duration_parse(value, &capture->options.duration_ns, error);
  else if (option == OPTION_FLUSH_INTERVAL)
    result = duration_parse(value, &capture->options.flush_interval_ns, error);
  else if (option == OPTION_FIFO_SIZE)
    result = bytes_parse(value, &capture->options.fifo_bytes, error);
  else if (option == OPTION_ONE_SHOT)
    capture->options.one_shot = true;
  else if (option == OPTION_STATS)
    capture->stats_path = value;
  else if (option == 'q')
    capture->is_quiet = true;
  else
    return OPTION_NOT_TAKEN;
  return result;
}

static int failure_status(int result, const struct error *error) {
  if (result < 0)
    log_error("%s", error->message);
  return result < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}

int driver_capture_connect(struct driver_capture *capture, const char *address,
                           const char *token_file, char *const *command) {
  struct error error;
  int result =
      capture->stats_path ? output_file_open(capture->stats_path, &capture->stats, &error) : 0;
  if (result == 0)
    result = client_connect(address, token_file, &capture->client, &error);
  if (result == 0 && command[0])
    result = launch_prepare(capture->client, command, &capture->launch, &error);
  return failure_status(result, &error);
}

int driver_capture_start(struct driver_capture *capture) {
  capture->interrupts = interrupts_catch();
  client_give_up_on(capture->client, &capture->interrupts->insisted);
  capture->call.end_type = sonde_DriverTotals_fields;
  capture->call.end = &capture->totals;
  client_start(capture->client, &capture->call);
  int result = client_wait_for_reply(capture->client, &capture->call);
  // A failure that came close behind the reply may have had data before it.
  if (!capture->call.has_replied)
    return failure_status(result, &capture->call.error);
  struct error error;
  if (capture->launch && (result = launch_release(capture->launch, &error)) < 0)
    return MAX(launch_exit_status(capture->launch), failure_status(result, &error));
  return 0;
}

void driver_capture_wait(struct driver_capture *capture) {
  struct launch *launch = capture->launch;
  uint64_t start_ns = clock_now_ns(), duration_ns = capture->options.duration_ns;
  while (!capture->call.is_done && !capture->wants_stop &&
         (!duration_ns || clock_now_ns() - start_ns < duration_ns)) {
    struct pollfd fds[] = {{capture->interrupts->fd, POLLIN},
                           launch ? launch_pollfd(launch) : (struct pollfd){-1}};
    client_poll(capture->client, fds, ARRAY_SIZE(fds), CHECK_INTERVAL_MS);
    if (launch)
      launch_service(launch, fds[1].revents);
    // The agent sees for itself when a command that it traces exits.
    capture->wants_stop |= capture->interrupts->signal ||
                           (launch && launch_has_exited(launch) && !capture->command_is_target);
  }
  if (capture->wants_stop)
    client_cancel(capture->client, &capture->call);
  if (client_wait(capture->client, &capture->call) < 0) {
    log_error("%s; keeping what was captured", capture->call.error.message);
    capture->totals = (sonde_DriverTotals){"failure", clock_now_ns() - start_ns};
  } else if (client_saw_shutdown(capture->client)) {
    log_info("the capture ended because the agent is shutting down");
  } else if (strcmp(capture->totals.end_reason, "full") == 0 && !capture->is_quiet) {
    log_info("the one-shot capture ended because the FIFO was full; --fifo-size makes it larger");
  }
  text_make_printable(capture->totals.end_reason);
}

static int stats_write(struct driver_capture *capture, struct json_builder *json,
                       struct error *error) {
  const sonde_DriverTotals *totals = &capture->totals;
  json_add_number(json, json->root, "version", STATS_VERSION);
  json_add_text(json, json->root, "end_reason", totals->end_reason);
  json_add_number(json, json->root, "duration_ns", totals->duration_ns);
  json_add_number(json, json->root, "fifo_peak_bytes", totals->fifo_peak_bytes);
  json_add_number(json, json->root, "wire_bytes", client_bytes_received(capture->client));
  json_add_number(json, json->root, "agent_cpu_ns", totals->agent_cpu_ns);
  json_add_number(json, json->root, "agent_peak_rss_bytes", totals->agent_peak_rss_bytes);
  json_add_number(json, json->root, "longest_stall_ns", totals->longest_stall_ns);
  const char *text = json_builder_text(json, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED);
  AUTO_BUFFER struct buffer out = {0};
  buffer_printf(&out, "%s\n", text ? text : "");
  return !text || out.failed ? ERROR(error, -ENOMEM, "out of memory")
                             : output_file_commit(capture->stats, out.data, out.size, error);
}

int driver_capture_report(struct driver_capture *capture, const char *summary,
                          struct json_builder *json) {
  const sonde_DriverTotals *totals = &capture->totals;
  struct error error;
  int status = failure_status(capture->stats ? stats_write(capture, json, &error) : 0, &error);
  if (!capture->is_quiet && capture->call.result < 0)
    log_info("%s; cut short, so later losses are unknown", summary);
  else if (!capture->is_quiet)
    log_info("%s; agent: %.1f ms CPU, %.1f MiB peak memory, %.1f ms longest stall", summary,
             (double)totals->agent_cpu_ns / 1e6, (double)totals->agent_peak_rss_bytes / MIB,
             (double)totals->longest_stall_ns / 1e6);
  return capture->call.result < 0 ? EXIT_FAILURE : status;
}

int driver_capture_finish(struct driver_capture *capture, int status) {
  if (!capture->launch)
    return status;
  // Neither a failure nor a full FIFO is a reason to end the program that was being watched.
  bool was_told_to_end = capture->wants_stop || strcmp(capture->totals.end_reason, "duration") == 0;
  launch_finish(capture->launch, capture->interrupts, was_told_to_end && !status);
  int command_status = launch_exit_status(capture->launch);
  return command_status ? command_status : status;
}

void driver_capture_free(struct driver_capture *capture) {
  launch_free(capture->launch);
  client_close(capture->client);
  output_file_free(capture->stats);
}
