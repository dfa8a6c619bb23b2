// Empty requests to an agent, one at a time and pipelined.
#include "bench/suite.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "lib/client.h"
#include "run/interrupts.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/random.h>

enum {
  MOST_ROUND_TRIPS = 100000
};

static const struct bench_measure round_trip = {"round_trip_us", "round trip", BENCH_MICROSECONDS},
                                  slow_trip = {"round_trip_p99_us", "99th percentile",
                                               BENCH_MICROSECONDS},
                                  rate = {"pipelined_per_s", "pipelined", BENCH_PER_SECOND},
                                  request_cpu = {"agent_cpu_per_request_ns", "agent CPU/request",
                                                 BENCH_NANOSECONDS};

static const struct client_call ping = {.method = sonde_SessionMethod_SESSION_PING};

typedef int exchange(void *peer, struct error *error);

static int exchange_ping(void *client, struct error *error) {
  struct client_call call = ping;
  return client_call(client, &call) < 0 ? ERROR(error, call.result, "%s", call.error.message) : 0;
}

static int exchange_bytes(void *process, struct error *error) {
  int fd = ((struct bench_process *)process)->channel_fd;
  uint8_t bytes[FRAME_HEADER_BYTES] = {0};
  return write(fd, bytes, sizeof bytes) < 0 || read(fd, bytes, sizeof bytes) <= 0
             ? ERROR(error, -EPIPE, "the echo has stopped")
             : 0;
}

static int echo_main(void *context UNUSED) {
  uint8_t bytes[FRAME_HEADER_BYTES];
  for (ssize_t got; (got = read(STDIN_FILENO, bytes, sizeof bytes)) > 0;)
    file_write_all(STDOUT_FILENO, bytes, (size_t)got);
  return 0;
}

static int time_round_trips(struct bench *bench, struct bench_table *table, const char *row,
                            exchange *exchange_one, void *peer, struct error *error) {
  AUTO_FREE double *times_us = calloc(MOST_ROUND_TRIPS, sizeof *times_us);
  if (!times_us)
    return ERROR(error, -ENOMEM, "out of memory");
  size_t count = 0;
  uint64_t now_ns = clock_now_ns(), end_ns = now_ns + (uint64_t)(bench->seconds * 1e9);
  do {
    uint64_t start_ns = now_ns;
    int result = exchange_one(peer, error);
    if (result < 0)
      return result;
    now_ns = clock_now_ns();
    times_us[count++] = (double)(now_ns - start_ns) / 1e3;
  } while (count < MOST_ROUND_TRIPS && now_ns < end_ns);
  bench_record(table, row, &round_trip, bench_summarize(times_us, count).median);
  bench_record(table, row, &slow_trip, times_us[count * 99 / 100]);
  return 0;
}

static int time_pipeline(struct bench *bench, struct bench_table *table, const char *row,
                         struct client *client, pid_t agent, struct error *error) {
  AUTO_FREE struct client_call *calls = calloc(LIMIT_SESSION_CALLS, sizeof *calls);
  if (!calls)
    return ERROR(error, -ENOMEM, "out of memory");
  uint64_t answered = 0, start_ns = clock_now_ns(), start_cpu_ns = bench_cpu_ns(agent);
  int result = 0;
  do {
    for (size_t i = 0; i < LIMIT_SESSION_CALLS; i++) {
      calls[i] = ping;
      client_start(client, &calls[i]);
    }
    for (size_t i = 0; i < LIMIT_SESSION_CALLS; i++, answered++)
      if (client_wait(client, &calls[i]) < 0)
        result = ERROR(error, calls[i].result, "%s", calls[i].error.message);
  } while (result == 0 && (double)(clock_now_ns() - start_ns) < bench->seconds * 1e9 &&
           !bench->interrupts->signal);
  if (result < 0)
    return result;
  bench_record(table, row, &rate, (double)answered * 1e9 / (double)(clock_now_ns() - start_ns));
  bench_record(table, row, &request_cpu,
               (double)(bench_cpu_ns(agent) - start_cpu_ns) / (double)answered);
  return 0;
}

static int token_write(const char *path, struct error *error) {
  uint8_t secret[24];
  char text[2 * sizeof secret + 1];
  AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  if (fd < 0 || getrandom(secret, sizeof secret, 0) != sizeof secret)
    return ERROR(error, -errno, "cannot make a token: %m");
  text_from_bytes_hex(text, secret, sizeof secret);
  return file_write_all(fd, text, strlen(text)) < 0 ? ERROR(error, -EIO, "cannot write %s", path)
                                                    : 0;
}

// Unlike bench_agent_start, this grants no rights beyond the default: others can reach the port.
static int tcp_agent_start(struct bench *bench, struct bench_agent *agent, struct error *error) {
  static const char announcement[] = "listening on ";
  struct bench_path token = bench_path(bench, "token");
  int result = token_write(token.text, error);
  if (result == 0)
    result = bench_start(
        bench, &agent->process,
        BENCH_COMMAND(bench->sonded, "--listen", "tcp:127.0.0.1:0", "--token-file", token.text),
        error);
  if (result == 0)
    result = bench_wait_for_log(bench, &agent->process, announcement, error);
  if (result < 0)
    return result;
  char log[4096];
  const char *line = strstr(bench_log_tail(&agent->process, log, sizeof log), announcement);
  TEXT_COPY(agent->address, line ? line + strlen(announcement) : "");
  agent->address[strcspn(agent->address, " ")] = 0;
  return client_connect(agent->address, token.text, &agent->client, error);
}

static const char *const rows[] = {"a bare echo on a Unix socket", "sonded on a Unix socket",
                                   "sonded on TCP loopback"};

static int run_case(struct bench *bench, size_t index, void *table, struct error *error) {
  if (index == 0) {
    AUTO_BENCH_PROCESS struct bench_process echo = {.has_channel = true, .function = echo_main};
    int result = bench_start(bench, &echo, BENCH_COMMAND("the echo"), error);
    return result < 0 ? result
                      : time_round_trips(bench, table, rows[index], exchange_bytes, &echo, error);
  }
  AUTO_BENCH_AGENT struct bench_agent agent = {0};
  int result = index == 1 ? bench_agent_start(bench, &agent, NULL, error)
                          : tcp_agent_start(bench, &agent, error);
  if (result < 0 && result != -EINTR && index == 2) {
    bench_note(table, "TCP is left out: %s", error->message);
    return 0;
  }
  if (result == 0)
    result = time_round_trips(bench, table, rows[index], exchange_ping, agent.client, error);
  return result < 0
             ? result
             : time_pipeline(bench, table, rows[index], agent.client, agent.process.pid, error);
}

static int run(struct bench *bench, struct error *error) {
  struct bench_table *table = bench_table(bench, "requests", "Requests");
  bench_note(table,
             "The echo is a process that blocks in read and write: the floor for any agent. "
             "Pipelined requests go %u at a time, and the agent's CPU is from those.",
             LIMIT_SESSION_CALLS);
  return bench_rounds(bench, ARRAY_SIZE(rows), run_case, table, error);
}

const struct bench_suite requests_suite = {
    "requests", "the round trip of a request, and pipelined requests per second", run};
