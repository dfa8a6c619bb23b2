#include "trace/driver_capture.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include <errno.h>

enum {
  STATS_VERSION = 1,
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
    result = run_connect(&capture->run, address, token_file, command, &error);
  return failure_status(result, &error);
}

int driver_capture_start(struct driver_capture *capture) {
  run_catch_signals(&capture->run);
  capture->run.duration_ns = capture->options.duration_ns;
  capture->call.end_type = sonde_DriverTotals_fields;
  capture->call.end = &capture->totals;
  struct error error;
  return failure_status(run_start(&capture->run, &capture->call, &error), &error);
}

void driver_capture_wait(struct driver_capture *capture) {
  run_wait(&capture->run);
  run_explain_end(&capture->run);
  if (capture->call.result < 0)
    capture->totals = (sonde_DriverTotals){"failure", clock_now_ns() - capture->run.start_ns};
  text_make_printable(capture->totals.end_reason);
}

static int stats_write(struct driver_capture *capture, struct json_builder *json,
                       struct error *error) {
  const sonde_DriverTotals *totals = &capture->totals;
  json_add_number(json, json->root, "version", STATS_VERSION);
  json_add_text(json, json->root, "end_reason", totals->end_reason);
  json_add_number(json, json->root, "duration_ns", totals->duration_ns);
  json_add_number(json, json->root, "fifo_peak_bytes", totals->fifo_peak_bytes);
  json_add_number(json, json->root, "wire_bytes", client_bytes_received(capture->run.client));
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
  if (!capture->is_quiet && strcmp(totals->end_reason, "full") == 0)
    log_info("the one-shot capture ended because the FIFO was full; --fifo-size makes it larger");
  if (!capture->is_quiet && capture->call.result < 0)
    log_info("%s; cut short, so later losses are unknown", summary);
  else if (!capture->is_quiet)
    log_info("%s; agent: %.1f ms CPU, %.1f MiB peak memory, %.1f ms longest stall", summary,
             (double)totals->agent_cpu_ns / 1e6, (double)totals->agent_peak_rss_bytes / MIB,
             (double)totals->longest_stall_ns / 1e6);
  return capture->call.result < 0 ? EXIT_FAILURE : status;
}

void driver_capture_free(struct driver_capture *capture) {
  run_free(&capture->run);
  output_file_free(capture->stats);
}
