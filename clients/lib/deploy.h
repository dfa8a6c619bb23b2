// Turning a connection to a shell into one to an agent. The shell is sent deploy.sh, which runs
// the host's own sonded if there is one, and otherwise takes a static one from us:
//
//   host: machine Linux aarch64     client: SIZE SECRET
//   host: send                      client: the agent's bytes
//   host: progress, ..., ready      the wire protocol follows
//
// Each of the host's lines starts with "sonde-deploy", and any may be "failed REASON" instead.
// Neither side sends ahead, because a shell may read more than it uses.
#pragma once

#include "base/error.h"

// `host` is for messages. -ECONNRESET means that the shell has gone without a word.
int deploy_agent(int fd, const char *host, struct error *error);
