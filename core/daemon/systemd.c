#include "daemon/systemd.h"

#include "base/log.h"
#include "base/text.h"
#include "daemon/options.h"
#include "loop/timer.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

enum {
  RETRY_MS = 100
};

static struct {
  struct sockaddr_un address;
  socklen_t address_size; // 0 if nobody asked
  char unsent[64];
  struct loop_timer retry;
} manager;

// A variable may have been meant for an ancestor, which left it in the environment.
static bool names_this_process(const char *variable) {
  const char *text = getenv(variable);
  uint64_t pid;
  return text && text_to_u64(text, INT32_MAX, &pid) == 0 && (pid_t)pid == getpid();
}

static int sockets_take(struct handover *handover, struct error *error) {
  const char *text = getenv("LISTEN_FDS");
  uint64_t count;
  if (!text || !names_this_process("LISTEN_PID"))
    return 0;
  if (text_to_u64(text, LIMIT_LISTENERS, &count) < 0)
    return ERROR(error, -EINVAL, "LISTEN_FDS is '%s', and must be a count of at most %u sockets",
                 text, LIMIT_LISTENERS);
  for (int fd = HANDOVER_FIRST_FD; fd < HANDOVER_FIRST_FD + (int)count; fd++)
    if (fcntl(fd, F_SETFD, FD_CLOEXEC) < 0)
      return ERROR(error, -EBADF, "LISTEN_FDS is %s, but descriptor %d is not open", text, fd);
  handover->socket_count = count;
  return 0;
}

static void notify_address_take(void) {
  const char *name = getenv("NOTIFY_SOCKET");
  size_t length = name ? strlen(name) : 0;
  if (!length)
    return;
  if ((name[0] != '/' && name[0] != '@') || length > sizeof manager.address.sun_path) {
    log_error("NOTIFY_SOCKET is '%s', which is no Unix socket's name; it is ignored", name);
    return;
  }
  manager.address.sun_family = AF_UNIX;
  memcpy(manager.address.sun_path, name, length);
  if (name[0] == '@')
    manager.address.sun_path[0] = 0;
  manager.address_size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
}

int systemd_take_handover(struct handover *handover, struct error *error) {
  int result = sockets_take(handover, error);
  notify_address_take();
  const char *folders = getenv("STATE_DIRECTORY");
  if (folders && names_this_process("SYSTEMD_EXEC_PID"))
    text_copy(handover->state_folder, MIN(strcspn(folders, ":") + 1, sizeof handover->state_folder),
              folders);
  static const char *const variables[] = {"LISTEN_PID",     "LISTEN_PIDFDID", "LISTEN_FDS",
                                          "LISTEN_FDNAMES", "NOTIFY_SOCKET",  "SYSTEMD_EXEC_PID"};
  for (size_t i = 0; i < ARRAY_SIZE(variables); i++)
    unsetenv(variables[i]);
  if (handover->state_folder[0])
    unsetenv("STATE_DIRECTORY");
  return result;
}

static void notify_send(struct loop_timer *timer) {
  AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (fd >= 0 && sendto(fd, manager.unsent, strlen(manager.unsent), MSG_NOSIGNAL,
                        (const struct sockaddr *)&manager.address, manager.address_size) >= 0)
    return;
  if (errno == EAGAIN)
    loop_timer_set_in_ms(timer, RETRY_MS, notify_send);
  else
    log_error("cannot send %s to NOTIFY_SOCKET: %m", manager.unsent);
}

void systemd_notify(const char *state) {
  if (!manager.address_size)
    return;
  loop_timer_stop(&manager.retry);
  TEXT_COPY(manager.unsent, state);
  notify_send(&manager.retry);
}

void systemd_notify_close(void) {
  loop_timer_stop(&manager.retry);
}
