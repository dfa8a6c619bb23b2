// What a tracer looks up about a thread, besides its registers. Any of these may wait for the
// process's memory lock.
#pragma once

#include "base/macros.h"
#include <sys/types.h>

#define SIGNAL_BIT(signal) (UINT64_C(1) << ((signal)-1))

// Whether this process may trace the thread: 0 or a negative errno. Does nothing to it.
int tracee_check(uint32_t tid);
// 0 if it has none, or is gone.
uint32_t tracee_tracer(uint32_t tid);

// Returns how many bytes it got, up to the first absent page, or a negative errno.
ssize_t tracee_read_some(uint32_t tid, uint64_t address, void *out, size_t size);
// All of it, or false.
bool tracee_read(uint32_t tid, uint64_t address, void *out, size_t size);

struct signal_sets {
  uint64_t pending, handled; // the second leaves out those that are blocked
};

// If they cannot be read, every signal is handled.
struct signal_sets tracee_signals(uint32_t tid);

// What /proc calls the file, such as "pipe:[7]", cut to fit; "" if there is none. Asks nothing of
// its file system.
void tracee_file_name(uint32_t tid, uint64_t fd, char *name, size_t size);
bool tracee_file_blocks(uint32_t tid, uint64_t fd);
// Whether the process has a device open whose driver may end a call at any stop, as a GPU's does.
bool tracee_has_driver_open(uint32_t pid);
bool tracee_is_32_bit(uint32_t tid);
// An option of SOL_SOCKET. False if it cannot be had without a change to the socket.
bool tracee_socket_option(uint32_t pid, uint64_t fd, int option, void *value, size_t size);
