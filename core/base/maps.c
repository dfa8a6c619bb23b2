#include "base/maps.h"

#include "base/file.h"
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>

// Limit: the text of one process's mappings. Past it: they cannot be read, and its stacks are
// marked `[truncated]`.
#define LIMIT_MAPS_TEXT_BYTES (256 * MIB)

int maps_open(struct maps *maps, uint32_t id) {
  *maps = (struct maps){0};
  char path[32];
  snprintf(path, sizeof path, "/proc/%u/maps", id);
  AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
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
