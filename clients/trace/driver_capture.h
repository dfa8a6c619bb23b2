// What `sonde trace` and `sonde gator` share: the pump's options, the run, and the agent's part of
// the quality line.
#pragma once

#include "formats/json_builder.h"
#include "formats/output.h"
#include "proto/driver.pb.h"
#include "run/arguments.h"
#include "run/run.h"

enum {
  OPTION_DURATION = OPTION_FIRST_OWN,
  OPTION_ONE_SHOT,
  OPTION_FIFO_SIZE,
  OPTION_FLUSH_INTERVAL,
  OPTION_STATS,
  OPTION_AFTER_DRIVER, // and up, for a command's own long options
};

#define DRIVER_LONG_OPTIONS                                                                        \
  {"duration", required_argument, NULL, OPTION_DURATION},                                          \
      {"one-shot", no_argument, NULL, OPTION_ONE_SHOT},                                            \
      {"fifo-size", required_argument, NULL, OPTION_FIFO_SIZE},                                    \
      {"flush-interval", required_argument, NULL, OPTION_FLUSH_INTERVAL},                          \
      {"stats", required_argument, NULL, OPTION_STATS}, {"quiet", no_argument, NULL, 'q'}, {       \
    "help", no_argument, NULL, 'h'                                                                 \
  }
#define DRIVER_HELP                                                                                \
  "      --duration TIME  such as 10, 0.5, 500ms or 5m\n"                                          \
  "      --one-shot       send nothing until the end, and end when the FIFO is full\n"             \
  "      --fifo-size SIZE what the agent holds for the client (default: 8M)\n"                     \
  "      --flush-interval TIME\n"                                                                  \
  "                       the longest that data waits for more (default: 100ms)\n"                 \
  "      --stats FILE     also write the quality line as JSON\n"                                   \
  "  -q, --quiet          print only errors\n"

// Zeroed is ready for driver_option_parse.
struct driver_capture {
  sonde_DriverOptions options;
  const char *stats_path;
  bool is_quiet;

  struct output_file *stats;
  struct run run;
  // The caller fills in the service, the method, the request, the reply and the receiver.
  struct client_call call;
  sonde_DriverTotals totals; // after a failure, only the reason and the duration
};

// Returns 0, OPTION_NOT_TAKEN if `option` is none of the above, or -EINVAL.
int driver_option_parse(struct driver_capture *capture, int option, const char *value,
                        struct error *error);

// These two return 0, or else the exit status after saying why.
// Connects, and prepares `command` if that is not empty.
int driver_capture_connect(struct driver_capture *capture, const char *address,
                           const char *token_file, char *const *command);
// Makes the call. From then on, Ctrl-C stops the capture in order. A command waits for run_release.
int driver_capture_start(struct driver_capture *capture);
// Returns once the stream has ended, however it did.
void driver_capture_wait(struct driver_capture *capture);

// Prints `summary` followed by the agent's costs, and writes `json`, with the same added, as the
// statistics. Returns the exit status.
int driver_capture_report(struct driver_capture *capture, const char *summary,
                          struct json_builder *json);
void driver_capture_free(struct driver_capture *capture);
