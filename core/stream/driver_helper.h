// The helper that does whatever a driver can make wait, and its messages to and from the pump. It
// sets the driver up, starts it, and stops it when told to. Once the agent closes its end, or dies,
// the helper puts the driver back as it was and exits.
#pragma once

#include "base/error.h"
#include "helper/helper.h"
#include "proto/driver.pb.h"

enum helper_message {
  // To the helper:
  HELPER_STOP = 1,
  // To the pump, in this order:
  HELPER_RECORDS,    // bytes for the client's stream
  HELPER_DESCRIPTOR, // one to read, with a structure of the source's own
  HELPER_STARTED,    // the call's reply
  HELPER_STOPPED,    // the driver will produce no more
  HELPER_TOTALS,     // sonde_DriverTotals, with what only the helper knows
  HELPER_FAILED,     // struct helper_failure, at any time
};

struct helper_failure {
  int code;
  struct error error;
};

// The rest runs in the helper.

// Returns 0 or a negative errno. `fd` is the request's descriptor, or -1.
typedef int driver_helper_main(const void *request, int fd, sonde_DriverTotals *totals,
                               struct error *error);
// Runs it, and tells the pump how it ended.
int driver_helper_run(driver_helper_main *run, const void *request, int fd);

#define DRIVER_HELPER_DEFINE(name, run, request_type)                                              \
  static int run##_main(const void *request, int fd) {                                             \
    return driver_helper_run(run, request, fd);                                                    \
  }                                                                                                \
  HELPER_DEFINE(name, run##_main, request_type)

// Sends any records that are waiting, then the message.
int helper_tell(enum helper_message type, const void *data, size_t size, int fd);
void helper_record(unsigned type, const void *payload, size_t size);
// Waits for the pump. True if it asks for a stop; false once it has no more use for the driver.
bool helper_wait_for_stop(void);

// The snapshot of names. A thread that has gone is left out.
void helper_name_thread(uint32_t tid);
void helper_name_all_threads(void);
