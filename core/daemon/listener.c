#include "daemon/listener.h"

#include "base/log.h"
#include "daemon/connection.h"
#include "loop/loop.h"
#include "loop/timer.h"
#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

enum {
  PAUSE_MS = 50,
  CLOSING_MS = 1, // for dropped connections to give their descriptors back
  BIND_ATTEMPTS = 20,
};

struct listener {
  const struct address *address;
  const struct agent_options *options;
  struct registry *registry;
  int fd;
  struct stat socket_file; // so that only our own is removed
  bool is_paused;
  struct loop_scope scope;
  struct loop_operation accept;
  struct loop_timer resume;
  // What `address` points to, for an inherited socket.
  struct address inherited;
  char inherited_text[sizeof "unix:" + sizeof(struct sockaddr_un)];
};

static uint64_t pause_count;

uint64_t listeners_pause_count(void) {
  return pause_count;
}

static void tcp_describe(int fd, bool is_peer, char *out, size_t out_size) {
  struct sockaddr_storage storage = {0};
  socklen_t size = sizeof storage;
  struct sockaddr *address = (struct sockaddr *)&storage;
  char host[INET6_ADDRSTRLEN + 20] = "?", port[8] = "?";
  if ((is_peer ? getpeername(fd, address, &size) : getsockname(fd, address, &size)) == 0)
    getnameinfo(address, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
  snprintf(out, out_size, storage.ss_family == AF_INET6 ? "tcp:[%s]:%s" : "tcp:%s:%s", host, port);
}

static bool peer_is_in_group(int fd, gid_t group) {
  socklen_t size = 0;
  getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &size);
  AUTO_FREE gid_t *groups = size ? malloc(size) : NULL;
  if (!groups || getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, groups, &size) < 0)
    return false;
  for (size_t i = 0; i < size / sizeof *groups; i++)
    if (groups[i] == group)
      return true;
  return false;
}

static bool unix_admit(const struct agent_options *options, int fd, char *peer, size_t peer_size) {
  struct ucred credentials = {.uid = (uid_t)-1, .gid = (gid_t)-1};
  socklen_t size = sizeof credentials;
  bool known = getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size) == 0;
  snprintf(peer, peer_size, "uid %u pid %d", credentials.uid, credentials.pid);
  return known && (credentials.uid == 0 || credentials.uid == geteuid() ||
                   (options->has_group &&
                    (credentials.gid == options->group || peer_is_in_group(fd, options->group))));
}

static void listener_admit(struct listener *listener, int fd) {
  char peer[96];
  struct connection_options connection = {fd, fd, listener->registry, peer,
                                          listener->options->rights};
  if (listener->address->kind == ADDRESS_TCP) {
    address_tune_tcp(fd);
    tcp_describe(fd, true, peer, sizeof peer);
    connection.is_tcp = true;
    connection.token = listener->options->token;
  } else if (!unix_admit(listener->options, fd, peer, sizeof peer)) {
    connection.rights = 0;
  }
  connection_open(&connection);
}

static void accept_completed(struct loop_operation *operation, int result);

static void listener_accept(struct loop_timer *timer) {
  struct listener *listener = CONTAINER_OF(timer, struct listener, resume);
  loop_accept(&listener->accept, &listener->scope, listener->fd, accept_completed);
}

static void accept_completed(struct loop_operation *operation, int result) {
  struct listener *listener = CONTAINER_OF(operation, struct listener, accept);
  if (result >= 0) {
    listener->is_paused = false;
    listener_admit(listener, result);
  }
  if (result >= 0 || result == -ECONNABORTED) {
    listener_accept(&listener->resume);
    return;
  }
  if (!listener->is_paused) {
    listener->is_paused = true;
    pause_count++;
    log_info("%s: accepting is paused: %s", listener->address->text, strerror(-result));
  }
  // Not the newest: one may be a real client whose hello is on its way.
  bool has_made_room = connections_evict_silent(PAUSE_MS);
  loop_timer_set_in_ms(&listener->resume, has_made_room ? CLOSING_MS : PAUSE_MS, listener_accept);
}

// A socket file outlives its agent. It is stale if nothing answers there.
static int unix_remove_stale(const struct address *address, struct error *error) {
  struct stat status;
  if (lstat(address->rest, &status) < 0)
    return 0;
  if (!S_ISSOCK(status.st_mode))
    return ERROR(error, -EEXIST, "%s exists and is not a socket; choose another path",
                 address->rest);
  AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (connect(fd, (const struct sockaddr *)&address->unix_socket, sizeof address->unix_socket) ==
          0 ||
      errno == EAGAIN || errno == EPROTOTYPE)
    return ERROR(error, -EADDRINUSE,
                 "%s is in use by a running program; stop it or choose another path",
                 address->rest);
  if (errno != ECONNREFUSED || unlink(address->rest) < 0)
    return ERROR(error, -errno, "cannot replace %s: %m", address->rest);
  return 0;
}

static int unix_bind(struct listener *listener, struct error *error) {
  const struct address *address = listener->address;
  int result = unix_remove_stale(address, error);
  if (result < 0)
    return result;
  listener->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  mode_t mask = umask(listener->options->has_group ? 0117 : 0177);
  result = bind(listener->fd, (const struct sockaddr *)&address->unix_socket,
                sizeof address->unix_socket);
  umask(mask);
  if (listener->fd < 0 || result < 0 || lstat(address->rest, &listener->socket_file) < 0)
    return ERROR(error, -errno, "cannot listen on %s: %m", address->text);
  if (listener->options->has_group &&
      lchown(address->rest, (uid_t)-1, listener->options->group) < 0)
    return ERROR(error, -errno, "cannot give %s to the group: %m", address->rest);
  return 0;
}

static bool is_loopback(const struct sockaddr *any) {
  if (any->sa_family == AF_INET)
    return ntohl(((const struct sockaddr_in *)(const void *)any)->sin_addr.s_addr) >> 24 == 127;
  const struct in6_addr *address = &((const struct sockaddr_in6 *)(const void *)any)->sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(address) ||
         (IN6_IS_ADDR_V4MAPPED(address) && address->s6_addr[12] == 127);
}

int listener_check_token(const char *text, const struct agent_options *options,
                         struct error *error) {
  if (options->token_file)
    return 0;
  return ERROR(error, -EINVAL,
               "%s needs --token-file FILE; make one with: "
               "(umask 077; head -c 24 /dev/urandom | base64 > FILE)",
               text);
}

int listener_check_plaintext(const struct sockaddr *address, const char *text,
                             const struct agent_options *options, struct error *error) {
  if (is_loopback(address) || options->allow_plaintext)
    return 0;
  return ERROR(error, -EACCES,
               "%s is reachable from other machines and is not encrypted; connect with "
               "`sonde -H ssh:HOST` instead, or accept that with --allow-plaintext",
               text);
}

static int tcp_bind_one(struct listener *listener, const struct addrinfo *found,
                        struct error *error) {
  int result =
      listener_check_plaintext(found->ai_addr, listener->address->text, listener->options, error);
  if (result < 0)
    return result;
  AUTO_CLOSE int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd >= 0) {
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (found->ai_family == AF_INET6)
      setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
  }
  if (fd < 0 || bind(fd, found->ai_addr, found->ai_addrlen) < 0)
    return ERROR(error, -errno, "cannot listen on %s: %m", listener->address->text);
  listener->fd = fd_take(&fd);
  return 0;
}

static int tcp_bind(struct listener *listener, struct error *error) {
  struct addrinfo *all;
  int result = address_resolve(listener->address, true, &all, error);
  if (result < 0)
    return result;
  // With no host, IPv6 goes first, because its wildcard takes both families.
  bool prefer_ipv6 = !listener->address->host[0];
  result = -EAFNOSUPPORT;
  for (int pass = prefer_ipv6 ? 0 : 1; pass < 2; pass++)
    for (const struct addrinfo *found = all; found; found = found->ai_next)
      if ((result == -EAFNOSUPPORT || result == -EADDRNOTAVAIL) &&
          (pass || found->ai_family == AF_INET6))
        result = tcp_bind_one(listener, found, error);
  freeaddrinfo(all);
  return result;
}

// The kernel takes a killed agent's ring apart in the background, and until then the ring keeps
// its sockets listening.
static int listener_bind(struct listener *listener, struct error *error) {
  for (int attempt = 1;; attempt++) {
    int result = (listener->address->kind == ADDRESS_TCP ? tcp_bind : unix_bind)(listener, error);
    if (result != -EADDRINUSE || attempt == BIND_ATTEMPTS)
      return result;
    usleep(PAUSE_MS * 1000);
  }
}

static int listener_listen(struct listener *listener, struct error *error) {
  int result = listener_bind(listener, error);
  if (result == 0 && listen(listener->fd, SOMAXCONN) < 0)
    return ERROR(error, -errno, "cannot listen on %s: %m", listener->address->text);
  return result;
}

// -1 if it cannot be read.
static int socket_option(int fd, int name) {
  int value;
  return getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value}) < 0 ? -1 : value;
}

static int listener_inherit(struct listener *listener, struct error *error) {
  union {
    struct sockaddr any;
    struct sockaddr_un local;
    struct sockaddr_storage room;
  } bound = {.room = {0}};
  int fd = listener->fd, family = socket_option(fd, SO_DOMAIN);
  if (socket_option(fd, SO_TYPE) != SOCK_STREAM || socket_option(fd, SO_ACCEPTCONN) != 1 ||
      (family != AF_UNIX && family != AF_INET && family != AF_INET6) ||
      getsockname(fd, &bound.any, &(socklen_t){sizeof bound}) < 0)
    return ERROR(error, -ENOTSOCK,
                 "inherited descriptor %d is not a listening Unix or TCP stream socket; use "
                 "ListenStream= with Accept=no",
                 fd);
  char *text = listener->inherited_text;
  listener->inherited =
      (struct address){.kind = family == AF_UNIX ? ADDRESS_UNIX : ADDRESS_TCP, .text = text};
  listener->address = &listener->inherited;
  if (family == AF_UNIX) {
    if (!bound.local.sun_path[0])
      bound.local.sun_path[0] = '@';
    snprintf(text, sizeof listener->inherited_text, "unix:%.*s", (int)sizeof bound.local.sun_path,
             bound.local.sun_path);
    return 0;
  }
  tcp_describe(fd, false, text, sizeof listener->inherited_text);
  int result = listener_check_token(text, listener->options, error);
  return result < 0 ? result : listener_check_plaintext(&bound.any, text, listener->options, error);
}

// `prepare` leaves a listening socket in the new copy of `model`.
static int listener_start(const struct listener *model,
                          int (*prepare)(struct listener *listener, struct error *error),
                          struct listener **opened, struct error *error) {
  struct listener *listener = malloc(sizeof *listener);
  if (!listener) {
    fd_close(&(int){model->fd});
    return ERROR(error, -ENOMEM, "out of memory");
  }
  *listener = *model;
  loop_scope_init(&listener->scope);
  int result = prepare(listener, error);
  if (result < 0) {
    listener_close(listener);
    return result;
  }
  const struct address *address = listener->address;
  char bound[96];
  if (address->kind == ADDRESS_TCP)
    tcp_describe(listener->fd, false, bound, sizeof bound);
  log_info("listening on %s", address->kind == ADDRESS_TCP ? bound : address->text);
  listener_accept(&listener->resume);
  *opened = listener;
  return 0;
}

int listener_open(const struct address *address, const struct agent_options *options,
                  struct registry *registry, struct listener **opened, struct error *error) {
  return listener_start(&(struct listener){address, options, registry, .fd = -1}, listener_listen,
                        opened, error);
}

int listener_adopt(int fd, const struct agent_options *options, struct registry *registry,
                   struct listener **opened, struct error *error) {
  return listener_start(&(struct listener){NULL, options, registry, fd}, listener_inherit, opened,
                        error);
}

bool listener_has_address(const struct listener *listener, const struct address *address) {
  return listener && strcmp(listener->address->text, address->text) == 0;
}

static void listener_closed(struct loop_scope *scope) {
  struct listener *listener = CONTAINER_OF(scope, struct listener, scope);
  fd_close(&listener->fd);
  free(listener);
}

void listener_close(struct listener *listener) {
  if (!listener)
    return;
  struct stat status;
  if (listener->socket_file.st_ino && lstat(listener->address->rest, &status) == 0 &&
      status.st_ino == listener->socket_file.st_ino &&
      status.st_dev == listener->socket_file.st_dev)
    unlink(listener->address->rest);
  loop_timer_stop(&listener->resume);
  loop_scope_close(&listener->scope, listener_closed);
}
