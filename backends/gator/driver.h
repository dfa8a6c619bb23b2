// The gator helper, and with it all of the backend's system calls on the driver.
//
// The helper works the control files. The driver's buffer has no poll and ignores O_NONBLOCK, so a
// child of the helper relays it into a pipe, which is what the agent reads.
#pragma once

#include "proto/gator.pb.h"

enum {
  // The pipe comes to the agent with a sonde_GatorStarted.
  GATOR_PIPE_BYTES = 1024 * 1024
};

// Its request is a sonde_GatorRequest with every default filled in. Referring to this links the
// helper into the program.
extern const char gator_helper_name[];

bool gator_driver_is_present(const char *root);
