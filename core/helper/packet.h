// Messages between the agent and a helper, over a SOCK_SEQPACKET socket. Both ends are the same
// program, so they agree on the layout of every structure.
#pragma once

#include "base/macros.h"

enum {
  HELPER_MESSAGE_BYTES = 64 * KIB,
  HELPER_MAX_FDS = 32,
};

struct helper_fds {
  size_t count;
  int all[HELPER_MAX_FDS]; // -1 for one that has been taken
};

// Takes over `fd`. If there is no room it is closed, and the result is -EMFILE.
int helper_fds_add(struct helper_fds *fds, int fd);
// Hands over one of them. -1 if there is none.
int helper_fds_take(struct helper_fds *fds, size_t index);
void helper_fds_close(struct helper_fds *fds);

struct helper_packet {
  uint32_t type;         // means what the two ends agree
  struct helper_fds fds; // the receiver's to close
  size_t size;
  _Alignas(8) uint8_t bytes[HELPER_MESSAGE_BYTES];
};

// These block if the socket does. The descriptors stay the sender's. `fd` may be -1.
int helper_send(int socket, uint32_t type, const void *data, size_t size, int fd);
int helper_send_fds(int socket, uint32_t type, const void *data, size_t size,
                    const struct helper_fds *fds);
// Returns 1, 0 at the end, or a negative errno. After -EMFILE the packet lacks only descriptors.
int helper_receive(int socket, struct helper_packet *packet);
