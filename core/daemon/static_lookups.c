// Host and group names for the static agent. glibc's own functions load NSS modules, which work
// only with the very glibc that the program was linked with. The linker puts these in their place.
#include "base/text.h"
#include <arpa/inet.h>
#include <grp.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

int host_find(const char *host, const char *port, const struct addrinfo *hints,
              struct addrinfo **found) __asm__("__wrap_getaddrinfo");
void host_forget(struct addrinfo *found) __asm__("__wrap_freeaddrinfo");
const char *host_failure(int code) __asm__("__wrap_gai_strerror");
int host_describe(const struct sockaddr *address, socklen_t size, char *host, socklen_t host_size,
                  char *port, socklen_t port_size, int flags) __asm__("__wrap_getnameinfo");
struct group *group_find(const char *name) __asm__("__wrap_getgrnam");

struct answer {
  struct addrinfo entries[2];
  struct sockaddr_in ipv4;
  struct sockaddr_in6 ipv6;
};

// Such as ::1 or fe80::1%eth0.
static bool ipv6_parse(const char *text, struct sockaddr_in6 *address) {
  char copy[INET6_ADDRSTRLEN + IF_NAMESIZE + 1], *zone = copy;
  TEXT_COPY(copy, text);
  uint64_t number;
  if (inet_pton(AF_INET6, strsep(&zone, "%"), &address->sin6_addr) != 1)
    return false;
  if (zone)
    address->sin6_scope_id =
        text_to_u64(zone, UINT32_MAX, &number) == 0 ? (uint32_t)number : if_nametoindex(zone);
  return !zone || address->sin6_scope_id;
}

// The agent only listens, so no host means every address.
int host_find(const char *host, const char *port, const struct addrinfo *hints,
              struct addrinfo **found) {
  uint64_t number;
  if (text_to_u64(port, UINT16_MAX, &number) < 0)
    return EAI_SERVICE;
  struct sockaddr_in ipv4 = {AF_INET, htons((uint16_t)number)};
  struct sockaddr_in6 ipv6 = {AF_INET6, htons((uint16_t)number)};
  if (host && strcasecmp(host, "localhost") == 0)
    host = "127.0.0.1";
  bool has_ipv4 = !host || inet_pton(AF_INET, host, &ipv4.sin_addr) == 1;
  bool has_ipv6 = !host || ipv6_parse(host, &ipv6);
  if (!has_ipv4 && !has_ipv6)
    return EAI_NONAME;
  struct answer *answer = malloc(sizeof *answer);
  if (!answer)
    return EAI_MEMORY;
  *answer = (struct answer){.ipv4 = ipv4, .ipv6 = ipv6};
  struct addrinfo *entry = answer->entries;
  if (has_ipv4)
    *entry++ = (struct addrinfo){.ai_family = AF_INET,
                                 .ai_socktype = hints->ai_socktype,
                                 .ai_addrlen = sizeof ipv4,
                                 .ai_addr = (struct sockaddr *)&answer->ipv4,
                                 .ai_next = has_ipv6 ? &answer->entries[1] : NULL};
  if (has_ipv6)
    *entry = (struct addrinfo){.ai_family = AF_INET6,
                               .ai_socktype = hints->ai_socktype,
                               .ai_addrlen = sizeof ipv6,
                               .ai_addr = (struct sockaddr *)&answer->ipv6};
  *found = answer->entries;
  return 0;
}

void host_forget(struct addrinfo *found) {
  free(found);
}

const char *host_failure(int code) {
  return code == EAI_MEMORY
             ? "out of memory"
             : "a statically linked sonded knows only numeric addresses and localhost";
}

int host_describe(const struct sockaddr *address, socklen_t size UNUSED, char *host,
                  socklen_t host_size, char *port, socklen_t port_size, int flags UNUSED) {
  const struct sockaddr_in *ipv4 = (const void *)address;
  const struct sockaddr_in6 *ipv6 = (const void *)address;
  bool is_ipv4 = address->sa_family == AF_INET;
  if (!inet_ntop(address->sa_family, is_ipv4 ? (const void *)&ipv4->sin_addr : &ipv6->sin6_addr,
                 host, host_size))
    return EAI_FAMILY;
  snprintf(port, port_size, "%u", ntohs(is_ipv4 ? ipv4->sin_port : ipv6->sin6_port));
  return 0;
}

struct group *group_find(const char *name) {
  FILE *groups = fopen("/etc/group", "re");
  if (!groups)
    return NULL;
  struct group *group;
  do
    group = fgetgrent(groups);
  while (group && strcmp(group->gr_name, name) != 0);
  fclose(groups);
  return group;
}
