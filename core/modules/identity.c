#include "modules/identity.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/hash.h"
#include "elf/elf_file.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#ifndef STATX_BASIC_STATS // musl has only lately learnt of it
#include <linux/stat.h>
#endif

// Limit: a file with no build id whose content is hashed. Past it: a new modification time counts
// as a rewrite, and its frames lose their names.
#define LIMIT_DIGEST_BYTES (32 * MIB)

enum {
  PIECE_BYTES = 16 * KIB,
  // A larger file that has a build id is known by that, and by its first and last pieces.
  SMALL_FILE_BYTES = 128 * KIB,
};

static uint64_t timestamp_ns(struct statx_timestamp time) {
  return (uint64_t)time.tv_sec * NS_PER_S + time.tv_nsec;
}

static int read_with(int fd, int flags, struct file_identity *identity) {
  struct statx status = {0};
  int result = syscall(SYS_statx, fd, "", AT_EMPTY_PATH | flags, STATX_BASIC_STATS, &status) < 0
                   ? -errno
                   : 0;
  *identity = (struct file_identity){.device = makedev(status.stx_dev_major, status.stx_dev_minor),
                                     .inode = status.stx_ino,
                                     .size = status.stx_size,
                                     .modified_ns = timestamp_ns(status.stx_mtime),
                                     .changed_ns = timestamp_ns(status.stx_ctime),
                                     .owner_uid = status.stx_uid,
                                     .links = status.stx_nlink};
  return result < 0 ? result : S_ISREG(status.stx_mode) ? 0 : -ENOEXEC;
}

int identity_read_cached(int fd, struct file_identity *identity) {
  return read_with(fd, AT_STATX_DONT_SYNC, identity);
}

int identity_read(int fd, struct file_identity *identity) {
  return read_with(fd, 0, identity);
}

static bool is_same_file_and_size(const struct file_identity *a, const struct file_identity *b) {
  return a->device == b->device && a->inode == b->inode && a->base + a->size == b->base + b->size;
}

bool identity_is_untouched(const struct file_identity *before, const struct file_identity *after) {
  return is_same_file_and_size(before, after) && before->modified_ns == after->modified_ns &&
         before->changed_ns == after->changed_ns;
}

bool identity_has_same_content(const struct file_identity *before,
                               const struct file_identity *after) {
  return is_same_file_and_size(before, after) && before->digest == after->digest &&
         (before->digest || before->modified_ns == after->modified_ns);
}

static ssize_t part_source_read(struct elf_source *source, void *out, size_t size,
                                uint64_t offset) {
  const struct part_source *part = CONTAINER_OF(source, struct part_source, source);
  ssize_t got = TEMP_FAILURE_RETRY(pread(part->fd, out, size, (off_t)(part->base + offset)));
  return got >= 0 ? got : errno == EAGAIN ? -EIO : -errno;
}

struct part_source part_source_make(int fd, uint64_t base) {
  return (struct part_source){{part_source_read, file_serial_next()}, fd, base};
}

void identity_take_digest(int fd, struct file_identity *identity) {
  identity->digest = 0;
  struct part_source part = part_source_make(fd, identity->base);
  AUTO_ELF_FILE struct elf_file *elf = NULL;
  if (elf_file_open_any(&part.source, &elf) < 0)
    return;
  // Go's own id follows the headers, in the first piece.
  bool has_id = elf->build_id_size || elf_file_section(elf, ".note.go.buildid");
  if (!has_id && identity->size > LIMIT_DIGEST_BYTES)
    return;
  uint64_t digest = hash_bytes(elf->build_id, elf->build_id_size);
  for (uint64_t at = 0; at < identity->size; at += PIECE_BYTES) {
    if (at && has_id && identity->size > SMALL_FILE_BYTES)
      at = identity->size - PIECE_BYTES;
    uint8_t piece[PIECE_BYTES];
    size_t size = (size_t)MIN(sizeof piece, identity->size - at);
    if (file_read_at(fd, piece, size, identity->base + at) < 0)
      return;
    digest = hash_bytes_from(digest, piece, size);
  }
  identity->digest = digest | 1;
}

int identity_verify(int fd, struct file_identity *identity) {
  struct file_identity now;
  int result = identity_read(fd, &now);
  if (result < 0)
    return result;
  // The descriptor is of the same file, even if an overlay has since copied it to another layer.
  now.device = identity->device;
  now.inode = identity->inode;
  if (identity_is_untouched(identity, &now))
    return 0;
  if (!is_same_file_and_size(identity, &now))
    return -ESTALE;
  now.base = identity->base;
  now.size = identity->size;
  if (identity->digest)
    identity_take_digest(fd, &now);
  if (!identity_has_same_content(identity, &now))
    return -ESTALE;
  *identity = now;
  return 0;
}
