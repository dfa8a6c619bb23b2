// sonde: its commands.
#include "cli/command.h"

extern const struct command record_command, recorder_command, report_command, diff_command,
    waits_command, latency_command, ps_command, status_command, doctor_command, top_command,
    perf_command, trace_command, gator_command, debug_command, stacks_command, gdb_command,
    jit_command, call_command, check_command, bench_command;

// Loading the HTTP and TLS libraries would cost every other command milliseconds and megabytes.
static const struct command serve_command = {
    "serve", "serve profiles, metrics and a page over HTTP", .program = "sonde-http"};
static const struct command push_command = {"push", "send a recorder's history to Pyroscope",
                                            .program = "sonde-http"};

static const struct command *const commands[] = {
    &record_command,  &recorder_command, &report_command, &diff_command,   &waits_command,
    &latency_command, &ps_command,       &status_command, &doctor_command, &top_command,
    &perf_command,    &trace_command,    &gator_command,  &debug_command,  &stacks_command,
    &gdb_command,     &jit_command,      &call_command,   &check_command,  &bench_command,
    &serve_command,   &push_command,
};

int main(int argc, char **argv) {
  return command_main(commands, ARRAY_SIZE(commands), argc, argv);
}
