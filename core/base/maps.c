#include "base/maps.h"

#include "base/file.h"
#include "base/hash.h"
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>

// Limit: the text of one process's mappings. Past it: they cannot be read, and its stacks are
// marked `[truncated]`.
#define LIMIT_MAPS_TEXT_BYTES (256 * MIB)

static int file_of(uint32_t id) {
  char path[32];
  snprintf(path, sizeof path, "/proc/%u/maps", id);
  return open(path, O_RDONLY | O_CLOEXEC);
}

int maps_open(struct maps *maps, uint32_t id) {
  *maps = (struct maps){0};
  AUTO_CLOSE int fd = file_of(id);
  int result = fd < 0 ? -errno : file_read_all(fd, &maps->text, LIMIT_MAPS_TEXT_BYTES);
  buffer_text(&maps->text);
  if (result == 0 && !maps->text.failed)
    return 0;
  maps_close(maps);
  return result < 0 ? result : -ENOMEM;
}

void maps_close(struct maps *maps) {
  buffer_free(&maps->text);
}

bool maps_next(struct maps *maps, struct proc_mapping *mapping) {
  while (maps->position < maps->text.size) {
    char *line = (char *)maps->text.data + maps->position;
    size_t length = strcspn(line, "\n");
    line[length] = 0;
    maps->position += length + 1;
    if (proc_mapping_parse(line, mapping))
      return true;
  }
  return false;
}

static bool take_number(char **at, int base, char separator, uint64_t *value) {
  char *end;
  *value = strtoull(*at, &end, base);
  if (!isxdigit((unsigned char)**at) || *end != separator)
    return false;
  *at = end + 1;
  return true;
}

bool proc_mapping_parse(char *line, struct proc_mapping *mapping) {
  *mapping = (struct proc_mapping){0};
  if (!take_number(&line, 16, '-', &mapping->start) ||
      !take_number(&line, 16, ' ', &mapping->end) || strnlen(line, 5) < 5 ||
      mapping->end <= mapping->start)
    return false;
  mapping->executable = line[2] == 'x';
  mapping->is_shared = line[3] == 's';
  line += 5;
  uint64_t major, minor;
  if (!take_number(&line, 16, ' ', &mapping->offset) || !take_number(&line, 16, ':', &major) ||
      !take_number(&line, 16, ' ', &minor))
    return false;
  mapping->device = makedev((unsigned)major, (unsigned)minor);
  mapping->inode = strtoull(line, &line, 10);
  mapping->path = line + strspn(line, " ");
  return true;
}

uint64_t proc_mapping_fingerprint(const struct proc_mapping *mapping) {
  uint64_t words[] = {mapping->start, mapping->end, mapping->offset, mapping->device,
                      mapping->inode};
  return mapping->executable && mapping->inode ? hash_bytes(words, sizeof words) : 0;
}

// PROCMAP_QUERY of Linux 6.11, which older headers lack.
struct mapping_query {
  uint64_t size, flags, address;
  uint64_t start, end, mapping_flags, page_size, offset, inode;
  uint32_t major, minor, name_size, build_id_size;
  uint64_t name_address, build_id_address;
};

#define MAPPING_QUERY _IOWR('f', 17, struct mapping_query)

enum {
  QUERY_EXECUTABLE = 0x04,
  QUERY_OR_NEXT = 0x10,
  QUERY_FILE_BACKED = 0x20,
};

static int fingerprint_by_query(uint32_t id, uint64_t *fingerprint) {
  AUTO_CLOSE int fd = file_of(id);
  for (uint64_t address = 0; fd >= 0;) {
    struct mapping_query query = {sizeof query,
                                  QUERY_EXECUTABLE | QUERY_OR_NEXT | QUERY_FILE_BACKED, address};
    if (ioctl(fd, MAPPING_QUERY, &query) < 0)
      return errno == ENOENT ? 0 : -errno;
    *fingerprint += proc_mapping_fingerprint(
        &(struct proc_mapping){query.start, query.end, query.offset,
                               makedev(query.major, query.minor), query.inode, .executable = true});
    address = query.end;
  }
  return -errno;
}

int maps_fingerprint(uint32_t id, uint64_t *fingerprint) {
  if (fingerprint_by_query(id, fingerprint) == 0)
    return 0;
  AUTO_MAPS struct maps maps = {0};
  int result = maps_open(&maps, id);
  *fingerprint = 0;
  for (struct proc_mapping mapping; result == 0 && maps_next(&maps, &mapping);)
    *fingerprint += proc_mapping_fingerprint(&mapping);
  return result;
}
