#include "symbols/module_files.h"
#include "base/buffer.h"
#include "base/text.h"
#include "symbols/debug_section.h"
#include "symbols/debuginfod.h"
#include <errno.h>
#include <libdeflate.h>
#include <linux/limits.h>
#include <lzma.h>
#include <stdarg.h>
#include <stdio.h>

// Limit: mini debug info, uncompressed. Past it: it is not used.
#define LIMIT_MINI_DEBUG_INFO_BYTES (256 * MIB)

#define SYSTEM_DEBUG_DIR "/usr/lib/debug"
#define DELETED_SUFFIX " (deleted)"

enum {
  CHECKSUM_STEP_BYTES = 512 * KIB,
  UNPACK_STEP_BYTES = 64 * KIB,
};

static struct file_bytes *open_path(const char *format, ...) PRINTF_LIKE(1);

static struct file_bytes *open_path(const char *format, ...) {
  char path[PATH_MAX];
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(path, sizeof path, format, arguments);
  va_end(arguments);
  return length < (int)sizeof path ? file_bytes_from_path(path) : NULL;
}

static struct file_bytes *open_by_id(const char *dir, const char *build_id, const char *suffix) {
  return build_id[0] ? open_path("%s/.build-id/%.2s/%s%s", dir, build_id, build_id + 2, suffix)
                     : NULL;
}

static int directory_length(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? (int)(slash - path) : 0;
}

// An empty `build_id` accepts any file.
static int open_matching(struct file_bytes *file, const char *build_id, struct elf_image **image) {
  int result = elf_image_open(file, image);
  if (result < 0 || !build_id[0] || strcmp((*image)->build_id, build_id) == 0)
    return result;
  result = (*image)->damage ? (*image)->damage : -ESTALE;
  elf_image_free(*image);
  *image = NULL;
  return result;
}

// A smaller file with the same build id has been stripped of something.
static bool try_copy(struct module_files *files, struct file_bytes *file, uint64_t min_size) {
  if (file && file_bytes_size(file) >= min_size)
    return open_matching(file, files->build_id, &files->binary) == 0;
  file_bytes_free(file);
  return false;
}

static int find_binary(struct module_files *files, const struct module_source *source) {
  const char *id = files->build_id;
  struct file_bytes *same = file_bytes_from_fd(source->local_fd);
  file_bytes_set_fallback(same, &source->file);
  int local = open_matching(same, id, &files->binary);
  if (local == 0)
    return 0;
  // A linker leaves symbol names out of the build id, so a file that has replaced the mapped one
  // can have its id and size. One that is larger is the same build, unstripped.
  if (id[0] && files->path[0] == '/' && !source->path_is_other_file && !source->path_may_hang &&
      try_copy(files, file_bytes_from_path(files->path), source->file.size + 1))
    return 0;
  for (char **dir = files->debug_dirs; *dir; dir++)
    if (try_copy(files, open_by_id(*dir, id, ""), source->file.size))
      return 0;
  int remote = open_matching(file_bytes_from_remote(&source->file), id, &files->binary);
  if (remote == 0 || try_copy(files, debuginfod_fetch(DEBUGINFOD_EXECUTABLE, id), 0))
    return 0;
  return local != -ENOENT ? local : remote;
}

static int copy_debug_dirs(struct module_files *files, const char *const *dirs) {
  size_t count = 0;
  while (dirs && dirs[count])
    count++;
  files->debug_dirs = calloc(count + 2, sizeof *files->debug_dirs);
  for (size_t i = 0; i <= count; i++) {
    if (!files->debug_dirs)
      return -ENOMEM;
    files->debug_dirs[i] = strdup(i < count ? dirs[i] : SYSTEM_DEBUG_DIR);
    if (!files->debug_dirs[i])
      return -ENOMEM;
  }
  return 0;
}

// A build id becomes part of paths and URLs.
static bool is_build_id(const char *text) {
  size_t length = strspn(text, "0123456789abcdef");
  return !text[length] && length % 2 == 0 && length <= (size_t)ELF_BUILD_ID_MAX_BYTES * 2;
}

int module_files_open(struct module_files *files, const struct module_source *source,
                      const char *const *debug_dirs) {
  size_t length = strlen(source->path);
  if (text_ends_with(source->path, DELETED_SUFFIX))
    length -= strlen(DELETED_SUFFIX);
  files->path = strndup(source->path, length);
  if (!files->path || copy_debug_dirs(files, debug_dirs) < 0)
    return -ENOMEM;
  if (source->build_id && is_build_id(source->build_id))
    TEXT_COPY(files->build_id, source->build_id);
  files->path_may_hang = source->path_may_hang;
  files->remote_debug_file = source->debug_file;
  files->failure = find_binary(files, source);
  if (files->binary) {
    TEXT_COPY(files->build_id, files->binary->build_id);
    elf_image_load_section(files->binary, elf_image_section(files->binary, ".gnu_debuglink"),
                           &files->debug_link);
  }
  return 0;
}

void module_files_free(struct module_files *files) {
  for (char **dir = files->debug_dirs; dir && *dir; dir++)
    free(*dir);
  free(files->debug_dirs);
  free(files->path);
  blob_free(&files->debug_link);
  elf_image_free(files->binary);
  elf_image_free(files->debug);
  elf_image_free(files->shared);
}

// A link is a file name, padding to a multiple of four, and the CRC of that file.
static bool has_linked_checksum(const struct blob *link, struct file_bytes *file) {
  struct cursor cursor = blob_cursor(link, (strlen(blob_string(link, 0)) + 4) & ~(size_t)3);
  uint32_t wanted = cursor_u32(&cursor), checksum = 0;
  AUTO_FREE uint8_t *piece = cursor.failed ? NULL : malloc(CHECKSUM_STEP_BYTES);
  if (!piece)
    return false;
  for (uint64_t at = 0; at < file_bytes_size(file); at += CHECKSUM_STEP_BYTES) {
    size_t size = (size_t)MIN(file_bytes_size(file) - at, CHECKSUM_STEP_BYTES);
    if (file_bytes_read(file, at, piece, size) < 0)
      return false;
    checksum = libdeflate_crc32(checksum, piece, size);
  }
  return checksum == wanted;
}

static bool try_debug(struct module_files *files, struct file_bytes *file) {
  struct elf_image *image;
  if (open_matching(file, files->build_id, &image) < 0)
    return false;
  if ((elf_image_section_of_type(image, SHT_SYMTAB) || debug_section_exists(image, "info")) &&
      (files->build_id[0] || has_linked_checksum(&files->debug_link, image->file))) {
    files->debug = image;
    return true;
  }
  elf_image_free(image);
  return false;
}

static bool try_debug_link(struct module_files *files) {
  const char *path = files->path, *name = blob_string(&files->debug_link, 0);
  int length = directory_length(path);
  if (!name[0] || strchr(name, '/'))
    return false;
  if (!files->path_may_hang && (try_debug(files, open_path("%.*s/%s", length, path, name)) ||
                                try_debug(files, open_path("%.*s/.debug/%s", length, path, name))))
    return true;
  for (char **dir = files->debug_dirs; *dir; dir++)
    if (try_debug(files, open_path("%s/%.*s/%s", *dir, length, path, name)) ||
        try_debug(files, open_path("%s/%s", *dir, name)))
      return true;
  return false;
}

void module_files_find_debug(struct module_files *files) {
  for (char **dir = files->debug_dirs; *dir; dir++)
    if (try_debug(files, open_by_id(*dir, files->build_id, ".debug")))
      return;
  if (!try_debug_link(files) &&
      !try_debug(files, debuginfod_fetch(DEBUGINFOD_DEBUG_FILE, files->build_id)))
    try_debug(files, file_bytes_from_remote(&files->remote_debug_file));
}

// A relative link starts from where the debug file really is, not from a link to it.
static struct file_bytes *open_beside(const struct elf_image *user, const char *name) {
  if (name[0] == '/')
    return file_bytes_from_path(name);
  const char *path = file_bytes_path(user->file);
  AUTO_FREE char *real = path ? realpath(path, NULL) : NULL;
  return real ? open_path("%.*s/%s", directory_length(real), real, name) : NULL;
}

void module_files_find_shared(struct module_files *files, struct elf_image *user) {
  AUTO_BLOB struct blob link = {0};
  elf_image_load_section(user, elf_image_section(user, ".gnu_debugaltlink"), &link);
  struct cursor cursor = blob_cursor(&link, 0);
  const char *name = cursor_string(&cursor);
  char id[sizeof files->build_id];
  if (!cursor_left(&cursor) || cursor_left(&cursor) > ELF_BUILD_ID_MAX_BYTES)
    return;
  text_from_bytes_hex(id, cursor.at, cursor_left(&cursor));
  if (open_matching(open_beside(user, name), id, &files->shared) == 0)
    return;
  const char *inside = text_starts_with(name, SYSTEM_DEBUG_DIR "/")
                           ? name + strlen(SYSTEM_DEBUG_DIR)
                           : basename(name);
  for (char **dir = files->debug_dirs; *dir; dir++)
    if (open_matching(open_by_id(*dir, id, ".debug"), id, &files->shared) == 0 ||
        open_matching(open_path("%s/%s", *dir, inside), id, &files->shared) == 0)
      return;
  open_matching(debuginfod_fetch(DEBUGINFOD_DEBUG_FILE, id), id, &files->shared);
}

// Beside the binary, then in each debug folder.
static bool open_near(const struct module_files *files, const char *name, const char *suffix,
                      size_t place, struct elf_image **image) {
  for (size_t i = 0; i < place; i++)
    if (!files->debug_dirs[i])
      return false;
  const char *folder = place ? files->debug_dirs[place - 1] : files->path;
  elf_image_open(open_path("%.*s/%s%s", place ? (int)strlen(folder) : directory_length(folder),
                           folder, name, suffix),
                 image);
  return true;
}

bool module_files_open_package(const struct module_files *files, size_t place,
                               struct elf_image **image) {
  return open_near(files, basename(files->path), ".dwp", place, image);
}

bool module_files_open_split(const struct module_files *files, const char *folder, const char *name,
                             size_t place, struct elf_image **image) {
  if (place)
    return open_near(files, place % 2 ? name : basename(name), "", (place - 1) / 2, image);
  elf_image_open(open_path("%s/%s", name[0] == '/' ? "" : folder ?: ".", name), image);
  return true;
}

static int unpack_xz(const struct blob *packed, struct buffer *out) {
  CLEANUP(lzma_end) lzma_stream stream = LZMA_STREAM_INIT;
  lzma_ret status = lzma_stream_decoder(&stream, (uint64_t)LIMIT_MINI_DEBUG_INFO_BYTES, 0);
  stream.next_in = packed->data;
  stream.avail_in = packed->size;
  while (status == LZMA_OK) {
    if (out->size > (size_t)LIMIT_MINI_DEBUG_INFO_BYTES)
      return -EFBIG;
    stream.next_out = buffer_reserve(out, UNPACK_STEP_BYTES);
    stream.avail_out = UNPACK_STEP_BYTES;
    if (!stream.next_out)
      return -ENOMEM;
    status = lzma_code(&stream, LZMA_FINISH);
    out->size = (size_t)stream.total_out;
  }
  return status == LZMA_STREAM_END ? 0 : -EBADMSG;
}

struct elf_image *module_files_unpack_mini_debug(struct module_files *files) {
  const Elf64_Shdr *section = elf_image_section(files->binary, ".gnu_debugdata");
  AUTO_BLOB struct blob packed = {0};
  if (!section || elf_image_load_section(files->binary, section, &packed) < 0)
    return NULL;
  struct buffer unpacked = {0};
  struct elf_image *image = NULL;
  int result = unpack_xz(&packed, &unpacked);
  if (result == 0)
    result = elf_image_open(file_bytes_from_memory(unpacked.memory, unpacked.size), &image);
  else
    buffer_free(&unpacked);
  elf_image_note(files->binary, result);
  return image;
}
