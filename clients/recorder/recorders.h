// Finding recorders: the agent that has them, and which it has.
#pragma once

#include "lib/client.h"
#include "proto/recorder.pb.h"

struct recorders {
  sonde_Recorder *all;
  size_t count, capacity;
};

// `recorders` starts zeroed, and must be freed whatever the result.
int recorders_list(struct client *client, struct recorders *recorders, struct error *error);
void recorders_free(struct recorders *recorders);
// For one from any other reply.
void recorder_make_printable(sonde_Recorder *recorder);

// The agent that has recorders: the system service, here for NULL or on the host of an ssh address.
// Any other address stands as it is. The result lasts until the next call.
const char *recorder_address(const char *address);
