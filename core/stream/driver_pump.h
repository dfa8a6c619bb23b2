// Moves a driver's buffer to a client: driver -> source -> FIFO -> stream.
//
// The FIFO has a byte limit. While it is full the source is not read, so the pressure reaches the
// driver; a one-shot capture ends there instead, and sends nothing before. Stopping is a drain:
// the helper stops the driver, the source is read to its end, the helper cleans up and is reaped,
// and only then does the stream end, with sonde_DriverTotals.
#pragma once

#include "sonde/backend.h"
#include "stream/driver_helper.h"

struct driver_pump;

enum driver_read {
  DRIVER_READ_MORE, // call again
  DRIVER_READ_IDLE, // the source will wake the pump; the flush interval does too
  DRIVER_READ_END,
};

enum {
  // The most that one read may add, apart from the few bytes that frame each record.
  DRIVER_READ_BYTES = 64 * KIB
};

// Each function gets the source's context. Failures are negative errno values.
struct driver_source {
  const char *helper_name;
  // Calls driver_pump_spawn, or returns -EAGAIN to be called again in a later turn.
  int (*prepare)(void *context, struct driver_pump *pump, struct error *error);
  // Takes over a descriptor from the helper, even if it fails.
  int (*adopt)(void *context, int fd, const void *description, struct error *error);
  // Does one bounded, non-blocking step. Once `is_stopped`, the driver produces no more.
  // NULL for a query, whose helper sends the whole answer.
  int (*read)(void *context, bool is_stopped, struct error *error);
  // Closes the descriptors and frees the context. Runs exactly once.
  void (*release)(void *context);
  // May be NULL. A helper, with a request of one byte, that undoes what a killed one has left.
  const char *sweeper_name;
};

// Completes the call and releases the source, whatever happens.
void driver_pump_start(const struct sonde_host *host, struct sonde_call *call,
                       const sonde_DriverOptions *options, const struct driver_source *source,
                       void *context);

// For the source. None of these calls back into it before returning.
int driver_pump_spawn(struct driver_pump *pump, const void *request, size_t size, int fd,
                      struct error *error);
// What the memory budget leaves for the driver, beside the FIFO at the least that it may be.
uint64_t driver_pump_room(const struct driver_pump *pump);
// Reserves the FIFO, and what the driver and the helper will hold, in place of any earlier claim.
// A FIFO of the default size shrinks to fit.
int driver_pump_admit(struct driver_pump *pump, uint64_t driver_bytes, struct error *error);
void driver_pump_put(struct driver_pump *pump, unsigned type, const void *payload, size_t size);
void driver_pump_wake(struct driver_pump *pump);
void driver_pump_stop(struct driver_pump *pump, const char *reason);
uint64_t driver_pump_flush_interval_ns(const struct driver_pump *pump);
