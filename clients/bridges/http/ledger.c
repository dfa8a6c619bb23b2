#include "bridges/http/ledger.h"

#include "base/text.h"
#include <errno.h>
#include <fcntl.h>
#include <gnutls/crypto.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

// One line of a fixed length, rewritten in place: within a sector, so it is never torn, and in a
// block that the file already has, so a full disk seldom matters.
#define MAGIC "sonde-push-1"

enum {
  LINE_BYTES = 128,
  SHA256_BYTES = 32,
  NAME_HASH_BYTES = 12,
};

char *ledger_default_folder(void) {
  static const char *const places[][2] = {
      {"STATE_DIRECTORY", ""}, {"XDG_STATE_HOME", "/sonde"}, {"HOME", "/.local/state/sonde"}};
  for (size_t i = 0; i < ARRAY_SIZE(places); i++) {
    const char *value = getenv(places[i][0]);
    char *folder;
    // systemd gives a list.
    if (value && value[0] == '/' &&
        asprintf(&folder, "%.*s%s", (int)strcspn(value, i ? "" : ":"), value, places[i][1]) > 0)
      return folder;
  }
  return NULL;
}

static void make_folders_above(char *path) {
  for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = 0;
    mkdir(path, 0700);
  }
}

static int ledger_load(struct ledger *ledger, struct error *error) {
  char line[LINE_BYTES] = "";
  ssize_t size = pread(ledger->fd, line, sizeof line - 1, 0);
  if (size <= 0)
    return size < 0 ? ERROR(error, -errno, "cannot read %s: %m", ledger->path) : 0;
  char *rest = text_trim(line);
  const char *magic = strsep(&rest, " "), *next = strsep(&rest, " ");
  if (strcmp(magic, MAGIC) != 0 || !rest ||
      text_to_u64(next, UINT32_MAX * UINT64_C(2), &ledger->next_s) < 0 ||
      text_to_u64(rest, UINT32_MAX * UINT64_C(2), &ledger->sending_until_s) < 0)
    return ERROR(error, -EINVAL,
                 "%s is damaged, or from a later version; if you delete it, what is still in the "
                 "recorder's history is sent again",
                 ledger->path);
  return 0;
}

int ledger_open(struct ledger *ledger, const char *folder, const char *identity,
                struct error *error) {
  uint8_t hash[SHA256_BYTES];
  char name[2 * NAME_HASH_BYTES + 1], *path;
  if (gnutls_hash_fast(GNUTLS_DIG_SHA256, identity, strlen(identity), hash) < 0)
    return ERROR(error, -EIO, "GnuTLS cannot compute SHA-256");
  text_from_bytes_hex(name, hash, NAME_HASH_BYTES);
  if (asprintf(&path, "%s/push-%s", folder, name) < 0)
    return ERROR(error, -ENOMEM, "out of memory");
  ledger->path = path;
  make_folders_above(path);
  ledger->fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
  if (ledger->fd < 0)
    return ERROR(error, -errno, "cannot keep track of what is sent in %s: %m; give --state-dir",
                 folder);
  if (flock(ledger->fd, LOCK_EX | LOCK_NB) < 0)
    return errno == EWOULDBLOCK
               ? ERROR(error, -EBUSY, "another push sends this recorder to this URL: it holds %s",
                       path)
               : ERROR(error, -errno, "cannot lock %s: %m", path);
  return ledger_load(ledger, error);
}

int ledger_store(struct ledger *ledger, uint64_t next_s, uint64_t sending_until_s,
                 struct error *error) {
  char line[LINE_BYTES];
  int size = snprintf(line, sizeof line, MAGIC " %010" PRIu64 " %010" PRIu64 "\n", next_s,
                      sending_until_s);
  errno = ENOSPC;
  // Only the note before a send must survive a power cut, for nothing to be sent twice.
  if (pwrite(ledger->fd, line, (size_t)size, 0) != size ||
      (sending_until_s && fdatasync(ledger->fd) < 0))
    return ERROR(error, -errno, "cannot write %s: %m", ledger->path);
  ledger->next_s = next_s;
  ledger->sending_until_s = sending_until_s;
  return 0;
}

void ledger_close(struct ledger *ledger) {
  fd_close(&ledger->fd);
  free(ledger->path);
}
