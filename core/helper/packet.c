#include "helper/packet.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

union descriptor_space {
  struct cmsghdr header;
  char bytes[CMSG_SPACE(HELPER_MAX_FDS * sizeof(int))];
};

int helper_fds_add(struct helper_fds *fds, int fd) {
  if (fds->count == HELPER_MAX_FDS) {
    close(fd);
    return -EMFILE;
  }
  fds->all[fds->count++] = fd;
  return 0;
}

int helper_fds_take(struct helper_fds *fds, size_t index) {
  return index < fds->count ? fd_take(&fds->all[index]) : -1;
}

void helper_fds_close(struct helper_fds *fds) {
  while (fds->count)
    fd_close(&fds->all[--fds->count]);
}

int helper_send_fds(int socket, uint32_t type, const void *data, size_t size,
                    const struct helper_fds *fds) {
  struct iovec parts[] = {{&type, sizeof type}, {(void *)data, size}};
  size_t fd_bytes = fds->count * sizeof(int);
  union descriptor_space space = {.bytes = {0}};
  space.header = (struct cmsghdr){.cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  space.header.cmsg_len = (socklen_t)CMSG_LEN(fd_bytes);
  memcpy(CMSG_DATA(&space.header), fds->all, fd_bytes);
  struct msghdr message = {.msg_iov = parts,
                           .msg_iovlen = ARRAY_SIZE(parts),
                           .msg_control = fd_bytes ? &space : NULL,
                           .msg_controllen = fd_bytes ? (socklen_t)CMSG_SPACE(fd_bytes) : 0};
  return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) < 0 ? -errno : 0;
}

int helper_send(int socket, uint32_t type, const void *data, size_t size, int fd) {
  return helper_send_fds(socket, type, data, size, &(struct helper_fds){fd >= 0, {fd}});
}

int helper_receive(int socket, struct helper_packet *packet) {
  struct iovec parts[] = {{&packet->type, sizeof packet->type},
                          {packet->bytes, sizeof packet->bytes}};
  union descriptor_space space = {.bytes = {0}};
  struct msghdr message = {.msg_iov = parts,
                           .msg_iovlen = ARRAY_SIZE(parts),
                           .msg_control = &space,
                           .msg_controllen = sizeof space};
  packet->fds.count = 0;
  ssize_t got;
  // A peer that left with a message unread is reported once, ahead of what it had sent.
  do
    got = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  while (got < 0 && (errno == EINTR || errno == ECONNRESET));
  if (got < (ssize_t)sizeof packet->type)
    return got < 0 ? -errno : 0;
  if (CMSG_FIRSTHDR(&message)) {
    packet->fds.count = (space.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
    memcpy(packet->fds.all, CMSG_DATA(&space.header), packet->fds.count * sizeof(int));
  }
  packet->size = (size_t)got - sizeof packet->type;
  return message.msg_flags & MSG_CTRUNC ? -EMFILE : 1;
}
