// What a JIT session's requests cost, beside LLVM's own executor. Every call runs getpid.
#include "base/clock.h"
#include "base/sibling.h"
#include "bench/suite.h"
#include "bridges/llvm/wire.h"
#include "jit/jit.h"
#include <errno.h>
#include <stdio.h>

enum {
  TRANSFER_BYTES = 8 * MIB,
  ALLOCATOR = 1,
};

static const struct bench_measure round_trip = {"round_trip_us", "round trip", BENCH_MICROSECONDS};
static const struct bench_measure cpu = {"cpu_us", "CPU, all processes", BENCH_MICROSECONDS};
static const struct bench_measure rate = {"mib_per_second", "rate", BENCH_MIB_PER_SECOND};

struct suite {
  struct bench_agent agent;
  struct bench_table *calls, *transfers;
};

struct peer {
  struct bench *bench;
  pid_t pids[4]; // that do the work; 0 for none
  uint64_t function;
  // Through libsonde.
  struct sonde_jit *jit;
  // Through LLVM's protocol.
  struct bench_process process;
  struct buffer input, request;
  size_t unconsumed;
  uint64_t run_as_main;
};

static void peer_free(struct peer *peer) {
  const sonde_JitEnd *end;
  if (peer->jit)
    jit_terminate_session(peer->jit, &end);
  sonde_jit_close(peer->jit);
  bench_process_free(&peer->process);
  buffer_free(&peer->input);
  buffer_free(&peer->request);
}

static uint64_t peer_cpu_ns(const struct peer *peer) {
  uint64_t sum = clock_cpu_ns();
  for (size_t i = 0; i < ARRAY_SIZE(peer->pids); i++)
    sum += peer->pids[i] ? bench_cpu_ns(peer->pids[i]) : 0;
  return sum;
}

static int time_calls(struct suite *suite, const char *row, struct peer *peer,
                      int (*call)(struct peer *peer, struct error *error), struct error *error) {
  uint64_t start_cpu_ns = peer_cpu_ns(peer), start_ns = clock_now_ns();
  double count = 0, elapsed_ns;
  do {
    int result = call(peer, error);
    if (result < 0)
      return result;
    count++;
    elapsed_ns = (double)(clock_now_ns() - start_ns);
  } while (elapsed_ns < peer->bench->seconds * 0.3e9);
  bench_record(suite->calls, row, &round_trip, elapsed_ns / 1e3 / count);
  bench_record(suite->calls, row, &cpu, (double)(peer_cpu_ns(peer) - start_cpu_ns) / 1e3 / count);
  return 0;
}

static int from_jit(const struct peer *peer, int result, struct error *error) {
  return result < 0 ? ERROR(error, result, "%s", sonde_jit_error(peer->jit)) : 0;
}

static int library_call(struct peer *peer, struct error *error) {
  int32_t pid;
  int result = from_jit(peer, sonde_jit_call_int_void(peer->jit, peer->function, &pid), error);
  return result == 0 && pid != peer->pids[1] ? ERROR(error, -EIO, "getpid gave %d", pid) : result;
}

static int time_transfers(struct suite *suite, struct sonde_jit *jit) {
  static uint8_t bytes[TRANSFER_BYTES];
  uint64_t address;
  int result = sonde_jit_create_allocator(jit, ALLOCATOR)
                   ?: sonde_jit_reserve_mem(jit, ALLOCATOR, sizeof bytes, 0, &address);
  // The first two only fault the pages in.
  for (int i = 0; result == 0 && i < 4; i++) {
    uint64_t start_ns = clock_now_ns();
    result = i % 2 ? sonde_jit_read_mem(jit, address, bytes, sizeof bytes)
                   : sonde_jit_write_mem(jit, address, bytes, sizeof bytes);
    if (result == 0 && i >= 2)
      bench_record(suite->transfers, i % 2 ? "ReadMem" : "WriteMem", &rate,
                   (double)TRANSFER_BYTES / MIB * 1e9 / (double)(clock_now_ns() - start_ns));
  }
  return result;
}

static int library_case(struct suite *suite, struct peer *peer, struct error *error) {
  int result = jit_open(suite->agent.client, &(struct jit_options){0}, &peer->jit, error);
  if (result < 0)
    return result;
  peer->pids[0] = suite->agent.process.pid;
  peer->pids[1] = (pid_t)jit_info(peer->jit)->pid;
  return from_jit(peer, sonde_jit_get_symbol_address(peer->jit, "getpid", &peer->function), error)
             ?: time_calls(suite, "libsonde", peer, library_call, error)
             ?: from_jit(peer, time_transfers(suite, peer->jit), error);
}

// The body is valid until the next message.
static int epc_receive(struct peer *peer, struct cursor *body, struct error *error) {
  buffer_consume(&peer->input, peer->unconsumed);
  struct epc_message message;
  ssize_t size;
  while (!(size = epc_message_parse(&peer->input, &message))) {
    int result = bench_wait_for_channel(peer->bench, &peer->process, error);
    if (result < 0)
      return result;
    if (epc_read_some(peer->process.channel_fd, &peer->input) <= 0)
      break;
  }
  if (size <= 0)
    return ERROR(error, -EPROTO, "the executor gave no answer");
  peer->unconsumed = (size_t)size;
  *body = message.body;
  return 0;
}

static int epc_ask(struct peer *peer, uint64_t function, struct cursor *body, struct error *error) {
  int result = epc_message_write(peer->process.channel_fd, EPC_CALL, 1, function, &peer->request);
  buffer_clear(&peer->request);
  return result < 0 ? ERROR(error, result, "the executor is gone") : epc_receive(peer, body, error);
}

// A name in the greeting is followed by its address.
static uint64_t epc_symbol(struct cursor setup, const char *name) {
  const uint8_t *found = memmem(setup.at, cursor_left(&setup), name, strlen(name));
  cursor_take(&setup, found ? (size_t)(found - setup.at) + strlen(name) : SIZE_MAX);
  return cursor_u64(&setup);
}

static int epc_find_getpid(struct peer *peer, struct error *error) {
  struct cursor body;
  int result = epc_receive(peer, &body, error);
  if (result < 0)
    return result;
  uint64_t manager = epc_symbol(body, EPC_DYLIB_MANAGER "Instance");
  uint64_t lookup = epc_symbol(body, EPC_DYLIB_MANAGER "lookup_wrapper");
  peer->run_as_main = epc_symbol(body, EPC_BOOTSTRAP "run_as_main_wrapper");
  buffer_append(&peer->request, (uint64_t[]){manager, 0, 0}, 24); // no path, and no mode
  if ((result = epc_ask(peer, epc_symbol(body, EPC_DYLIB_MANAGER "open_wrapper"), &body, error)) <
      0)
    return result;
  cursor_u8(&body);
  buffer_append(&peer->request, (uint64_t[]){manager, cursor_u64(&body), 1}, 24);
  sps_put_text(&peer->request, "getpid");
  buffer_append_byte(&peer->request, true);
  if ((result = epc_ask(peer, lookup, &body, error)) < 0)
    return result;
  bool is_found = cursor_u8(&body) && cursor_u64(&body) == 1;
  peer->function = cursor_u64(&body);
  return is_found ? 0 : ERROR(error, -ENOENT, "the executor did not find getpid");
}

static int epc_call(struct peer *peer, struct error *error) {
  struct cursor body;
  buffer_append(&peer->request, (uint64_t[]){peer->function, 0}, 16);
  int result = epc_ask(peer, peer->run_as_main, &body, error);
  if (result == 0 && !(peer->pids[1] = (pid_t)cursor_u64(&body)))
    return ERROR(error, -EIO, "getpid gave 0");
  return result;
}

static int bridge_case(struct suite *suite, struct peer *peer, struct error *error) {
  char host[sizeof suite->agent.address + 16], path[PATH_MAX];
  snprintf(host, sizeof host, "SONDE_HOST=%s", suite->agent.address);
  const char *program = sibling_or_name("sonde-epc", path);
  int result =
      bench_start(peer->bench, &peer->process,
                  BENCH_COMMAND("env", host, "SONDE_LLVM=19", program, "filedescs=0,1"), error);
  peer->pids[0] = suite->agent.process.pid;
  peer->pids[2] = peer->process.pid;
  return result ?: epc_find_getpid(peer, error) ?: epc_call(peer, error)
             ?: time_calls(suite, "sonde-epc", peer, epc_call, error);
}

// Only ever on descriptors: told to listen, it opens a port on every address.
static int llvm_case(struct suite *suite, struct peer *peer, unsigned version,
                     struct error *error) {
  char program[64], row[64];
  snprintf(program, sizeof program, "/usr/lib/llvm-%u/bin/llvm-jitlink-executor", version);
  snprintf(row, sizeof row, "llvm-jitlink-executor %u", version);
  if (access(program, X_OK) < 0) {
    bench_note(suite->calls, "LLVM %u is not installed.", version);
    return 0;
  }
  return bench_start(peer->bench, &peer->process, BENCH_COMMAND(program, "filedescs=0,1"), error)
             ?: epc_find_getpid(peer, error) ?: epc_call(peer, error)
             ?: time_calls(suite, row, peer, epc_call, error);
}

static int run_case(struct bench *bench, size_t index, void *context, struct error *error) {
  CLEANUP(peer_free) struct peer peer = {bench, .process.has_channel = true};
  if (index == 0)
    return library_case(context, &peer, error);
  if (index == 1)
    return bridge_case(context, &peer, error);
  return llvm_case(context, &peer, index == 2 ? 14 : 19, error);
}

static int run(struct bench *bench, struct error *error) {
  struct suite suite = {
      .calls = bench_table(bench, "calls", "One call of JIT code that returns at once"),
      .transfers = bench_table(bench, "transfers", "Moving 8 MiB through libsonde")};
  bench_note(suite.calls, "A call crosses two sockets with libsonde, three with sonde-epc, and one "
                          "with LLVM's executor, which is neither remote nor confined.");
  int result = bench_agent_start(bench, &suite.agent, NULL, error)
                   ?: bench_rounds(bench, 4, run_case, &suite, error);
  bench_agent_free(&suite.agent);
  return result;
}

const struct bench_suite jit_suite = {
    "jit", "calls and transfers in a JIT session, beside LLVM's executor", run};
