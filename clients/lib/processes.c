#include "lib/processes.h"

#include "base/text.h"
#include "proto/record.h"
#include <errno.h>

struct listing {
  process_handler *handle;
  void *context;
  struct buffer pending;
};

static int take_record(void *context, uint64_t type, struct cursor payload) {
  struct listing *listing = context;
  sonde_Process process;
  if (type != sonde_ProcessRecord_PROCESS_RECORD_PROCESS)
    return 0;
  if (!record_decode(payload, sonde_Process_fields, &process))
    return -EPROTO;
  text_make_printable(process.comm);
  text_make_printable(process.command);
  text_make_printable(process.state);
  text_make_printable(process.cgroup);
  return listing->handle(listing->context, &process);
}

static int received(void *context, const uint8_t *data, size_t size) {
  struct listing *listing = context;
  return record_feed(&listing->pending, data, size, take_record, listing);
}

int processes_list(struct client *client, process_handler *handle, void *context,
                   struct error *error) {
  struct listing listing = {handle, context};
  struct client_call call = {.service = "agent",
                             .method = sonde_AgentMethod_AGENT_LIST_PROCESSES,
                             .received = received,
                             .context = &listing};
  int result = client_call(client, &call);
  buffer_free(&listing.pending);
  *error = call.error;
  return result;
}
