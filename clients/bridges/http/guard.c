#include "bridges/http/guard.h"

#include "base/text.h"
#include "bridges/http/listener.h"
#include "bridges/http/peer.h"
#include <errno.h>
#include <gnutls/gnutls.h>
#include <microhttpd.h>
#include <string.h>

static const char *header(struct MHD_Connection *connection, const char *name) {
  return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}

// The time taken depends on neither the token nor its length.
static bool is_token(const struct guard *guard, const char *given) {
  char padded[sizeof guard->token] = "";
  size_t length = strlen(given);
  while (length && given[length - 1] == ' ')
    length--;
  if (length >= sizeof padded)
    return false;
  memcpy(padded, given, length);
  return gnutls_memcmp(padded, guard->token, sizeof padded) == 0;
}

static bool has_token(const struct guard *guard, struct MHD_Connection *connection) {
  static const char scheme[] = "Bearer ";
  const char *value = header(connection, MHD_HTTP_HEADER_AUTHORIZATION);
  if (value && strncasecmp(value, scheme, strlen(scheme)) == 0) {
    value += strlen(scheme);
    return is_token(guard, value + strspn(value, " "));
  }
  // pprof sets no header of its user's choice, but does send the password of a URL.
  char *password = NULL, *user = MHD_basic_auth_get_username_password(connection, &password);
  bool matches = password && is_token(guard, password);
  MHD_free(user);
  MHD_free(password);
  return matches;
}

// Any port will do, as a tunnel may lead here.
static bool is_our_host(const struct guard *guard, const char *authority) {
  char host[300];
  TEXT_COPY(host, authority);
  char *colon = strrchr(host, ':');
  if (colon && !colon[1 + strspn(colon + 1, "0123456789")])
    *colon = 0;
  return host_is_loopback(host) || strcasecmp(host, guard->listen_host) == 0;
}

static bool url_is_at(const char *url, const char *authority) {
  const char *rest = strstr(url, "://");
  if (!rest || !authority)
    return false;
  rest += strlen("://");
  return strcspn(rest, "/") == strlen(authority) &&
         strncasecmp(rest, authority, strlen(authority)) == 0;
}

static bool is_from_another_site(struct MHD_Connection *connection, const char *authority) {
  const char *site = header(connection, "Sec-Fetch-Site");
  if (site)
    return strcmp(site, "none") != 0 && strcmp(site, "same-origin") != 0;
  const char *origin = header(connection, MHD_HTTP_HEADER_ORIGIN),
             *referrer = header(connection, MHD_HTTP_HEADER_REFERER);
  return (origin && !url_is_at(origin, authority)) || (referrer && !url_is_at(referrer, authority));
}

static bool admits_user(const struct guard *guard, struct MHD_Connection *connection,
                        struct reply *refusal) {
  uid_t user;
  int result = peer_find_user(
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd, &user);
  if (result < 0) {
    reply_say(refusal, MHD_HTTP_FORBIDDEN,
              "the kernel does not say which user is asking (%s); start the server with "
              "--bearer-file",
              result == -ENOENT ? "it finds no such socket" : strerror(-result));
    return false;
  }
  bool is_known = user == 0 || user == geteuid();
  for (size_t i = 0; i < guard->user_count; i++)
    is_known |= user == guard->users[i];
  if (!is_known)
    reply_say(refusal, MHD_HTTP_FORBIDDEN,
              "this server answers only the user who started it, and root; for others, start it "
              "with --allow-user %u or with --bearer-file",
              user);
  return is_known;
}

bool guard_admits(const struct guard *guard, struct MHD_Connection *connection, bool is_public,
                  struct reply *refusal) {
  const char *authority = header(connection, MHD_HTTP_HEADER_HOST);
  if (guard->token[0]) {
    if (is_public || has_token(guard, connection))
      return true;
    reply_say(refusal, MHD_HTTP_UNAUTHORIZED,
              "the token is missing or wrong; send it as 'Authorization: Bearer TOKEN', or as the "
              "password of any user");
  } else if (authority && !is_our_host(guard, authority)) {
    reply_say(refusal, MHD_HTTP_FORBIDDEN,
              "a server with no token answers only to localhost and loopback addresses; to reach "
              "it by another name, start it with --bearer-file");
  } else if (!is_public && is_from_another_site(connection, authority)) {
    reply_say(refusal, MHD_HTTP_FORBIDDEN,
              "a server with no token takes no request from another site's page");
  } else {
    return is_public || admits_user(guard, connection, refusal);
  }
  return false;
}
