#include "recorder/history.h"

#include "proto/address.h"
#include <errno.h>

int recorders_list(struct client *client UNUSED, struct recorders *recorders UNUSED,
                   struct error *error) {
  return ERROR(error, -ENOSYS, "not built yet");
}

void recorders_free(struct recorders *recorders) {
  free(recorders->all);
}

int history_fetch(struct client *client UNUSED, const struct history_request *request UNUSED,
                  struct history *history UNUSED, struct error *error) {
  return ERROR(error, -ENOSYS, "not built yet");
}

void history_free(struct history *history) {
  profile_free(history->profile);
}

const char *recorder_address(const char *address) {
  return address ? address : "unix:" SYSTEM_SOCKET_PATH;
}
