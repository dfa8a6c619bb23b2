// The TARGET of the commands that stop processes: which ones it means.
#pragma once

#include "lib/client.h"
#include "run/arguments.h"

#define CHOICE_HELP                                                                                \
  "TARGET is one of these.\n"                                                                      \
  "  -p, --pid PID        a running process\n"                                                     \
  "  -t, --tid TID        the process of this thread\n"                                            \
  "      --name COMM      the process that has this name now\n"

// After the options. `command` is what follows them, and may be empty.
int choice_check(const sonde_Target *target, char *const *command, struct error *error);
// Turns a name or thread ids into `pids`, in which a thread's id may stand for its process.
int choice_resolve(struct client *client, sonde_Target *target, struct error *error);
