// Running and measuring a child of `sonde bench`. It has a process group of its own, dies with the
// benchmark, and has its $XDG_CACHE_HOME in the scratch folder, under "cache". Its standard error
// goes to a file, whose end explains a failure. After Ctrl-C, every wait returns -EINTR.
#pragma once

#include "base/error.h"
#include <sys/types.h>

// Limit: rounds. Past it: refused.
#define LIMIT_BENCH_ROUNDS 1000
// Limit: for a process to become ready or to end. Past it: the measurement fails.
#define LIMIT_BENCH_PATIENCE_MS 60000

struct bench;
struct client;

// The caller zeroes it and fills in the first part.
struct bench_process {
  const char *output_path; // for standard output; NULL discards it
  bool has_channel;        // instead, standard input and output are a socket: `channel_fd`
  bool is_held;            // waits for bench_release just before it starts
  bool may_fail;           // an exit status other than 0 is no error
  bool counts_helpers;     // its CPU time includes that of the agent's helpers, which outlive it
  const char *cache_name;  // instead of "cache"
  // If set, the forked child exits with what this returns, and `arguments[0]` is only its name.
  int (*function)(void *context);
  void *context;

  pid_t pid; // 0 once it has been waited for
  int channel_fd;

  // Once it has been waited for. These include the descendants that it waited for.
  int exit_status; // as a shell gives it
  uint64_t wall_ns, cpu_ns, peak_rss_bytes;

  bool is_started, is_traced;
  int pid_fd, gate_fd, log_fd;
  uint64_t start_ns;
  char name[64];
};

#define BENCH_COMMAND(...) ((const char *const[]){__VA_ARGS__, NULL})

// The program is looked up in PATH.
int bench_start(struct bench *bench, struct bench_process *process, const char *const *arguments,
                struct error *error);
// Starts it held at its program's first instruction, or where ptrace is forbidden, before its exec.
// perf loses stacks if it attaches before the exec, as it keeps the mappings that it saw then.
int bench_start_loaded(struct bench *bench, struct bench_process *process,
                       const char *const *arguments, struct error *error);
// Lets a held process run. Its wall time starts now.
void bench_release(struct bench_process *process);
int bench_wait(struct bench *bench, struct bench_process *process, struct error *error);
// Starts it and waits.
int bench_run(struct bench *bench, struct bench_process *process, const char *const *arguments,
              struct error *error);
// Sends the signal and waits. Dying of that signal is no error.
int bench_stop(struct bench *bench, struct bench_process *process, int signal, struct error *error);
// Kills its group if it still runs. The figures stay readable.
void bench_process_free(struct bench_process *process);

#define AUTO_BENCH_PROCESS CLEANUP(bench_process_free)

// Waits until the process has written `text` to standard error.
int bench_wait_for_log(struct bench *bench, struct bench_process *process, const char *text,
                       struct error *error);
// The end of what it has written to standard error, on one line. Returns a pointer into `out`.
char *bench_log_tail(const struct bench_process *process, char *out, size_t size);
// Waits until `channel_fd` is readable.
int bench_wait_for_channel(struct bench *bench, struct bench_process *process, struct error *error);
int bench_sleep(struct bench *bench, double seconds, struct error *error);

// Of a running process, without its children: the CPU time of all its threads so far, and a number
// from /proc/PID/status, such as "VmHWM" (in KiB). 0 if it is gone.
uint64_t bench_cpu_ns(pid_t pid);
uint64_t bench_status_number(pid_t pid, const char *field);
// Its thread that started last.
pid_t bench_last_thread(pid_t pid);
// The perf rings that it has mapped, which recent kernels leave out of its RSS.
uint64_t bench_ring_bytes(pid_t pid);

// An agent of the benchmark's own, on a Unix socket, with every right.
struct bench_agent {
  const char *program;     // set before the start; NULL for this build's
  unsigned fake_cpu_count; // optional: it sees so many in /sys, which needs root
  struct bench_process process;
  char address[128];     // for `sonde -H` and client_connect
  struct client *client; // a session with it
};

// The rest of `agent` must be zeroed. `extra_arguments`, for sonded, may be NULL.
int bench_agent_start(struct bench *bench, struct bench_agent *agent,
                      const char *const *extra_arguments, struct error *error);
// Shuts it down in order.
void bench_agent_free(struct bench_agent *agent);

#define AUTO_BENCH_AGENT CLEANUP(bench_agent_free)
