#include "bridges/http/listener.h"

#include "base/text.h"
#include "proto/address.h"
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

static bool ipv4_is_loopback(struct in_addr address) {
  return ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

bool host_is_loopback(const char *host) {
  struct in_addr address;
  return strcasecmp(host, "localhost") == 0 || strcasecmp(host, "localhost.") == 0 ||
         strcmp(host, "[::1]") == 0 ||
         (inet_pton(AF_INET, host, &address) == 1 && ipv4_is_loopback(address));
}

int listener_resolve(struct listener *listener, const char *text, struct error *error) {
  char whole[512];
  struct address address;
  snprintf(whole, sizeof whole, "tcp:%s%s", strchr(text, ':') ? "" : ":", text);
  if (address_parse(whole, &address, error) < 0)
    return ERROR(error, -EINVAL, "'%s' is not HOST:PORT, such as 127.0.0.1:7117 or [::1]:7117",
                 text);
  if (!address.host[0])
    TEXT_COPY(address.host, "127.0.0.1");
  struct addrinfo *all;
  int result = address_resolve(&address, true, &all, error);
  if (result < 0)
    return result;
  // The first of IPv4, which every client tries, or else the last.
  const struct addrinfo *chosen = all;
  while (chosen->ai_family != AF_INET && chosen->ai_next)
    chosen = chosen->ai_next;
  TEXT_COPY(listener->host, address.host);
  memcpy(&listener->address, chosen->ai_addr, chosen->ai_addrlen);
  listener->address_size = chosen->ai_addrlen;
  const void *found = chosen->ai_addr;
  listener->is_loopback =
      chosen->ai_family == AF_INET
          ? ipv4_is_loopback(((const struct sockaddr_in *)found)->sin_addr)
          : IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)found)->sin6_addr);
  freeaddrinfo(all);
  return 0;
}

static void describe(struct listener *listener) {
  char host[INET6_ADDRSTRLEN + 20] = "", port[8] = "";
  getnameinfo((struct sockaddr *)&listener->address, listener->address_size, host, sizeof host,
              port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
  snprintf(listener->bound, sizeof listener->bound, strchr(host, ':') ? "[%s]:%s" : "%s:%s", host,
           port);
}

int listener_open(struct listener *listener, struct error *error) {
  struct sockaddr *address = (struct sockaddr *)&listener->address;
  describe(listener);
  AUTO_CLOSE int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0 ||
      bind(fd, address, listener->address_size) < 0 || listen(fd, SOMAXCONN) < 0 ||
      getsockname(fd, address, &listener->address_size) < 0)
    return ERROR(error, -errno, "cannot listen on %s: %m", listener->bound);
  // Connections inherit the probes, so a client that vanishes also stops its capture.
  address_tune_tcp(fd);
  describe(listener);
  return fd_take(&fd);
}
