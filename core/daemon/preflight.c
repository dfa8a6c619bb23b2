#include "daemon/preflight.h"

#include "daemon/listener.h"
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>

void preflight_check(struct agent_options *options, struct problems *problems) {
  struct error error;
  if (options->token_file && token_read(options->token_file, options->token, &error) < 0)
    problems_add(problems, options->lines.token_file, "%s", error.message);
  struct stat status;
  const char *folder = options->state_folder;
  if (folder && stat(folder, &status) == 0 && !S_ISDIR(status.st_mode))
    problems_add(problems, options->lines.state_folder, "the state folder %s is not a folder",
                 folder);
}

static int socket_file_predict(const struct address *address, struct error *error) {
  struct stat status;
  if (lstat(address->rest, &status) == 0)
    return S_ISSOCK(status.st_mode)
               ? 0
               : ERROR(error, -EEXIST, "%s exists and is not a socket; choose another path",
                       address->rest);
  struct sockaddr_un copy = address->unix_socket;
  if (errno != ENOENT || stat(dirname(copy.sun_path), &status) < 0)
    return ERROR(error, -errno, "cannot listen on %s: %m", address->text);
  return 0;
}

static int host_predict(const struct address *address, const struct agent_options *options,
                        struct error *error) {
  struct addrinfo *found;
  int result = address_resolve(address, true, &found, error);
  if (result < 0)
    return result;
  result = listener_check_plaintext(found->ai_addr, address->text, options, error);
  freeaddrinfo(found);
  return result;
}

void preflight_predict(const struct agent_options *options, struct problems *problems) {
  struct error error;
  for (size_t i = 0; i < options->address_count; i++) {
    const struct address *address = &options->addresses[i];
    if ((address->kind == ADDRESS_UNIX ? socket_file_predict(address, &error)
                                       : host_predict(address, options, &error)) < 0)
      problems_add(problems, options->lines.addresses[i], "%s", error.message);
  }
  // Loading one would run its code.
  for (size_t i = 0; i < options->module_count; i++)
    if (faccessat(AT_FDCWD, options->modules[i], R_OK, AT_EACCESS) < 0)
      problems_add(problems, options->lines.modules[i], "cannot load %s: %s", options->modules[i],
                   strerror(errno));
}
