// Who is at the other end of a TCP connection within this machine. Only the kernel's word counts.
#pragma once

#include <sys/types.h>

// Returns 0, -ENOENT if no process here holds the other end, or another negative errno.
int peer_find_user(int fd, uid_t *user);
