// The installed llvm-jitlink: finding it, knowing its version, and running it for `sonde jit run`.
#pragma once

#include "base/error.h"
#include <limits.h>
#include <sys/types.h>

// Names a socket on which sonde-epc is to pass the linker's descriptors, instead of serving them.
#define LINKER_HANDOVER_VARIABLE "SONDE_EPC_HANDOVER"

#define LINKER_VERSIONS "14, 19 or 22"

struct linker {
  char path[PATH_MAX];
  unsigned version;
  pid_t pid; // 0 unless it runs
  int in_fd, out_fd;
};

// The version that SONDE_LLVM gives, or else that of the program, whose path may be a link.
int linker_version(const char *program, unsigned *version, struct error *error);
// The one that SONDE_LLVM asks for, or else the newest that the bridge can serve.
int linker_find(struct linker *linker, struct error *error);
// Starts it on the objects, and takes the descriptors that it has for an executor. -ECHILD if it
// gave up first, having said why.
int linker_start(struct linker *linker, char *const *objects, size_t count, struct error *error);
// Kills it, or lets it finish its error message, and waits.
void linker_stop(struct linker *linker, bool at_once);

// For sonde-epc.
int linker_hand_over(int socket_fd, int in_fd, int out_fd);
