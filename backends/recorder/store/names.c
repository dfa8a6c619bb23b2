// The keepsakes in the state folder, which all recorders share. A file's time of modification is
// when a recorder last used it.
#include "backends/recorder/store/folder.h"

#include "backends/recorder/keepsake.h"
#include "base/clock.h"
#include "base/file.h"
#include "process/line_reader.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

// Limit: files whose names are stored. Past it: the oldest is deleted.
#define LIMIT_STORED_NAMES (16 * KIB)
// Limit: one file's names, or a quarter of the folder if less. Past it: they are not stored.
#define LIMIT_STORED_NAMES_BYTES (256 * MIB)

enum {
  KERNEL_PIECE_BYTES = 64 * KIB,
  // No keepsake may push out most of the others.
  LARGEST_SHARE = 4,
};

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
  struct folder *folder = context;
  struct stored_names found = {strtoull(name, NULL, 16), .is_debug_file = strstr(name, ".debug")};
  struct stat status;
  if (strcmp(name, names_name(found.key, found.is_debug_file).text) != 0 ||
      fstatat(folder->names_fd, name, &status, AT_SYMLINK_NOFOLLOW) < 0 || !S_ISREG(status.st_mode))
    return;
  found.bytes = disk_bytes((uint64_t)status.st_size);
  found.used_unix_ms = timespec_ns(status.st_mtim) / NS_PER_MS;
  uint64_t key = table_key_of(found.key, found.is_debug_file);
  struct stored_names *names = table_get(&folder->names, key);
  if (!names &&
      (!(names = calloc(1, sizeof *names)) || table_put(&folder->names, key, names) < 0)) {
    free(names);
    return;
  }
  folder->names_bytes += found.bytes - names->bytes;
  *names = found;
}

void names_load(struct folder *folder) {
  folder_list(folder->names_fd, note_file, folder);
}

bool names_drop_oldest(struct folder *folder, uint64_t before_unix_ms) {
  struct stored_names *oldest = NULL;
  TABLE_FOR_EACH (entry, &folder->names) {
    struct stored_names *names = entry->value;
    if (names->used_unix_ms < (oldest ? oldest->used_unix_ms : before_unix_ms))
      oldest = names;
  }
  if (!oldest)
    return false;
  unlinkat(folder->names_fd, names_name(oldest->key, oldest->is_debug_file).text, 0);
  folder->names_bytes -= oldest->bytes;
  free(table_remove(&folder->names, table_key_of(oldest->key, oldest->is_debug_file)));
  return true;
}

void names_drop_unused(struct folder *folder) {
  uint64_t needed_ms = folder_oldest_unix_ms(folder);
  while (names_drop_oldest(folder, needed_ms - MIN(needed_ms, 2 * STORE_USE_INTERVAL_MS)))
    continue;
}

static int make_room(struct folder *folder, uint64_t size, uint64_t more_bytes) {
  if (size > MIN(folder->most_bytes / LARGEST_SHARE, LIMIT_STORED_NAMES_BYTES))
    return -EFBIG;
  if (folder->names.count >= LIMIT_STORED_NAMES)
    names_drop_oldest(folder, UINT64_MAX);
  return folder_make_room(folder, disk_bytes(more_bytes)) ? 0 : -EFBIG;
}

static int write_out(int fd, struct buffer *out) {
  int result = out->failed ? -ENOMEM : file_write_all(fd, out->data, out->size);
  buffer_clear(out);
  return result;
}

static int write_plan(int fd, struct keepsake_plan *plan, struct buffer *out) {
  int result;
  while ((result = write_out(fd, out)) == 0 && (result = keepsake_next(plan, out)) > 0)
    continue;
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

static int add_to(struct folder *folder, const char *name, struct keepsake_plan *plan) {
  AUTO_CLOSE int fd = openat(folder->names_fd, name, O_WRONLY | O_APPEND | O_NOFOLLOW | O_CLOEXEC);
  AUTO_BUFFER struct buffer out = {0};
  // What follows a torn block could never be read.
  return fd < 0 || write_plan(fd, plan, &out) < 0 ? -ESPIPE : 0;
}

static bool is_unchanged(int fd, const struct stat *before) {
  struct stat after;
  return fstat(fd, &after) == 0 && after.st_size == before->st_size &&
         timespec_ns(after.st_mtim) == timespec_ns(before->st_mtim);
}

static int write_keepsake(struct folder *folder, const struct store_request *request,
                          const sonde_Module *description, int fd, const char *name) {
  CLEANUP(keepsake_plan_free) struct keepsake_plan plan = {0};
  AUTO_BUFFER struct buffer out = {0};
  keepsake_begin(&out, description);
  bool is_file = description->kind == sonde_ModuleKind_MODULE_FILE;
  uint64_t size = request->is_debug_file ? description->debug_size : description->size;
  struct stat status = {0};
  if (is_file &&
      (fstat(fd, &status) < 0 || (uint64_t)status.st_size != size ||
       (!request->is_debug_file && timespec_ns(status.st_mtim) != description->modified_ns)))
    return -ESTALE;
  int result = fd < 0
                   ? read_kernel(&out)
                   : keepsake_plan(&plan, fd, description, request->is_debug_file, request->offset);
  if (result < 0 || (result = make_room(folder, request->offset + out.size + plan.bytes,
                                        out.size + plan.bytes)) < 0)
    return result;
  if (request->offset)
    return add_to(folder, name, &plan);
  int file_fd = folder_begin_file(folder->names_fd);
  if (file_fd < 0)
    return file_fd;
  result = write_plan(file_fd, &plan, &out);
  if (is_file && !is_unchanged(fd, &status))
    result = -ESTALE;
  return folder_end_file(folder->names_fd, file_fd, name, result);
}

int names_keep(struct folder *folder, const struct store_request *request,
               const sonde_Module *description, int fd) {
  struct names_name name = names_name(description->key, request->is_debug_file);
  bool is_there = utimensat(folder->names_fd, name.text, NULL, AT_SYMLINK_NOFOLLOW) == 0;
  if (is_there)
    note_file(folder, name.text);
  if (is_there && description->kind != sonde_ModuleKind_MODULE_JIT)
    return 0;
  int result = write_keepsake(folder, request, description, fd, name.text);
  note_file(folder, name.text);
  return result;
}

int names_recall(const struct folder *folder, const struct store_request *request,
                 sonde_Module *description) {
  AUTO_CLOSE int fd =
      openat(folder->names_fd, names_name(request->key, request->is_debug_file).text,
             O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  struct stat status;
  if (fd < 0 || fstat(fd, &status) < 0)
    return -errno;
  // Mapped, because all but its start is left unread if the module's own file is still there.
  void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
  if (bytes == MAP_FAILED)
    return -ENOENT;
  int result = keepsake_open(cursor_make(bytes, (size_t)status.st_size), request->is_debug_file,
                             description);
  munmap(bytes, (size_t)status.st_size);
  return result;
}
