// The processes on the agent's machine.
#pragma once

#include "lib/client.h"
#include "proto/agent.pb.h"

// Its texts are safe to print. Returns 0, or a negative errno that ends the listing.
typedef int process_handler(void *context, const sonde_Process *process);

int processes_list(struct client *client, process_handler *handle, void *context,
                   struct error *error);
