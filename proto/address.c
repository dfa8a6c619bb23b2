#include "proto/address.h"

#include "base/file.h"
#include "base/text.h"
#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>

static int parse_tcp(struct address *address, struct error *error) {
  const char *host = address->rest, *colon = strrchr(host, ':');
  uint64_t port;
  if (!colon || text_to_u64(colon + 1, UINT16_MAX, &port) < 0 ||
      strlen(colon + 1) >= sizeof address->port)
    return ERROR(error, -EINVAL, "'%s' needs a port up to 65535, as in tcp:HOST:PORT",
                 address->text);
  size_t length = (size_t)(colon - host);
  if (length >= 2 && host[0] == '[' && colon[-1] == ']') {
    host++;
    length -= 2;
  } else if (memchr(host, ':', length)) {
    return ERROR(error, -EINVAL, "'%s': put an IPv6 address in brackets, as in tcp:[::1]:PORT",
                 address->text);
  }
  if (length >= sizeof address->host)
    return ERROR(error, -EINVAL, "the host name in '%s' is too long", address->text);
  text_copy(address->host, length + 1, host);
  TEXT_COPY(address->port, colon + 1);
  return 0;
}

int address_parse(const char *text, struct address *address, struct error *error) {
  static const char *const schemes[] = {[ADDRESS_UNIX] = "unix:",
                                        [ADDRESS_TCP] = "tcp:",
                                        [ADDRESS_SSH] = "ssh:",
                                        [ADDRESS_EXEC] = "exec:"};
  bool deploys = strncasecmp(text, DEPLOY_PREFIX, strlen(DEPLOY_PREFIX)) == 0;
  const char *scheme = deploys ? text + strlen(DEPLOY_PREFIX) : text;
  *address = (struct address){.deploys = deploys, .text = text};
  for (size_t kind = 0; kind < ARRAY_SIZE(schemes); kind++)
    if (strncasecmp(scheme, schemes[kind], strlen(schemes[kind])) == 0) {
      address->kind = (enum address_kind)kind;
      address->rest = scheme + strlen(schemes[kind]);
    }
  if (deploys && address->kind != ADDRESS_SSH && address->kind != ADDRESS_EXEC)
    return ERROR(error, -EINVAL,
                 "deploying needs a shell: use ssh:[USER@]HOST or exec:COMMAND, and not '%s'",
                 scheme);
  if (!address->rest || !address->rest[0])
    return ERROR(error, -EINVAL,
                 "'%s' is not an address; use unix:PATH, tcp:HOST:PORT, ssh:[USER@]HOST or "
                 "exec:COMMAND",
                 text);
  if (address->kind == ADDRESS_TCP)
    return parse_tcp(address, error);
  if (address->kind == ADDRESS_SSH && address->rest[0] == '-')
    return ERROR(error, -EINVAL, "'%s': a host name cannot begin with '-'", text);
  if (address->kind == ADDRESS_UNIX) {
    if (strlen(address->rest) >= sizeof address->unix_socket.sun_path)
      return ERROR(error, -EINVAL, "the path of a Unix socket can have at most %zu bytes: %s",
                   sizeof address->unix_socket.sun_path - 1, address->rest);
    address->unix_socket.sun_family = AF_UNIX;
    TEXT_COPY(address->unix_socket.sun_path, address->rest);
  }
  return 0;
}

int address_resolve(const struct address *address, bool to_listen, struct addrinfo **found,
                    struct error *error) {
  struct addrinfo hints = {.ai_socktype = SOCK_STREAM,
                           .ai_flags = AI_NUMERICSERV | (to_listen ? AI_PASSIVE : 0)};
  int result = getaddrinfo(address->host[0] ? address->host : NULL, address->port, &hints, found);
  if (result)
    return ERROR(error, -ENOENT, "cannot look up '%s': %s", address->host, gai_strerror(result));
  return 0;
}

void address_tune_tcp(int fd) {
  static const struct {
    int level, name, value;
  } options[] = {
      {IPPROTO_TCP, TCP_NODELAY, 1},   {SOL_SOCKET, SO_KEEPALIVE, 1},
      {IPPROTO_TCP, TCP_KEEPIDLE, 30}, {IPPROTO_TCP, TCP_KEEPINTVL, 10},
      {IPPROTO_TCP, TCP_KEEPCNT, 3},
  };
  for (size_t i = 0; i < ARRAY_SIZE(options); i++)
    setsockopt(fd, options[i].level, options[i].name, &options[i].value, sizeof(int));
}

int token_read(const char *path, char token[static LIMIT_TOKEN_BYTES + 1], struct error *error) {
  char text[4 * KIB];
  ssize_t length = file_read_text(text, sizeof text, "%s", path);
  if (length < 0)
    return ERROR(error, (int)length, "cannot read the token file %s: %s", path,
                 strerror((int)-length));
  if (strlen(text) != (size_t)length)
    return ERROR(
        error, -EINVAL,
        "the token file %s is not plain text, and may be UTF-16; save it as ASCII or UTF-8", path);
  if ((size_t)length == sizeof text - 1)
    return ERROR(error, -EFBIG, "the token file %s is too large; a token has at most %u bytes",
                 path, LIMIT_TOKEN_BYTES);
  const char *trimmed = text_trim(text);
  if (!trimmed[0])
    return ERROR(error, -EINVAL,
                 "the token file %s is empty; make one with: head -c 24 /dev/urandom | base64",
                 path);
  if (strpbrk(trimmed, "\r\n"))
    return ERROR(error, -EINVAL, "the token file %s has more than one line", path);
  if (strlen(trimmed) > LIMIT_TOKEN_BYTES)
    return ERROR(error, -EINVAL, "the token in %s is longer than %u bytes", path,
                 LIMIT_TOKEN_BYTES);
  text_copy(token, LIMIT_TOKEN_BYTES + 1, trimmed);
  return 0;
}
