// What `record` and `top` share: the options that choose what is sampled.
#pragma once

#include "capture/capture.h"
#include "cli/command.h"
#include "run/arguments.h"

enum {
  OPTION_DURATION = 0x200, // past every command's own
  OPTION_CPU_BUDGET,
  OPTION_MODE,
  OPTION_NATIVE,
  OPTION_SOURCE,
};

#define SAMPLING_SHORT_OPTIONS "F:c:e:g" TARGET_SHORT_OPTIONS
#define SAMPLING_LONG_OPTIONS                                                                      \
  {"freq", required_argument, NULL, 'F'}, {"count", required_argument, NULL, 'c'},                 \
      {"event", required_argument, NULL, 'e'},                                                     \
      {"duration", required_argument, NULL, OPTION_DURATION},                                      \
      {"cpu-budget", required_argument, NULL, OPTION_CPU_BUDGET},                                  \
      {"mode", required_argument, NULL, OPTION_MODE},                                              \
      {"source", required_argument, NULL, OPTION_SOURCE},                                          \
      {"native", no_argument, NULL, OPTION_NATIVE}, TARGET_LONG_OPTIONS
#define SAMPLING_HELP                                                                              \
  "      --duration TIME  such as 10, 0.5, 500ms or 5m; a COMMAND then gets SIGTERM\n"             \
  "  -F, --freq HZ        samples for each second of CPU time (default: 999)\n"                    \
  "  -c, --count N        instead of -F: one sample in every N events\n"                           \
  "  -e, --event EVENT    such as page-faults or cache-misses; add :u for user code only\n"        \
  "                       (default: cpu-clock)\n"                                                  \
  "      --cpu-budget N%  lower the rate to keep the agent within this share of a core\n"          \
  "      --mode MODE      cpu: sample threads while they run (default)\n"                          \
  "                       wall: also while they wait, by elapsed time\n"                           \
  "                       interrupt: stop running threads briefly; needs no perf events\n"         \
  "      --source NAME    bpf, perf or a plug-in's (default: the best that is allowed)\n"          \
  "      --native         also show a language runtime's own C frames\n"

// As an option_parser.
int sampling_option_parse(struct capture *capture, int option, struct error *error);
// After the options. Returns KEEP_GOING, or the exit status after saying why.
int sampling_check(struct capture *capture, char **argv);
