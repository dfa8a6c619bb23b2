#include "bridges/http/peer.h"

#include "base/macros.h"
#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <string.h>

union endpoint {
  struct sockaddr any;
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
};

// Returns the port.
static in_port_t endpoint_split(const union endpoint *endpoint, void *address) {
  if (endpoint->any.sa_family == AF_INET) {
    memcpy(address, &endpoint->v4.sin_addr, sizeof endpoint->v4.sin_addr);
    return endpoint->v4.sin_port;
  }
  memcpy(address, &endpoint->v6.sin6_addr, sizeof endpoint->v6.sin6_addr);
  return endpoint->v6.sin6_port;
}

int peer_find_user(int fd, uid_t *user) {
  union endpoint own = {0}, peer = {0};
  if (getsockname(fd, &own.any, &(socklen_t){sizeof own}) < 0 ||
      getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) < 0)
    return errno == ENOTCONN ? -ENOENT : -errno;
  struct {
    struct nlmsghdr header;
    struct inet_diag_req_v2 body;
  } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST},
               {(uint8_t)own.any.sa_family, IPPROTO_TCP, .idiag_states = UINT32_MAX,
                .id.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
  struct inet_diag_sockid *id = &request.body.id;
  id->idiag_sport = endpoint_split(&peer, id->idiag_src);
  id->idiag_dport = endpoint_split(&own, id->idiag_dst);

  // The kernel answers before the send returns. What does not fit is of no interest.
  struct {
    struct nlmsghdr header;
    union {
      struct inet_diag_msg socket;
      struct nlmsgerr failure;
    };
  } answer = {0};
  AUTO_CLOSE int kernel = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  if (kernel < 0 || send(kernel, &request, sizeof request, 0) < 0 ||
      recv(kernel, &answer, sizeof answer, MSG_DONTWAIT) < 0)
    return -errno;
  if (answer.header.nlmsg_type == NLMSG_ERROR && answer.failure.error < 0)
    return answer.failure.error;
  // A socket that has been closed reads as root's, and has no inode. And where there is no such
  // connection, the kernel describes a listener on that port instead.
  if (answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY || !answer.socket.idiag_inode ||
      answer.socket.id.idiag_dport != id->idiag_dport)
    return -ENOENT;
  *user = answer.socket.idiag_uid;
  return 0;
}
