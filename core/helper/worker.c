#include "helper/worker.h"

#include "base/clock.h"
#include "helper/helper.h"

enum {
  PART_BYTES = HELPER_MESSAGE_BYTES - sizeof(struct worker_outcome)
};

uint64_t worker_procedure_offset(helper_procedure *procedure) {
  return (uintptr_t)procedure - (uintptr_t)worker_procedure_offset;
}

static int answer_send(struct helper_data *answer, int result) {
  static uint64_t answered_cpu_ns;
  struct buffer *bytes = &answer->bytes;
  if (!buffer_reserve(bytes, sizeof(struct worker_outcome))) {
    buffer_free(bytes);
    result = -ENOMEM;
  }
  for (; bytes->size > PART_BYTES; buffer_consume(bytes, PART_BYTES)) {
    int sent = helper_send(HELPER_SOCKET_FD, WORKER_PART, bytes->data, PART_BYTES, -1);
    if (sent < 0)
      return sent;
  }
  struct worker_outcome outcome = {result, clock_cpu_ns() - answered_cpu_ns};
  answered_cpu_ns += outcome.cpu_ns;
  buffer_append(bytes, &outcome, sizeof outcome);
  return bytes->failed ? -ENOMEM
                       : helper_send_fds(HELPER_SOCKET_FD, WORKER_ANSWER, bytes->data, bytes->size,
                                         &answer->fds);
}

static int call_serve(struct helper_packet *packet) {
  uint64_t offset;
  memcpy(&offset, packet->bytes, sizeof offset);
  helper_procedure *procedure = (helper_procedure *)((uintptr_t)worker_procedure_offset + offset);
  struct helper_data request = {.fds = packet->fds}, answer = {0};
  buffer_append(&request.bytes, packet->bytes + sizeof offset, packet->size - sizeof offset);
  if (request.fds.count)
    helper_receive(HELPER_SOCKET_FD, packet);
  int result = request.bytes.failed ? -ENOMEM : procedure(&request, &answer);
  // Before the answer, since a helper that has answered is taken to be free.
  helper_fds_close(&request.fds);
  result = answer_send(&answer, result);
  helper_fds_close(&answer.fds);
  buffer_free(&request.bytes);
  buffer_free(&answer.bytes);
  return result;
}

static int worker_serve(const void *request UNUSED, int fd UNUSED) {
  struct helper_packet packet;
  // A kernel without seccomp is no reason to leave the agent without answers.
  helper_confine();
  int result;
  while ((result = helper_receive(HELPER_SOCKET_FD, &packet)) > 0)
    if ((result = call_serve(&packet)) < 0)
      break;
  return result;
}

HELPER_DEFINE(WORKER_NAME, worker_serve, char)
