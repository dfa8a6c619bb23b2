#include "profile/memory_limit.h"

#include "base/file.h"
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

enum {
  // What a row takes in all: as it is gathered, once named, in a call tree, and in an output.
  ROW_BYTES = 512,
  // An output's buffer doubles as it grows, and may be compressed into another.
  OUTPUT_SHARE = 4,
  ALWAYS_GRANTED_BYTES = 4 * MIB,
};

// The number after `label` in a file, or UINT64_MAX if there is none, as for "max".
static uint64_t number_in(const char *folder, const char *name, const char *label) {
  char text[4 * KIB], *end;
  const char *at =
      file_read_text(text, sizeof text, "%s/%s", folder, name) > 0 ? strstr(text, label) : NULL;
  if (!at)
    return UINT64_MAX;
  at += strlen(label);
  uint64_t number = strtoull(at, &end, 10);
  return end == at ? UINT64_MAX : strncmp(end, " kB", 3) == 0 ? number * KIB : number;
}

static uint64_t left_of(uint64_t limit, uint64_t used) {
  return used == UINT64_MAX ? limit : limit - MIN(limit, used);
}

static uint64_t room_under(struct rlimit limit, const char *label) {
  return left_of(limit.rlim_cur, number_in("/proc/self", "status", label));
}

struct cgroup_files {
  const char *line_start, *root, *limits[2], *used_label;
};

// The page cache does not count as used: the kernel gives it up first.
static uint64_t room_in_cgroups(const struct cgroup_files *files) {
  char lines[2 * PATH_MAX] = "\n", folder[PATH_MAX];
  const char *path = file_read_text(lines + 1, sizeof lines - 1, "/proc/self/cgroup") > 0
                         ? strstr(lines, files->line_start)
                         : NULL;
  if (!path)
    return UINT64_MAX;
  path += strlen(files->line_start);
  snprintf(folder, sizeof folder, "%s%.*s", files->root, (int)strcspn(path, "\n"), path);
  uint64_t room = UINT64_MAX;
  for (; strlen(folder) >= strlen(files->root); *strrchr(folder, '/') = 0)
    for (size_t i = 0; i < ARRAY_SIZE(files->limits) && files->limits[i]; i++) {
      uint64_t left = left_of(number_in(folder, files->limits[i], ""),
                              number_in(folder, "memory.stat", files->used_label));
      room = MIN(room, left);
    }
  return room;
}

static uint64_t measure_room(void) {
  static const struct cgroup_files versions[] = {
      {"\n0::", "/sys/fs/cgroup", {"memory.max", "memory.high"}, "anon "},
      {":memory:", "/sys/fs/cgroup/memory", {"memory.limit_in_bytes"}, "total_rss "},
  };
  struct rlimit space = {RLIM_INFINITY}, data = space, resident = space;
  getrlimit(RLIMIT_AS, &space);
  getrlimit(RLIMIT_DATA, &data);
  getrlimit(RLIMIT_RSS, &resident);
  const uint64_t rooms[] = {
      room_under(space, "VmSize:"),   room_under(data, "VmData:"),
      room_under(resident, "VmRSS:"), room_in_cgroups(&versions[0]),
      room_in_cgroups(&versions[1]),  number_in("/proc", "meminfo", "MemAvailable:"),
  };
  uint64_t room = UINT64_MAX;
  for (size_t i = 0; i < ARRAY_SIZE(rooms); i++)
    room = MIN(room, rooms[i]);
  return room;
}

static bool has_room_for(uint64_t bytes) {
  static uint64_t room = ALWAYS_GRANTED_BYTES;
  static bool is_measured;
  if (bytes > room && !is_measured) {
    uint64_t measured = measure_room();
    room = MAX(room, measured);
    is_measured = true;
  }
  return bytes <= room;
}

bool profile_rows_fit(size_t rows) {
  return rows <= (size_t)LIMIT_PROFILE_ROWS && has_room_for((uint64_t)rows * ROW_BYTES);
}

bool profile_bytes_fit(uint64_t size) {
  return size <= (uint64_t)LIMIT_PROFILE_FILE_BYTES && has_room_for(size * OUTPUT_SHARE);
}
