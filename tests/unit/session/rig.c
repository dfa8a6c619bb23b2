#include "tests/unit/session/rig.h"

#include "base/list.h"
#include "base/log.h"
#include "proto/session.pb.h"
#include <errno.h>

#define REQUIRE(condition) ((condition) ? (void)0 : abort())

struct rig_counters rig;
struct registry rig_registry;

struct waiter {
  struct list link;
  struct sonde_call *call;
  bool is_stream, was_cancelled;
  size_t ungranted;
};

static struct sonde_host host;
static const struct sonde_backend backend;
static struct list waiters = LIST_INITIALIZER(waiters);

static void waiter_finish(struct waiter *waiter) {
  if (waiter->is_stream)
    host.stream_end(waiter->call, NULL);
  else if (waiter->was_cancelled)
    host.fail(waiter->call, -ECANCELED, "cancelled");
  else
    host.reply(waiter->call, NULL);
  list_remove(&waiter->link);
  free(waiter);
}

static void finish_when_cancelled(void *context) {
  ((struct waiter *)context)->was_cancelled = true;
  waiter_finish(context);
}

// As a capture does, this outlives its cancellation, and perhaps its session.
static void drain_when_cancelled(void *context) {
  struct waiter *waiter = context;
  REQUIRE(!waiter->was_cancelled);
  waiter->was_cancelled = true;
}

static void source_writable(void *context) {
  static const uint8_t bytes[100 * KIB];
  struct waiter *waiter = context;
  for (size_t room; !waiter->was_cancelled && (room = host.stream_room(waiter->call));)
    host.stream_write(waiter->call, bytes, MIN(room, sizeof bytes));
}

static void sink_received(void *context, const uint8_t *data, size_t size) {
  struct waiter *waiter = context;
  waiter->ungranted += size;
  rig.uploaded_bytes += size;
  REQUIRE(waiter->ungranted <= STREAM_WINDOW_BYTES);
  if (!data)
    waiter_finish(waiter);
}

static struct waiter *waiter_new(struct sonde_call *call, bool is_stream,
                                 struct sonde_call_observer observer) {
  struct waiter *waiter = calloc(1, sizeof *waiter);
  REQUIRE(waiter);
  waiter->call = call;
  waiter->is_stream = is_stream;
  list_append(&waiters, &waiter->link);
  host.observe(call, &observer, waiter);
  if (is_stream)
    host.reply(call, NULL);
  return waiter;
}

bool rig_complete(void) {
  if (list_is_empty(&waiters))
    return false;
  struct waiter *waiter = CONTAINER_OF(waiters.next, struct waiter, link);
  if (waiter->ungranted) {
    host.stream_grant(waiter->call, waiter->ungranted);
    waiter->ungranted = 0;
  } else {
    waiter_finish(waiter);
  }
  return true;
}

static void echo(struct sonde_call *call, const void *request) {
  host.reply(call, request);
}

static void later(struct sonde_call *call, const void *request UNUSED) {
  waiter_new(call, false, (struct sonde_call_observer){finish_when_cancelled});
}

static void source(struct sonde_call *call, const void *request UNUSED) {
  source_writable(
      waiter_new(call, true, (struct sonde_call_observer){drain_when_cancelled, source_writable}));
}

static void sink(struct sonde_call *call, const void *request UNUSED) {
  waiter_new(call, true, (struct sonde_call_observer){finish_when_cancelled, NULL, sink_received});
}

static void answered(void *context, int error, const uint8_t *body, size_t size) {
  sonde_Failure answer;
  if (error)
    host.fail(context, error, "%s", (const char *)body);
  else if (message_decode(body, size, sonde_Failure_fields, &answer))
    host.reply(context, &answer);
  else
    host.fail(context, -EINVAL, "malformed answer");
}

static void ask(struct sonde_call *call, const void *request UNUSED) {
  int result = host.call_client(host.call_session(call), &backend, 7, NULL, NULL, answered, call);
  if (result < 0)
    host.fail(call, result, "cannot ask");
}

static void notify(struct sonde_call *call, const void *request UNUSED) {
  struct sonde_session *session = host.call_session(call);
  void **slot = host.session_slot(session, &backend);
  if (!*slot)
    *slot = malloc(1);
  host.send_event(session, &backend, 9, sonde_Failure_fields, &(sonde_Failure){"news"});
  host.reply(call, NULL);
}

static void secret(struct sonde_call *call, const void *request UNUSED) {
  REQUIRE(host.session_rights(host.call_session(call)) & SONDE_RIGHT_DEBUG);
  rig.secrets++;
  host.reply(call, NULL);
}

static void close_fd(int fd UNUSED) {
  REQUIRE(rig.open_fds-- > 0);
}

static void take_fd(struct sonde_call *call, const void *request UNUSED) {
  int fd = host.take_fd(call);
  if (fd < 0) {
    host.fail(call, fd, "no descriptor");
    return;
  }
  close_fd(fd);
  host.reply(call, NULL);
}

static void session_closed(struct sonde_session *session) {
  free(*host.session_slot(session, &backend));
  rig.closed_sessions++;
}

static void deinit(void) {
  rig.deinits++;
}

static const struct sonde_method methods[] = {
    {"Echo", RIG_ECHO, 0, SONDE_RIGHT_STATUS, SONDE_REQUEST(sonde_Failure),
     .reply_type = sonde_Failure_fields, .handle = echo},
    {"Later", RIG_LATER, 0, SONDE_RIGHT_STATUS, .handle = later},
    {"Source", RIG_SOURCE, SONDE_METHOD_STREAM, SONDE_RIGHT_STATUS, .handle = source},
    {"Sink", RIG_SINK, SONDE_METHOD_STREAM, SONDE_RIGHT_STATUS, .handle = sink},
    {"Ask", RIG_ASK, 0, SONDE_RIGHT_STATUS, .reply_type = sonde_Failure_fields, .handle = ask},
    {"Notify", RIG_NOTIFY, SONDE_METHOD_DURING_SHUTDOWN, SONDE_RIGHT_STATUS, .handle = notify},
    {"Secret", RIG_SECRET, 0, SONDE_RIGHT_DEBUG, .handle = secret},
    {"TakeFd", RIG_TAKE_FD, 0, SONDE_RIGHT_STATUS, .handle = take_fd},
};

static const struct sonde_backend backend = {
    SONDE_BACKEND_HEADER, .name = "rig", SONDE_METHODS(methods), .session_closed = session_closed,
    .deinit = deinit,
};

void rig_init(void) {
  rig = (struct rig_counters){0};
  rig_registry = (struct registry){0};
  log_set_level(LOG_LEVEL_ERROR);
  session_fill_host(&host);
  REQUIRE(registry_add(&rig_registry, &backend, &host, &(struct error){0}) == 0);
}

void rig_deinit(void) {
  while (rig_complete())
    continue;
  REQUIRE(rig_registry.counters.open_calls == 0 && rig.open_fds == 0);
  registry_deinit(&rig_registry);
}

static void wake(void *context UNUSED) {
  rig.wakes++;
}

struct sonde_session *rig_session(uint32_t rights, const char *token) {
  struct sonde_session *session = session_new(
      &(struct session_options){&rig_registry, "rig", rights, token, wake, NULL, close_fd});
  REQUIRE(session);
  return session;
}

void rig_feed(struct sonde_session *session, const void *bytes, size_t size) {
  session_receive(session, bytes, size);
  while (session_step(session) == SESSION_STEPPED)
    continue;
}

void rig_send(struct sonde_session *session, struct frame frame) {
  AUTO_BUFFER struct buffer bytes = {0};
  frame_append(&bytes, frame);
  rig_feed(session, bytes.data, bytes.size);
}

void rig_hello(struct sonde_session *session, const char *token) {
  sonde_HelloRequest hello = {PROTOCOL_VERSION, PROTOCOL_VERSION, {(pb_size_t)strlen(token)}};
  memcpy(hello.token.bytes, token, hello.token.size);
  AUTO_BUFFER struct buffer bytes = {0};
  struct frame frame = {
      .kind = FRAME_REQUEST, .method = sonde_SessionMethod_SESSION_HELLO, .id = 1};
  frame_append_message(&bytes, frame, sonde_HelloRequest_fields, &hello);
  rig_feed(session, bytes.data, bytes.size);
}

void rig_pass_fd(struct sonde_session *session) {
  session_receive_fd(session, 1000 + rig.open_fds++);
}

void rig_take(struct sonde_session *session, struct buffer *out) {
  AUTO_BUFFER struct buffer taken = {0};
  session_take_output(session, &taken);
  buffer_append(out, taken.data, taken.size);
  rig_feed(session, NULL, 0);
}
