// The agent's side of a session, between a client and an executor that both do as the input says.
// The host and the system calls are stand-ins. A call that is completed twice, or never, shows as a
// fault of memory or fails an assertion.
#include "backends/jit/jit.h"
#include "backends/jit/session.h"
#include "base/cursor.h"
#include "base/log.h"
#include "fuzz/jit/parts.h"
#include "proto/frame.h"
#include <assert.h>
#include <errno.h>

enum {
  SLOTS = 8
};

struct sonde_call {
  struct sonde_call **slot;
  const struct sonde_method *method;
  struct sonde_call_observer observer;
  void *context;
  size_t room;
  bool is_streaming, is_cancelled, upload_ended;
};

struct sonde_job {
  struct sonde_job **slot;
  void (*run)(void *context);
  void *context;
  bool is_set;
};

static struct world {
  struct cursor input;
  bool is_closed; // the client is gone
  void *session;
  struct sonde_call *calls[SLOTS];
  struct sonde_job *jobs[SLOTS];
  sonde_reply_handler *compiled[SLOTS];
  void *compiles[SLOTS];
  reaper_handler *exited;
  void *executor;
} world;

static void call_end(struct sonde_call *call) {
  *call->slot = NULL;
  free(call);
}

static void reply(struct sonde_call *call, const void *message) {
  assert(!call->is_streaming);
  AUTO_BUFFER struct buffer bytes = {0};
  assert(!call->method->reply_type || message_append(&bytes, call->method->reply_type, message));
  call->is_streaming = true;
  if (!(call->method->flags & SONDE_METHOD_STREAM))
    call_end(call);
}

static void fail(struct sonde_call *call, int error, const char *format UNUSED, ...) {
  assert(error < 0);
  call_end(call);
}

static void observe(struct sonde_call *call, const struct sonde_call_observer *observer,
                    void *context) {
  call->observer = *observer;
  call->context = context;
}

static struct sonde_session *call_session(struct sonde_call *call UNUSED) {
  return NULL;
}

static size_t stream_room(const struct sonde_call *call) {
  return !call->is_streaming ? 0 : world.is_closed ? SIZE_MAX : call->room;
}

static void stream_write(struct sonde_call *call, const void *data UNUSED, size_t size) {
  assert(size <= stream_room(call));
  call->room -= MIN(size, call->room);
}

static void stream_end(struct sonde_call *call, const void *message) {
  AUTO_BUFFER struct buffer bytes = {0};
  assert(call->is_streaming &&
         (!message || message_append(&bytes, call->method->end_type, message)));
  call_end(call);
}

static void stream_grant(struct sonde_call *call, size_t size UNUSED) {
  assert(*call->slot == call);
}

static void **session_slot(struct sonde_session *session UNUSED,
                           const struct sonde_backend *backend UNUSED) {
  return &world.session;
}

static int call_client(struct sonde_session *session UNUSED,
                       const struct sonde_backend *backend UNUSED, uint16_t method UNUSED,
                       const pb_msgdesc_t *type UNUSED, const void *message UNUSED,
                       sonde_reply_handler *handler, void *context) {
  for (size_t i = 0; i < SLOTS && !world.is_closed; i++) {
    if (!world.compiled[i]) {
      world.compiled[i] = handler;
      world.compiles[i] = context;
      return 0;
    }
  }
  return -ENOSPC;
}

static struct sonde_job *job_new(void (*run)(void *context), void *context) {
  struct sonde_job **slot = world.jobs;
  while (*slot)
    slot++;
  if ((*slot = malloc(sizeof **slot)))
    **slot = (struct sonde_job){slot, run, context};
  return *slot;
}

static void job_free(struct sonde_job *job) {
  if (job)
    *job->slot = NULL;
  free(job);
}

static void job_at(struct sonde_job *job, uint64_t time_ns UNUSED) {
  job->is_set = true;
}

static int job_watch(struct sonde_job *job, int fd, uint32_t events UNUSED, bool repeat UNUSED) {
  assert(fd >= 0);
  job->is_set = true;
  return 0;
}

static void job_stop(struct sonde_job *job) {
  job->is_set = false;
}

int jit_system_start(struct executor *executor, reaper_handler *status_changed, void *context,
                     struct error *error UNUSED) {
  *executor = (struct executor){1, {0, 1, 2, CHANNEL_FD}};
  world.exited = status_changed;
  world.executor = context;
  return 0;
}

// A packet's header comes from few bytes, so that it is often nearly right.
ssize_t jit_system_read(int fd, void *out, size_t size) {
  uint8_t choice = cursor_u8(&world.input);
  if (fd < 0 || choice < 2)
    return fd < 0 ? -EBADF : choice ? 0 : -EAGAIN;
  struct channel_header header = {.kind = choice % 16, .error = choice > 0xf0 ? -choice : 0};
  header.id = header.size = cursor_u8(&world.input);
  struct cursor body = cursor_slice(&world.input, cursor_u8(&world.input));
  assert(size >= sizeof header + UINT8_MAX);
  memcpy(mempcpy(out, &header, sizeof header), body.at, cursor_left(&body));
  return (ssize_t)(sizeof header + cursor_left(&body));
}

ssize_t jit_system_write(int fd UNUSED, const void *data UNUSED, size_t size) {
  return size % 3 ? (ssize_t)(size + 1) / 2 : -EAGAIN;
}

ssize_t jit_system_send(const struct executor *executor, const struct channel_header *header UNUSED,
                        const void *body UNUSED, size_t size) {
  assert(size <= CHANNEL_BODY_BYTES);
  return executor->fds[CHANNEL_FD] < 0 ? -EBADF : 0;
}

void jit_system_close(int *fd) {
  *fd = -1;
}

void jit_system_signal(const struct executor *executor UNUSED, int signal UNUSED) {}

struct executor_usage jit_system_usage(const struct executor *executor UNUSED) {
  return (struct executor_usage){.threads = cursor_u8(&world.input)};
}

int jit_system_find(char *path UNUSED, struct error *error UNUSED) {
  return 0;
}

bool jit_system_has_seccomp(void) {
  return true;
}

bool jit_system_has_landlock(void) {
  return true;
}

static void request(struct sonde_call **slot) {
  const struct sonde_method *method =
      &jit_backend.methods[cursor_u8(&world.input) % jit_backend.method_count];
  struct cursor body = cursor_slice(&world.input, cursor_u8(&world.input) % 8);
  AUTO_FREE void *message = method->request_type ? calloc(1, method->request_size) : NULL;
  if (*slot ||
      (message && !message_decode(body.at, cursor_left(&body), method->request_type, message)) ||
      !(*slot = malloc(sizeof **slot)))
    return;
  **slot = (struct sonde_call){slot, method, .room = 16};
  method->handle(*slot, message);
}

static void cancel(struct sonde_call *call) {
  if (!call || call->is_cancelled || !call->observer.cancelled)
    return;
  call->is_cancelled = true;
  call->observer.cancelled(call->context);
}

static void grant(struct sonde_call *call, size_t size) {
  if (!call || !call->is_streaming || !call->observer.writable)
    return;
  call->room += size;
  call->observer.writable(call->context);
}

static void upload(struct sonde_call *call) {
  struct cursor bytes = cursor_slice(&world.input, cursor_u8(&world.input) % 8);
  if (!call || call->upload_ended || !call->observer.received)
    return;
  call->upload_ended = !cursor_left(&bytes);
  call->observer.received(call->context, cursor_left(&bytes) ? bytes.at : NULL,
                          cursor_left(&bytes));
}

static void answer(size_t index, int error) {
  sonde_reply_handler *handler = world.compiled[index];
  world.compiled[index] = NULL;
  if (handler)
    handler(world.compiles[index], error, (const uint8_t *)"\x08\x01", 2);
}

static void job_run(struct sonde_job *job) {
  if (!job || !job->is_set)
    return;
  job->is_set = false;
  job->run(job->context);
}

static void reap(int status) {
  reaper_handler *exited = world.exited;
  world.exited = NULL;
  if (exited)
    exited(world.executor, 1, status);
}

static void step(uint8_t choice) {
  size_t index = choice % SLOTS;
  switch (choice / SLOTS % 8) {
  case 0:
    request(&world.calls[index]);
    break;
  case 1:
    cancel(world.calls[index]);
    break;
  case 2:
    grant(world.calls[index], 100);
    break;
  case 3:
    upload(world.calls[index]);
    break;
  case 4:
    answer(index, choice & 0x80 ? -EIO : 0);
    break;
  case 5:
    reap(choice % 2 ? cursor_u8(&world.input) % 64 : choice << 8);
    break;
  default:
    job_run(world.jobs[index]);
  }
}

void run_relay(const uint8_t *data, size_t size) {
  static const struct sonde_host host = {.reply = reply,
                                         .fail = fail,
                                         .observe = observe,
                                         .call_session = call_session,
                                         .stream_room = stream_room,
                                         .stream_write = stream_write,
                                         .stream_end = stream_end,
                                         .stream_grant = stream_grant,
                                         .session_slot = session_slot,
                                         .call_client = call_client,
                                         .job_new = job_new,
                                         .job_free = job_free,
                                         .job_at = job_at,
                                         .job_watch = job_watch,
                                         .job_stop = job_stop};
  log_set_level(LOG_LEVEL_ERROR);
  jit_backend.init(&host);
  world = (struct world){cursor_make(data, size)};
  while (cursor_left(&world.input))
    step(cursor_u8(&world.input));

  world.is_closed = true;
  for (size_t i = 0; i < SLOTS; i++) {
    cancel(world.calls[i]);
    answer(i, -ECONNRESET);
  }
  reap(0);
  for (size_t i = 0; i < SLOTS; i++)
    grant(world.calls[i], 0);
  for (size_t i = 0; i < SLOTS; i++)
    assert(!world.calls[i] && !world.jobs[i] && !world.session);
}
