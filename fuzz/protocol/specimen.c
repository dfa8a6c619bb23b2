#include "fuzz/protocol/specimen.h"

#include "fuzz/protocol/kernel/kernel.h"
#include "proto/debug.pb.h"
#include "proto/jit.pb.h"
#include "session/registry.h"
#include "session/session.h"

__typeof__(close) fake_close;

static const struct sonde_host *host;

// One that is larger than its array cannot be encoded.
static const sonde_DebugValue *value_of_size(uint64_t size) {
  static sonde_DebugValue value;
  value.value.size = (pb_size_t)size;
  return &value;
}

static void echo(struct sonde_call *call, const void *request) {
  int fd = host->take_fd(call);
  if (fd >= 0)
    fake_close(fd);
  host->reply(call, value_of_size(((const sonde_JitRange *)request)->size));
}

// `address` is how many.
static void announce(struct sonde_call *call, const void *message) {
  const sonde_JitRange *request = message;
  for (uint64_t i = 0; i < request->address % 128; i++)
    host->send_event(host->call_session(call), &specimen_backend, 1, sonde_DebugValue_fields,
                     value_of_size(request->size));
  host->reply(call, NULL);
}

static void answered(void *call, int error, const uint8_t *body, size_t size UNUSED) {
  if (!call)
    return;
  if (!error) {
    host->reply(call, NULL);
    return;
  }
  host->send_event(host->call_session(call), &specimen_backend, 2, NULL, NULL);
  host->fail(call, error, "%s", (const char *)body);
}

// Completes when the client answers the last of `address` + 1 questions.
static void ask(struct sonde_call *call, const void *message) {
  const sonde_JitRange *request = message;
  int result = 0;
  for (uint64_t left = request->address % 128 + 1; left--;)
    result =
        host->call_client(host->call_session(call), &specimen_backend, 1, sonde_DebugValue_fields,
                          value_of_size(request->size), answered, left ? NULL : call);
  if (result < 0)
    host->fail(call, result, "cannot ask");
}

static void flood_end(void *call) {
  host->stream_end(call, NULL);
}

static void flood_write(void *call) {
  static const uint8_t zeros[LIMIT_SESSION_OUTPUT_BYTES];
  host->stream_write(call, zeros, MIN(host->stream_room(call), sizeof zeros));
}

static void flood_take(void *call, const uint8_t *data, size_t size) {
  if (data)
    host->stream_grant(call, size / 2);
}

static void flood(struct sonde_call *call, const void *request UNUSED) {
  host->observe(call, &(struct sonde_call_observer){flood_end, flood_write, flood_take}, call);
  REQUIRE(!host->stream_room(call), "a stream has room before its reply");
  host->reply(call, NULL);
  flood_write(call);
}

static int specimen_init(const struct sonde_host *given) {
  host = given;
  return 0;
}

static const struct sonde_method methods[] = {
    {"Echo", 1, SONDE_METHOD_DURING_SHUTDOWN, SONDE_RIGHT_STATUS, SONDE_REQUEST(sonde_JitRange),
     .reply_type = sonde_DebugValue_fields, .handle = echo},
    {"Announce", 2, 0, SONDE_RIGHT_TRACE, SONDE_REQUEST(sonde_JitRange), .handle = announce},
    {"Ask", 3, 0, SONDE_RIGHT_DEBUG, SONDE_REQUEST(sonde_JitRange), .handle = ask},
    {"Flood", 4, SONDE_METHOD_STREAM, SONDE_RIGHT_PROFILE, .handle = flood},
};

const struct sonde_backend specimen_backend = {SONDE_BACKEND_HEADER, "specimen", 1,
                                               SONDE_METHODS(methods), .init = specimen_init};

static int refuse_to_start(const struct sonde_host *given UNUSED) {
  return -ENODEV;
}

void specimen_register_flawed(uint8_t flaws) {
  struct sonde_method table[] = {methods[0], methods[1]};
  struct sonde_backend backend = {SONDE_BACKEND_HEADER, "flawed", 1, SONDE_METHODS(table)};
  struct registry registry = {.count = flaws & 0x01 ? LIMIT_SERVICES : 1};
  for (size_t i = 0; i < registry.count; i++)
    registry.backends[i] = &specimen_backend;
  backend.abi_version += flaws & 0x02;
  backend.name = flaws & 0x04 ? "" : flaws & 0x08 ? specimen_backend.name : backend.name;
  backend.init = flaws & 0x10 ? refuse_to_start : NULL;
  table[1].rights = flaws & 0x20 ? 0 : table[1].rights;
  table[1].id = flaws & 0x40 ? table[0].id : table[1].id;
  table[1].request_size = flaws & 0x80 ? 0 : table[1].request_size;
  struct error error;
  REQUIRE((registry_add(&registry, &backend, host, &error) == 0) == !flaws,
          "the registry misjudged a backend with the flaws %#x", flaws);
}
