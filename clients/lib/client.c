#include "lib/client.h"

#include "base/clock.h"
#include "base/cursor.h"
#include "base/text.h"
#include "lib/transport.h"
#include <assert.h>
#include <errno.h>
#include <fcntl.h>

// Limit: a client's unsent output. Past it: it stops reading.
#define LIMIT_CLIENT_OUTPUT_BYTES (16 * MIB)

struct hook {
  client_handler *handle;
  void *context;
};

struct client {
  struct transport transport;
  sonde_HelloReply hello;
  struct buffer input, output;
  struct list calls;
  struct hook on_request;
  int passed_fds[LIMIT_PASSED_FDS]; // go with the next bytes sent
  size_t passed_fd_count;
  struct client_call ping;
  uint32_t next_id;
  uint64_t heard_ns, bytes_received;
  bool saw_shutdown;
  int lost; // 0 while connected
  struct error why_lost;
  const volatile sig_atomic_t *give_up;
};

static void call_finish(struct client_call *call, int result) {
  list_remove(&call->link);
  call->is_done = true;
  call->result = result;
}

static void client_lose(struct client *client, int error, const char *sentence) {
  if (client->lost)
    return;
  client->lost = error;
  TEXT_COPY(client->why_lost.message, sentence);
  LIST_FOR_EACH (link, &client->calls) {
    struct client_call *call = CONTAINER_OF(link, struct client_call, link);
    call->error = client->why_lost;
    call_finish(call, error);
  }
}

void client_give_up(struct client *client, const char *sentence) {
  client_lose(client, -ECONNRESET, sentence);
}

static struct client_call *call_find(struct client *client, uint32_t id) {
  LIST_FOR_EACH (link, &client->calls) {
    struct client_call *call = CONTAINER_OF(link, struct client_call, link);
    if (call->header.id == id)
      return call;
  }
  return NULL;
}

static int service_id(const struct client *client, const char *name) {
  for (size_t i = 0; name && i < client->hello.services_count; i++)
    if (strcmp(client->hello.services[i].name, name) == 0)
      return (uint16_t)client->hello.services[i].id;
  return name ? -1 : SESSION_SERVICE_ID;
}

static const char *service_name(const struct client *client, uint16_t id) {
  for (size_t i = 0; i < client->hello.services_count; i++)
    if (client->hello.services[i].id == id)
      return client->hello.services[i].name;
  return "";
}

static bool queue_fd(struct client *client, int fd) {
  int copy = client->passed_fd_count < LIMIT_PASSED_FDS ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : -1;
  if (copy >= 0)
    client->passed_fds[client->passed_fd_count++] = copy;
  return copy >= 0;
}

static void close_queued_fds(struct client *client, size_t kept) {
  while (client->passed_fd_count > kept)
    close(client->passed_fds[--client->passed_fd_count]);
}

static int queue_request(struct client *client, struct client_call *call) {
  size_t queued = client->passed_fd_count;
  struct frame frame = call->header;
  frame.flags = call->passed_fd ? FRAME_FLAG_FD : 0;
  if (call->passed_fd && !queue_fd(client, *call->passed_fd))
    return ERROR(&call->error, -EBADF, "the descriptor cannot be passed");
  if (frame_append_message(&client->output, frame, call->request_type, call->request))
    return 0;
  close_queued_fds(client, queued);
  return ERROR(&call->error, -EINVAL, "the request is too large to send");
}

void client_start(struct client *client, struct client_call *call) {
  int service = service_id(client, call->service);
  call->link = (struct list){0};
  call->has_replied = call->is_done = false;
  call->result = 0;
  call->unacknowledged = 0;
  call->upload_room = STREAM_WINDOW_BYTES;
  call->header = (struct frame){.kind = FRAME_REQUEST,
                                .service = (uint16_t)service,
                                .method = call->method,
                                .id = client->next_id};
  client->next_id += 2;
  if (client->lost)
    call_finish(call, ERROR(&call->error, client->lost, "%s", client->why_lost.message));
  else if (service < 0)
    call_finish(call, ERROR(&call->error, -ENOSYS,
                            "this agent (version %s) has no '%s' service; upgrade it",
                            client->hello.agent_version, call->service));
  else if ((call->result = queue_request(client, call)) < 0)
    call_finish(call, call->result);
  else
    list_append(&client->calls, &call->link);
}

static void call_send(struct client *client, const struct client_call *call, enum frame_kind kind,
                      const void *body, size_t size) {
  struct frame frame = call->header;
  frame.kind = (uint8_t)kind;
  frame.body = body;
  frame.size = (uint32_t)size;
  if (list_is_linked(&call->link))
    frame_append(&client->output, frame);
}

void client_cancel(struct client *client, struct client_call *call) {
  call_send(client, call, FRAME_CANCEL, NULL, 0);
}

void client_abandon(struct client *client, struct client_call *call) {
  if (!list_is_linked(&call->link))
    return;
  client_cancel(client, call);
  call_finish(call, ERROR(&call->error, -ECANCELED, "the call was abandoned"));
}

void client_upload(struct client *client, struct client_call *call, const void *data, size_t size) {
  assert(size <= call->upload_room && size <= LIMIT_FRAME_BODY_BYTES);
  call->upload_room -= size;
  call_send(client, call, size ? FRAME_DATA : FRAME_END, data, size);
}

static void call_receive_answer(struct client *client, struct client_call *call,
                                const struct frame *frame) {
  bool is_reply = frame->kind == FRAME_REPLY;
  const pb_msgdesc_t *type = is_reply ? call->reply_type : call->end_type;
  if (frame->status) {
    call_finish(call, frame_failure(frame, call->error.message, sizeof call->error.message));
  } else if (is_reply == call->has_replied ||
             (type && !frame_decode(frame, type, is_reply ? call->reply : call->end, NULL))) {
    client_lose(client, -EPROTO, "the agent sent a malformed answer");
  } else {
    call->has_replied = true;
    if (is_reply)
      call->is_stream = frame->flags & FRAME_FLAG_STREAM;
    if (!is_reply || !call->is_stream || !call->received)
      call_finish(call, 0);
  }
}

static void call_receive_data(struct client *client, struct client_call *call,
                              const struct frame *frame) {
  if (!call->has_replied) {
    client_lose(client, -EPROTO, "the agent sent data before its reply");
    return;
  }
  int result = call->received(call->context, frame->body, frame->size);
  if (result < 0) {
    client_cancel(client, call);
    call_finish(call,
                ERROR(&call->error, result, "cannot take the agent's data: %s", strerror(-result)));
    return;
  }
  call->unacknowledged += frame->size;
  if (call->unacknowledged >= STREAM_WINDOW_BYTES / 4) {
    frame_append_credit(&client->output, call->header, call->unacknowledged);
    call->unacknowledged = 0;
  }
}

void client_on_request(struct client *client, client_handler *handler, void *context) {
  client->on_request = (struct hook){handler, context};
}

static struct frame reply_header(const struct frame *request) {
  return (struct frame){.kind = FRAME_REPLY,
                        .service = request->service,
                        .method = request->method,
                        .id = request->id};
}

void client_refuse(struct client *client, const struct frame *request, int error,
                   const char *sentence) {
  frame_append_failure(&client->output, reply_header(request), error, sentence);
}

void client_reply(struct client *client, const struct frame *request, const pb_msgdesc_t *type,
                  const void *message) {
  if (!frame_append_message(&client->output, reply_header(request), type, message))
    client_refuse(client, request, -EIO, "the client's answer cannot be encoded");
}

// The handler may read further input, so it gets a copy.
static void hook_run(struct client *client, struct hook hook, struct frame frame) {
  AUTO_FREE uint8_t *body = malloc(frame.size + 1);
  if (!body) {
    client_give_up(client, "out of memory");
    return;
  }
  frame.body = memcpy(body, frame.body, frame.size);
  hook.handle(hook.context, service_name(client, frame.service), &frame);
}

static void client_receive(struct client *client, const struct frame *frame) {
  struct client_call *call = call_find(client, frame->id);
  struct cursor body = cursor_make(frame->body, frame->size);
  if (frame->kind == FRAME_END && !frame->id) {
    struct error last;
    int error = frame_failure(frame, last.message, sizeof last.message);
    client_lose(client, error, last.message);
  } else if (frame->kind == FRAME_EVENT) {
    client->saw_shutdown |= frame->service == SESSION_SERVICE_ID &&
                            frame->method == sonde_SessionEvent_SESSION_EVENT_SHUTDOWN;
  } else if (frame->kind == FRAME_REQUEST && client->on_request.handle) {
    hook_run(client, client->on_request, *frame);
  } else if (frame->kind == FRAME_REQUEST) {
    client_refuse(client, frame, -ENOSYS, "unimplemented in this client");
  } else if (call && (frame->kind == FRAME_REPLY || frame->kind == FRAME_END)) {
    call_receive_answer(client, call, frame);
  } else if (call && frame->kind == FRAME_DATA) {
    call_receive_data(client, call, frame);
  } else if (call && frame->kind == FRAME_CREDIT) {
    call->upload_room += cursor_u32(&body);
  }
}

static void client_read(struct client *client) {
  uint8_t *room = buffer_reserve(&client->input, 2 * LIMIT_FRAME_BODY_BYTES);
  ssize_t got =
      room ? recv(client->transport.fd, room, 2 * LIMIT_FRAME_BODY_BYTES, MSG_DONTWAIT) : 0;
  if (got <= 0) {
    if (got == 0 || (errno != EAGAIN && errno != EINTR))
      client_give_up(client, room ? "the connection to the agent was lost" : "out of memory");
    return;
  }
  client->input.size += (size_t)got;
  client->bytes_received += (uint64_t)got;
  client->heard_ns = clock_now_ns();
}

// Returns whether there was any.
static bool client_handle_input(struct client *client) {
  bool handled = false;
  for (; !client->lost; handled = true) {
    struct frame frame;
    int parsed =
        frame_parse(client->input.data, client->input.size, LIMIT_FRAME_BODY_BYTES, &frame);
    if (parsed < 0)
      client_lose(client, -EPROTO,
                  "the other side does not speak sonde's protocol; check the address, and that "
                  "no login script there prints anything");
    if (parsed <= 0)
      break;
    // Consumed first, as a handler may come back here. The bytes stay until the next read.
    buffer_consume(&client->input, FRAME_HEADER_BYTES + frame.size);
    client_receive(client, &frame);
    // A handler that waits, as for a pager, is not the agent's silence.
    client->heard_ns = clock_now_ns();
  }
  return handled;
}

static void client_write(struct client *client) {
  if (client->output.failed)
    client_give_up(client, "out of memory");
  if (!client->output.size || client->lost)
    return;
  struct iovec bytes = {client->output.data, client->output.size};
  struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1};
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof client->passed_fds)] = {0};
  size_t fd_bytes = client->passed_fd_count * sizeof(int);
  if (fd_bytes) {
    memcpy(control, &(struct cmsghdr){CMSG_LEN(fd_bytes), SOL_SOCKET, SCM_RIGHTS},
           sizeof(struct cmsghdr));
    memcpy(control + CMSG_LEN(0), client->passed_fds, fd_bytes);
    message.msg_control = control;
    message.msg_controllen = CMSG_SPACE(fd_bytes);
  }
  ssize_t put = sendmsg(client->transport.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (put < 0 && (errno == EAGAIN || errno == EINTR))
    return;
  // After a failure, reading will find the end, and the last status.
  buffer_consume(&client->output, put < 0 ? client->output.size : (size_t)put);
  close_queued_fds(client, 0);
}

void client_poll(struct client *client, struct pollfd *others, size_t other_count, int timeout_ms) {
  assert(other_count <= CLIENT_POLL_OTHERS);
  // Inside a handler, frames that came with its own may still be waiting.
  if (client_handle_input(client))
    timeout_ms = 0;
  client_write(client);
  // An agent that asks without reading our answers must not fill our memory.
  short events = (short)((client->output.size < LIMIT_CLIENT_OUTPUT_BYTES ? POLLIN : 0) |
                         (client->output.size ? POLLOUT : 0));
  struct pollfd all[1 + CLIENT_POLL_OTHERS] = {{client->lost ? -1 : client->transport.fd, events}};
  for (size_t i = 0; i < other_count; i++)
    all[1 + i] = (struct pollfd){others[i].fd, others[i].events};
  poll(all, 1 + other_count, timeout_ms);
  for (size_t i = 0; i < other_count; i++)
    others[i].revents = all[1 + i].revents;
  if (all[0].revents & ~POLLOUT)
    client_read(client);
  client_handle_input(client);
  client_write(client);
  if (client->give_up && *client->give_up)
    client_give_up(client, "interrupted while waiting for the agent");
}

uint64_t client_silence_ms(const struct client *client) {
  return (clock_now_ns() - client->heard_ns) / NS_PER_MS;
}

void client_probe_silence(struct client *client) {
  if (client_silence_ms(client) >= LIMIT_AGENT_SILENCE_MS / 4)
    client_call(client, &(struct client_call){.method = sonde_SessionMethod_SESSION_PING});
}

static int wait_for(struct client *client, struct client_call *call, const bool *condition) {
  // Before hello, a person may be typing a password for ssh or sudo.
  bool is_patient = client->transport.child && !client->hello.version;
  client->heard_ns = clock_now_ns();
  while (!*condition && !call->is_done) {
    client_poll(client, NULL, 0, 1000);
    if (client->hello.version && client_silence_ms(client) >= LIMIT_AGENT_SILENCE_MS / 4 &&
        !list_is_linked(&client->ping.link)) {
      client->ping.method = sonde_SessionMethod_SESSION_PING;
      client_start(client, &client->ping);
    }
    if (!is_patient && client_silence_ms(client) >= LIMIT_AGENT_SILENCE_MS)
      client_lose(client, -ETIMEDOUT, "the agent has stopped answering");
  }
  return call->result;
}

int client_wait_for_reply(struct client *client, struct client_call *call) {
  wait_for(client, call, &call->has_replied);
  return call->has_replied ? 0 : call->result;
}

int client_wait(struct client *client, struct client_call *call) {
  return wait_for(client, call, &call->is_done);
}

int client_call(struct client *client, struct client_call *call) {
  client_start(client, call);
  return client_wait(client, call);
}

static int client_open(struct client *client, const char *text, const char *token_file,
                       struct error *error) {
  struct address address;
  char token[LIMIT_TOKEN_BYTES + 1] = "";
  int result = text ? address_parse(text, &address, error) : 0;
  if (result == 0 && text && address.kind == ADDRESS_TCP && token_file)
    result = token_read(token_file, token, error);
  if (result < 0 ||
      (result = transport_open(text ? &address : NULL, &client->transport, error)) < 0)
    return result;

  sonde_HelloRequest request = {PROTOCOL_VERSION, PROTOCOL_VERSION, {(pb_size_t)strlen(token)}};
  memcpy(request.token.bytes, token, request.token.size);
  struct client_call hello = {.method = sonde_SessionMethod_SESSION_HELLO,
                              .request_type = sonde_HelloRequest_fields,
                              .request = &request,
                              .reply_type = sonde_HelloReply_fields,
                              .reply = &client->hello};
  result = client_call(client, &hello);
  *error = hello.error;
  if (result == -ECONNRESET && client->transport.child)
    transport_explain_silence(&client->transport, text ? &address : NULL, error);
  text_make_printable(client->hello.agent_version);
  text_make_printable(client->hello.architecture);
  for (size_t i = 0; result == 0 && i < client->hello.services_count; i++)
    text_make_printable(client->hello.services[i].name);
  return result;
}

int client_connect(const char *address, const char *token_file, struct client **connected,
                   struct error *error) {
  struct client *client = calloc(1, sizeof *client);
  if (!client)
    return ERROR(error, -ENOMEM, "out of memory");
  client->transport.fd = -1;
  client->next_id = 1;
  list_init(&client->calls);
  int result = client_open(client, address, token_file, error);
  if (result < 0)
    client_close(client);
  else
    *connected = client;
  return result;
}

void client_close(struct client *client) {
  if (!client)
    return;
  client_give_up(client, "the connection was closed");
  transport_close(&client->transport);
  close_queued_fds(client, 0);
  buffer_free(&client->input);
  buffer_free(&client->output);
  free(client);
}

const sonde_HelloReply *client_hello(const struct client *client) {
  return &client->hello;
}

bool client_is_private(const struct client *client) {
  return client->transport.is_private;
}

bool client_is_lost(const struct client *client) {
  return client->lost;
}

bool client_saw_shutdown(const struct client *client) {
  return client->saw_shutdown;
}

uint64_t client_bytes_received(const struct client *client) {
  return client->bytes_received;
}

void client_give_up_on(struct client *client, const volatile sig_atomic_t *flag) {
  client->give_up = flag;
}
