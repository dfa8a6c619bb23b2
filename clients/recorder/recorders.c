#include "recorder/recorders.h"

#include "base/array.h"
#include "base/text.h"
#include "proto/address.h"
#include "proto/record.h"
#include <errno.h>
#include <stdio.h>

// Limit: recorders that a client takes from an agent. Past it: the command fails.
#define LIMIT_LISTED_RECORDERS 1024U

struct listing {
  struct recorders *recorders;
  struct buffer pending;
};

void recorder_make_printable(sonde_Recorder *recorder) {
  sonde_Target *target = &recorder->settings.target;
  char *const texts[] = {recorder->settings.id, recorder->state_reason, recorder->storage_problem,
                         target->name,          target->cgroup,         target->unit,
                         target->cpus};
  for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
    text_make_printable(texts[i]);
}

static int read_recorder(void *context, uint64_t type, struct cursor payload) {
  struct recorders *recorders = context;
  if (type != sonde_RecorderRecord_RECORDER_RECORD_RECORDER)
    return 0;
  if (ARRAY_RESERVE(recorders->all, recorders->capacity, recorders->count + 1) < 0)
    return -ENOMEM;
  if (recorders->count == LIMIT_LISTED_RECORDERS ||
      !record_decode(payload, sonde_Recorder_fields, &recorders->all[recorders->count]))
    return -EPROTO;
  recorder_make_printable(&recorders->all[recorders->count++]);
  return 0;
}

static int list_received(void *context, const uint8_t *data, size_t size) {
  struct listing *listing = context;
  return record_feed(&listing->pending, data, size, read_recorder, listing->recorders);
}

int recorders_list(struct client *client, struct recorders *recorders, struct error *error) {
  struct listing listing = {recorders};
  struct client_call call = {"recorder", sonde_RecorderMethod_RECORDER_LIST,
                             .received = list_received, &listing};
  int result = client_call(client, &call);
  buffer_free(&listing.pending);
  *error = call.error;
  return result;
}

void recorders_free(struct recorders *recorders) {
  free(recorders->all);
}

const char *recorder_address(const char *address) {
  static char relayed[1024];
  struct address parsed;
  struct error ignored;
  if (!address)
    return "unix:" SYSTEM_SOCKET_PATH;
  if (address_parse(address, &parsed, &ignored) < 0 || parsed.kind != ADDRESS_SSH ||
      strchr(parsed.rest, '\'') || strlen(parsed.rest) > sizeof relayed / 2)
    return address;
  snprintf(relayed, sizeof relayed, "exec:exec ssh -T -- '%s' sonded --relay unix:%s", parsed.rest,
           SYSTEM_SOCKET_PATH);
  return relayed;
}
