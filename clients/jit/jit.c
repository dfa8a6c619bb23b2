#include "base/file.h"
#include "base/text.h"
#include "jit/internal.h"
#include "proto/record.h"
#include <errno.h>

const char *sonde_jit_error(const struct sonde_jit *jit) {
  return jit->error.message;
}

const sonde_JitInfo *jit_info(const struct sonde_jit *jit) {
  return &jit->info;
}

bool jit_has_ended(const struct sonde_jit *jit) {
  return jit->open.is_done;
}

void jit_cancel(struct sonde_jit *jit) {
  client_cancel(jit->client, &jit->open);
}

static int record_received(void *context, uint64_t type, struct cursor payload) {
  struct sonde_jit *jit = context;
  const struct jit_options *options = &jit->options;
  if (jit->output_result < 0 ||
      (type != sonde_JitRecord_JIT_RECORD_STDOUT && type != sonde_JitRecord_JIT_RECORD_STDERR))
    return 0;
  int fd = type == sonde_JitRecord_JIT_RECORD_STDOUT ? STDOUT_FILENO : STDERR_FILENO;
  size_t size = cursor_left(&payload);
  jit->output_result = options->output ? options->output(options->context, fd, payload.at, size)
                                       : file_write_all(fd, payload.at, size);
  // The stream goes on being read, as the agent keeps the session until its end is taken.
  if (jit->output_result < 0)
    jit_cancel(jit);
  return 0;
}

static int stream_received(void *context, const uint8_t *data, size_t size) {
  struct sonde_jit *jit = context;
  return record_feed(&jit->pending, data, size, record_received, jit);
}

static void request_received(void *context, const char *service, const struct frame *frame) {
  struct sonde_jit *jit = context;
  sonde_JitAddress request, reply = {0};
  struct sonde_error error = {"this client does not compile lazily"};
  int result = -ENOSYS;
  if (jit->options.compile && service && strcmp(service, "jit") == 0 &&
      frame->method == sonde_JitClientMethod_JIT_CLIENT_REQUEST_COMPILE &&
      frame_decode(frame, sonde_JitAddress_fields, &request, NULL)) {
    error.message[0] = jit->error.message[0] = 0;
    result = jit->options.compile(jit->options.context, request.address, &reply.address, &error);
  }
  if (result < 0)
    client_refuse(jit->client, frame, result,
                  error.message[0] ? error.message : jit->error.message);
  else
    client_reply(jit->client, frame, sonde_JitAddress_fields, &reply);
}

// Reading the terminal from the background would stop this process.
static bool input_is_wanted(const struct sonde_jit *jit) {
  if (!jit->options.relays_input || jit->open.is_done || !jit->open.upload_room)
    return false;
  pid_t foreground = tcgetpgrp(STDIN_FILENO);
  return foreground < 0 || foreground == getpgrp();
}

void jit_poll(struct sonde_jit *jit, struct pollfd *other, int timeout_ms) {
  struct pollfd fds[] = {{input_is_wanted(jit) ? STDIN_FILENO : -1, POLLIN},
                         other ? *other : (struct pollfd){-1}};
  client_poll(jit->client, fds, ARRAY_SIZE(fds), timeout_ms);
  if (other)
    other->revents = fds[1].revents;
  // A compile that was served meanwhile may have taken the input.
  if (!fds[0].revents || !input_is_wanted(jit) || poll(fds, 1, 0) != 1)
    return;
  uint8_t bytes[16 * KIB];
  ssize_t got = read(STDIN_FILENO, bytes, MIN(sizeof bytes, jit->open.upload_room));
  if (got < 0 && (errno == EAGAIN || errno == EINTR))
    return;
  client_upload(jit->client, &jit->open, bytes, (size_t)MAX(got, 0));
  jit->options.relays_input = got > 0;
}

void jit_turn(struct sonde_jit *jit) {
  jit_poll(jit, NULL, 1000);
  if (jit->options.turn)
    jit->options.turn(jit->options.context);
  client_probe_silence(jit->client);
}

int jit_wait(struct sonde_jit *jit, struct client_call *call) {
  while (!call->is_done)
    jit_turn(jit);
  if (call->result < 0)
    jit->error = call->error;
  return call->result;
}

int jit_open(struct client *client, const struct jit_options *options, struct sonde_jit **opened,
             struct error *error) {
  struct sonde_jit *jit = calloc(1, sizeof *jit);
  if (!jit)
    return ERROR(error, -ENOMEM, "out of memory");
  sonde_JitOpen request = {options->deadline_ms, !options->output && isatty(STDOUT_FILENO)};
  jit->client = client;
  jit->options = *options;
  jit->open = (struct client_call){.service = "jit",
                                   .method = sonde_JitMethod_JIT_OPEN,
                                   .request_type = sonde_JitOpen_fields,
                                   .request = &request,
                                   .reply_type = sonde_JitInfo_fields,
                                   .reply = &jit->info,
                                   .end_type = sonde_JitEnd_fields,
                                   .end = &jit->end,
                                   .received = stream_received,
                                   .context = jit};
  client_start(client, &jit->open);
  jit->open.request = NULL;
  int result = client_wait_for_reply(client, &jit->open);
  if (result < 0) {
    *error = jit->open.error;
    free(jit);
    return result;
  }
  text_make_printable(jit->info.triple);
  if (!options->relays_input)
    client_upload(client, &jit->open, NULL, 0);
  client_on_request(client, request_received, jit);
  *opened = jit;
  return 0;
}

int jit_terminate_session(struct sonde_jit *jit, const sonde_JitEnd **end) {
  struct client_call call = {.service = "jit", .method = sonde_JitMethod_JIT_TERMINATE_SESSION};
  if (!jit->open.is_done) {
    client_start(jit->client, &call);
    // It is refused if the session has just ended by itself, or if the agent is shutting down.
    if (jit_wait(jit, &call) < 0)
      jit_cancel(jit);
  }
  int result = jit_wait(jit, &jit->open);
  text_make_printable(jit->end.message);
  *end = &jit->end;
  if (jit->output_result < 0)
    return ERROR(&jit->error, jit->output_result, "cannot write the code's output: %s",
                 strerror(-jit->output_result));
  return result;
}

void sonde_jit_close(struct sonde_jit *jit) {
  if (!jit)
    return;
  client_on_request(jit->client, NULL, NULL);
  // The connection can have another session only once this one's stream has ended.
  jit->output_result = -ECANCELED;
  if (!jit->open.is_done) {
    jit_cancel(jit);
    client_wait(jit->client, &jit->open);
  }
  buffer_free(&jit->pending);
  free(jit);
}
