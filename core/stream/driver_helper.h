// The child process that does whatever a driver can make wait, and its messages to and from the
// pump. The recorder's store is one too, with an exchange of its own after the request.
//
// A helper is the agent's own program run again under another name, so both sides agree on the
// layout of every structure. It sets the driver up, starts it, and stops it when told to. Once the
// agent closes its end, or dies, the helper puts the driver back as it was and exits.
#pragma once

#include "base/error.h"
#include "process/reaper.h"
#include "proto/driver.pb.h"
#include <errno.h>
#include <string.h>

enum helper_message {
  // To the helper:
  HELPER_REQUEST = 1, // the source's own structure, perhaps with a descriptor
  HELPER_STOP,
  // To the pump, in this order:
  HELPER_RECORDS,    // bytes for the client's stream
  HELPER_DESCRIPTOR, // one to read, with a structure of the source's own
  HELPER_STARTED,    // the call's reply
  HELPER_STOPPED,    // the driver will produce no more
  HELPER_TOTALS,     // sonde_DriverTotals, with what only the helper knows
  HELPER_FAILED,     // struct helper_failure, at any time
};

enum {
  HELPER_MESSAGE_BYTES = 64 * KIB,
  HELPER_SOCKET_FD = 3,
};

struct helper_failure {
  int code;
  struct error error;
};

struct helper_packet {
  enum helper_message type;
  int fd; // or -1; the receiver's to close
  size_t size;
  _Alignas(8) uint8_t bytes[HELPER_MESSAGE_BYTES];
};

struct helper_launch {
  const char *name;
  const void *request;
  size_t request_size;
  int fd; // passed with the request, or -1
  reaper_handler *exited;
  void *context;
};

// Returns our end of the new helper's socket, which never blocks, or a negative errno. `pid` may be
// NULL.
int helper_spawn(const struct helper_launch *launch, uint32_t *pid);

// These block if the socket does. `fd` may be -1.
int helper_send(int socket, enum helper_message type, const void *data, size_t size, int fd);
// Returns 1, 0 at the end, or a negative errno.
int helper_receive(int socket, struct helper_packet *packet);

// The rest runs in the helper.

// Returns 0 or a negative errno. `fd` is the request's descriptor, or -1.
typedef int helper_main(const void *request, int fd, sonde_DriverTotals *totals,
                        struct error *error);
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

// Sends any records that are waiting, then the message.
int helper_tell(enum helper_message type, const void *data, size_t size, int fd);
void helper_record(unsigned type, const void *payload, size_t size);
// Waits for the pump. True if it asks for a stop; false once it has no more use for the driver.
bool helper_wait_for_stop(void);

// The snapshot of names. A thread that has gone is left out.
void helper_name_thread(uint32_t tid);
void helper_name_all_threads(void);
