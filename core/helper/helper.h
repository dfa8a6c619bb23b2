// A helper: a child of the agent that does what could make the agent wait. It is the agent's own
// program run again under another name, so it needs no other file and starts with none of the
// agent's memory, locks or descriptors. All that it has is a socket to the agent.
//
// For one question with one answer, use call.h. A helper of its own is for work that has state or
// must be undone, such as a driver's.
#pragma once

#include "helper/packet.h"
#include "process/reaper.h"
#include <errno.h>
#include <string.h>

enum {
  HELPER_SOCKET_FD = 3, // in the helper
};

struct helper_launch {
  const char *name;
  const void *request;
  size_t request_size;
  int fd;                 // passed with the request, or -1
  reaper_handler *exited; // may be NULL
  void *context;
};

// Returns our end of the new helper's socket, which never blocks, or a negative errno. `pid` may be
// NULL. To abandon a helper, close the socket and give its pid to reaper_forget.
int helper_spawn(const struct helper_launch *launch, uint32_t *pid);

// The rest runs in the helper.

// `fd` is the request's descriptor, or -1. A negative result makes the helper exit with a failure.
typedef int helper_main(const void *request, int fd);
// Returns only if this process is not the helper of that name.
void helper_enter(const char *name, helper_main *run, size_t request_size, char **argv);

// Makes the program a helper when it is run as `name`. musl gives constructors no arguments, but
// the kernel puts each string right after the last, and something always follows the first.
#define HELPER_DEFINE(name, run, request_type)                                                     \
  _Static_assert(sizeof(request_type) <= HELPER_MESSAGE_BYTES, "the request must fit a message");  \
  __attribute__((constructor)) static void run##_enter(void) {                                     \
    char *argv[] = {program_invocation_name, strchr(program_invocation_name, 0) + 1, NULL};        \
    helper_enter(name, run, sizeof(request_type), argv);                                           \
  }

// A helper is killed when the agent dies. After this it stays to clean up, also when a service
// manager signals them both, and learns of the agent's end from its socket.
void helper_outlive_agent(void);
// Takes away the network and the running of programs, for good.
int helper_confine(void);
