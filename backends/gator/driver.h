// The gator helper, and with it all of the backend's system calls on the driver.
//
// The helper works the control files. The driver's buffer has no poll and ignores O_NONBLOCK, so a
// child of the helper relays it into a pipe, which is what the agent reads.
//
// 1. It checks `version`; one above 1000 is a development build.
// 2. It refuses if `enable` is not 0, and reads `cpu_cores` (0 means 1) and a positive
// `buffer_size`.
// 3. It sets `backtrace_depth`, opens `buffer`, sets `tick`, `response_type` and the 64-bit
//    `live_rate` in nanoseconds, writes 1 to `enable`, and reads the settings back.
// 4. It reads `buffer` at offset 0, `buffer_size` bytes at a time. Any error but EINTR is final.
// 5. To stop, it writes 0 to `enable`, if it wrote the 1 and the driver has not ended since, and
//    reads until the driver returns 0. The stream ends after the buffer is closed, so that another
//    capture can start at once.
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
