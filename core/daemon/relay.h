// `sonded --relay`: joins the standard streams to an agent's Unix socket, so that ssh can reach a
// daemon. That admits the relay's user, or does not.
#pragma once

// Returns the exit status, once either side has closed.
int relay_run(const char *address);
