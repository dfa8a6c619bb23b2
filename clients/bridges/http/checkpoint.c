#include "bridges/http/checkpoint.h"

#include "base/buffer.h"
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
#define WHOLE_MAGIC "sonde-push-1"
#define PARTS_MAGIC "sonde-push-2"

enum {
  LINE_BYTES = 128,
  WRITTEN_COLUMNS = 79,
  SHA256_BYTES = 32,
  NAME_HASH_BYTES = 12,
};

char *checkpoint_default_folder(void) {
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

static int checkpoint_load(struct checkpoint *checkpoint, struct error *error) {
  char line[LINE_BYTES] = "";
  ssize_t size = pread(checkpoint->fd, line, sizeof line - 1, 0);
  if (size <= 0)
    return size < 0 ? ERROR(error, -errno, "cannot read %s: %m", checkpoint->path) : 0;
  char *rest = text_trim(line);
  const char *magic = strsep(&rest, " ");
  struct progress *at = &checkpoint->at;
  uint64_t *fields[] = {&at->next_s, &at->until_s, &at->rows, &at->settled_rows, &at->sending_rows};
  size_t count = strcmp(magic, WHOLE_MAGIC) == 0   ? 2
                 : strcmp(magic, PARTS_MAGIC) == 0 ? ARRAY_SIZE(fields)
                                                   : 0;
  size_t done = 0;
  while (done < count && rest &&
         text_to_u64(strsep(&rest, " "), UINT32_MAX * UINT64_C(2), fields[done]) == 0)
    done++;
  if (!count || done < count || rest || MAX(at->settled_rows, at->sending_rows) > at->rows ||
      at->sending_rows < at->settled_rows ||
      (at->rows && (at->until_s <= at->next_s || at->settled_rows == at->rows)))
    return ERROR(error, -EINVAL,
                 "%s is damaged, or from a later version; if you delete it, what is still in the "
                 "recorder's history is sent again",
                 checkpoint->path);
  return 0;
}

int checkpoint_open(struct checkpoint *checkpoint, const char *folder, const char *identity,
                    struct error *error) {
  uint8_t hash[SHA256_BYTES];
  char name[2 * NAME_HASH_BYTES + 1], *path;
  if (gnutls_hash_fast(GNUTLS_DIG_SHA256, identity, strlen(identity), hash) < 0)
    return ERROR(error, -EIO, "GnuTLS cannot compute SHA-256");
  text_from_bytes_hex(name, hash, NAME_HASH_BYTES);
  if (asprintf(&path, "%s/push-%s", folder, name) < 0)
    return ERROR(error, -ENOMEM, "out of memory");
  checkpoint->path = path;
  make_folders_above(path);
  checkpoint->fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
  if (checkpoint->fd < 0)
    return ERROR(error, -errno, "cannot keep track of what is sent in %s: %m; give --state-dir",
                 folder);
  if (flock(checkpoint->fd, LOCK_EX | LOCK_NB) < 0)
    return errno == EWOULDBLOCK
               ? ERROR(error, -EBUSY, "another push sends this recorder to this URL: it holds %s",
                       path)
               : ERROR(error, -errno, "cannot lock %s: %m", path);
  return checkpoint_load(checkpoint, error);
}

int checkpoint_store(struct checkpoint *checkpoint, struct progress at, struct error *error) {
  AUTO_BUFFER struct buffer line = {0};
  buffer_printf(&line, "%s %010" PRIu64 " %010" PRIu64, at.rows ? PARTS_MAGIC : WHOLE_MAGIC,
                at.next_s, at.until_s);
  if (at.rows)
    buffer_printf(&line, " %" PRIu64 " %" PRIu64 " %" PRIu64, at.rows, at.settled_rows,
                  at.sending_rows);
  buffer_printf(&line, "%*s\n", WRITTEN_COLUMNS - (int)line.size, "");
  errno = line.failed ? ENOMEM : ENOSPC;
  // Only the note before a send must survive a power cut, for a repeat to be the same profile.
  if (line.failed || pwrite(checkpoint->fd, line.data, line.size, 0) != (ssize_t)line.size ||
      (at.until_s && fdatasync(checkpoint->fd) < 0))
    return ERROR(error, -errno, "cannot write %s: %m", checkpoint->path);
  checkpoint->at = at;
  return 0;
}

void checkpoint_close(struct checkpoint *checkpoint) {
  fd_close(&checkpoint->fd);
  free(checkpoint->path);
}
