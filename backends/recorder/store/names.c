#include "backends/recorder/store/names.h"

#include "backends/recorder/store/files.h"
#include "base/clock.h"
#include "base/file.h"
#include "process/line_reader.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>

enum {
  KERNEL_PIECE_BYTES = 64 * KIB
};

static const char folder_name[] = "names";

struct names_name {
  char text[32];
};

static struct names_name names_name(uint64_t key, bool is_debug_file) {
  struct names_name name;
  snprintf(name.text, sizeof name.text, "%016" PRIx64 ".%s", key,
           is_debug_file ? "debug" : "names");
  return name;
}

static uint64_t table_key_of(uint64_t key, bool is_debug_file) {
  return is_debug_file ? ~key : key;
}

static void note_file(void *context, const char *name) {
  struct names *names = context;
  struct stored_snapshot found = {strtoull(name, NULL, 16),
                                  .is_debug_file = strstr(name, ".debug")};
  struct stat status;
  if (strcmp(name, names_name(found.key, found.is_debug_file).text) != 0 ||
      fstatat(names->fd, name, &status, AT_SYMLINK_NOFOLLOW) < 0 || !S_ISREG(status.st_mode))
    return;
  found.size = (uint64_t)status.st_size;
  found.used_unix_ms = timespec_ns(status.st_mtim) / NS_PER_MS;
  uint64_t key = table_key_of(found.key, found.is_debug_file);
  struct stored_snapshot *snapshot = table_get(&names->snapshots, key);
  if (!snapshot && (!(snapshot = calloc(1, sizeof *snapshot)) ||
                    table_put(&names->snapshots, key, snapshot) < 0)) {
    free(snapshot);
    return;
  }
  names->bytes += disk_bytes(found.size) - disk_bytes(snapshot->size);
  *snapshot = found;
}

int names_open(struct names *names, int parent_fd) {
  int fd = files_enter(parent_fd, folder_name);
  if (fd < 0)
    return fd;
  *names = (struct names){fd};
  files_list(fd, note_file, names);
  return 0;
}

void names_close(struct names *names) {
  TABLE_FOR_EACH (entry, &names->snapshots)
    free(entry->value);
  table_free(&names->snapshots);
  fd_close(&names->fd);
  *names = (struct names){-1};
}

bool names_are_intact(const struct names *names, int parent_fd, bool is_thorough) {
  bool is_intact = files_is_at(names->fd, parent_fd, folder_name);
  if (!is_intact || !is_thorough)
    return is_intact;
  TABLE_FOR_EACH (entry, &names->snapshots) {
    const struct stored_snapshot *snapshot = entry->value;
    struct names_name name = names_name(snapshot->key, snapshot->is_debug_file);
    if (files_has(names->fd, name.text, snapshot->size))
      continue;
    unlinkat(names->fd, name.text, 0);
    is_intact = false;
  }
  return is_intact;
}

bool names_touch(struct names *names, uint64_t key, bool is_debug_file) {
  struct names_name name = names_name(key, is_debug_file);
  const struct stored_snapshot *known =
      table_get(&names->snapshots, table_key_of(key, is_debug_file));
  if (known && !files_has(names->fd, name.text, known->size))
    unlinkat(names->fd, name.text, 0);
  if (utimensat(names->fd, name.text, NULL, AT_SYMLINK_NOFOLLOW) < 0)
    return false;
  note_file(names, name.text);
  return true;
}

bool names_drop_oldest(struct names *names, uint64_t before_unix_ms) {
  struct stored_snapshot *oldest = NULL;
  TABLE_FOR_EACH (entry, &names->snapshots) {
    struct stored_snapshot *snapshot = entry->value;
    if (snapshot->used_unix_ms < (oldest ? oldest->used_unix_ms : before_unix_ms))
      oldest = snapshot;
  }
  if (!oldest)
    return false;
  unlinkat(names->fd, names_name(oldest->key, oldest->is_debug_file).text, 0);
  names->bytes -= disk_bytes(oldest->size);
  free(table_remove(&names->snapshots, table_key_of(oldest->key, oldest->is_debug_file)));
  return true;
}

static int write_out(int fd, struct buffer *out) {
  int result = out->failed ? -ENOMEM : file_write_all(fd, out->data, out->size);
  buffer_clear(out);
  return result;
}

static int write_draft(int fd, struct names_draft *draft) {
  uint8_t piece[64 * KIB];
  int result = write_out(fd, &draft->out);
  for (off_t at = 0; result == 0 && draft->blocks_fd >= 0;) {
    ssize_t got = pread(draft->blocks_fd, piece, sizeof piece, at);
    if (got <= 0)
      return got < 0 ? -errno : 0;
    result = file_write_all(fd, piece, (size_t)got);
    at += got;
  }
  return result;
}

// Only the symbols of code.
static int read_kernel(struct buffer *out) {
  struct line_reader lines;
  AUTO_BUFFER struct buffer piece = {0};
  uint64_t offset = 0;
  int result = line_reader_open(&lines, "/proc/kallsyms");
  for (bool has_more = result == 0; has_more;) {
    char *line;
    has_more = (result = line_reader_next(&lines, &line)) > 0;
    const char *space = has_more ? strchr(line, ' ') : NULL;
    if (space && space[1] && strchr("tTwW", space[1]))
      buffer_printf(&piece, "%s\n", line);
    if (piece.size >= KERNEL_PIECE_BYTES || !has_more) {
      blocks_append(out, offset, piece.data, piece.size);
      offset += piece.size;
      out->failed |= piece.failed;
      buffer_clear(&piece);
    }
  }
  line_reader_close(&lines);
  return result;
}

int names_draft(struct names_draft *draft, const struct store_request *request,
                const sonde_Module *description, int fd) {
  *draft = (struct names_draft){description->key, request->offset,
                                .is_debug_file = request->is_debug_file, .blocks_fd = fd};
  symbol_snapshot_begin(&draft->out, description);
  struct stat blocks = {0};
  int result = fd < 0 ? read_kernel(&draft->out) : fstat(fd, &blocks) < 0 ? -errno : 0;
  draft->bytes = draft->out.size + (uint64_t)blocks.st_size;
  return result;
}

void names_draft_free(struct names_draft *draft) {
  buffer_free(&draft->out);
}

static int add_to(const struct names *names, const char *name, struct names_draft *draft) {
  AUTO_CLOSE int fd = openat(names->fd, name, O_WRONLY | O_APPEND | O_NOFOLLOW | O_CLOEXEC);
  buffer_clear(&draft->out);
  // What follows a torn block could never be read.
  return fd < 0 || write_draft(fd, draft) < 0 ? -ESPIPE : 0;
}

static int write_anew(const struct names *names, const char *name, struct names_draft *draft) {
  int fd = files_begin(names->fd);
  if (fd < 0)
    return fd;
  return files_end(names->fd, fd, name, write_draft(fd, draft));
}

int names_write(struct names *names, struct names_draft *draft) {
  struct names_name name = names_name(draft->key, draft->is_debug_file);
  int result =
      draft->offset ? add_to(names, name.text, draft) : write_anew(names, name.text, draft);
  note_file(names, name.text);
  return result;
}

int names_recall(const struct names *names, const struct store_request *request,
                 sonde_Module *description) {
  AUTO_CLOSE int fd = openat(names->fd, names_name(request->key, request->is_debug_file).text,
                             O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  struct stat status;
  if (fd < 0 || fstat(fd, &status) < 0)
    return -errno;
  void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
  if (bytes == MAP_FAILED)
    return -ENOENT;
  int result = symbol_snapshot_open(cursor_make(bytes, (size_t)status.st_size),
                                    request->is_debug_file, description);
  munmap(bytes, (size_t)status.st_size);
  return result;
}
