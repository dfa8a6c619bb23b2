#include "backends/recorder/store/server.h"

#include "backends/recorder/store/folder.h"
#include "base/clock.h"
#include "proto/frame.h"
#include "proto/profile.pb.h"
#include "proto/record.h"
#include <errno.h>
#include <signal.h>

struct exchange {
  struct store_request request;
  struct cursor payload;
  int given_fd;
  struct store_reply reply;
  struct buffer message;
  bool is_free; // of charge to a budget
};

static int serve_list(struct folder *folder, struct exchange *exchange) {
  uint64_t index = exchange->request.sequence;
  if (index >= ARRAY_SIZE(folder->recorders) || !folder->recorders[index].id[0])
    return -ENOENT;
  struct stored_recorder *recorder = &folder->recorders[index];
  sonde_StoredRecorder settings;
  segments_read_settings(recorder, &settings);
  memcpy(exchange->request.id, recorder->id, sizeof recorder->id);
  exchange->reply.error = recorder->finding;
  return message_append(&exchange->message, sonde_StoredRecorder_fields, &settings) ? 0 : -ENOMEM;
}

static int serve_names(struct folder *folder, struct exchange *exchange) {
  sonde_Module description = {0};
  if (exchange->request.verb == STORE_RECALL) {
    int fd = names_recall(&folder->names, &exchange->request, &description);
    if (description.path[0])
      message_append(&exchange->message, sonde_Module_fields, &description);
    return fd;
  }
  if (!record_decode(exchange->payload, sonde_Module_fields, &description))
    return -EINVAL;
  // It is kept once for each boot, and costs as much as minutes of recording.
  exchange->is_free = description.kind == sonde_ModuleKind_MODULE_KERNEL;
  return folder_keep(folder, &exchange->request, &description, exchange->given_fd);
}

// Returns 0, a descriptor or a negative errno.
static int serve(struct folder *folder, struct exchange *exchange) {
  const struct store_request *request = &exchange->request;
  enum folder_check check = request->verb == STORE_LAST_CHECK ? FOLDER_CHECK_THOROUGH
                            : request->verb == STORE_CHECK    ? FOLDER_CHECK_PERIODIC
                                                              : FOLDER_CHECK_QUICK;
  int result = folder_check(folder, check, &exchange->reply.error);
  if (result < 0 || check != FOLDER_CHECK_QUICK)
    return result;
  if (request->verb == STORE_LIST)
    return serve_list(folder, exchange);
  if (request->verb == STORE_KEEP || request->verb == STORE_RECALL)
    return serve_names(folder, exchange);
  struct stored_recorder *recorder = folder_recorder(
      folder, request->id, request->verb == STORE_SAVE_SETTINGS || request->verb == STORE_APPEND);
  if (!recorder)
    return -errno;
  switch (request->verb) {
  case STORE_SAVE_SETTINGS:
    return segments_save_settings(recorder, exchange->payload);
  case STORE_APPEND:
    return folder_append(folder, recorder, request, exchange->payload);
  case STORE_READ:
    return segments_read(recorder, request, &exchange->reply);
  default:
    folder_discard(folder, recorder);
    return 0;
  }
}

static int answer(struct folder *folder, struct helper_packet *packet) {
  static uint64_t answered_cpu_ns;
  struct exchange exchange = {.payload = cursor_make(packet->bytes, packet->size),
                              .given_fd = helper_fds_take(&packet->fds, 0)};
  if (!cursor_take(&exchange.payload, sizeof exchange.request))
    return -EPROTO;
  memcpy(&exchange.request, packet->bytes, sizeof exchange.request);
  buffer_append(&exchange.message, &exchange.reply, sizeof exchange.reply);
  int result = serve(folder, &exchange);
  AUTO_CLOSE int fd = result > 0 ? result : -1;
  fd_close(&exchange.given_fd);

  struct store_reply *reply = &exchange.reply;
  reply->result = MIN(result, 0);
  reply->generation = folder->generation;
  if (result < 0 && folder->recorders_fd >= 0)
    error_format(&reply->error, "the state folder %s: %s", folder->path,
                 result == -EFBIG ? "it is at its size limit" : strerror(-result));
  reply->summary = segments_summarize(folder_recorder(folder, exchange.request.id, false));
  uint64_t cpu_ns = clock_cpu_ns();
  reply->cpu_ns = exchange.is_free || !answered_cpu_ns ? 0 : cpu_ns - answered_cpu_ns;
  answered_cpu_ns = cpu_ns;
  AUTO_BUFFER struct buffer message = exchange.message;
  if (message.failed || !message.data)
    return -ENOMEM;
  memcpy(message.data, reply, sizeof *reply);
  return helper_send(HELPER_SOCKET_FD, STORE_PACKET_REPLY, message.data, message.size, fd);
}

static int serve_all(const struct store_settings *settings, struct error *error) {
  static struct folder folder;
  struct helper_packet packet;
  signal(SIGXFSZ, SIG_IGN);
  int result = folder_open(&folder, settings, error);
  if (result < 0)
    return result;
  result = helper_send(HELPER_SOCKET_FD, STORE_PACKET_REPLY,
                       &(struct store_reply){.generation = folder.generation},
                       sizeof(struct store_reply), -1);
  while (result == 0 && (result = helper_receive(HELPER_SOCKET_FD, &packet)) > 0)
    result = answer(&folder, &packet);
  return result < 0
             ? ERROR(error, result, "the state folder's helper failed: %s", strerror(-result))
             : 0;
}

int store_serve(const void *settings, int fd UNUSED) {
  helper_outlive_agent();
  struct error error;
  int result = serve_all(settings, &error);
  if (result < 0)
    helper_send(HELPER_SOCKET_FD, STORE_PACKET_FAILURE, &error, sizeof error, -1);
  return result;
}
