#include "symbols/perf_map.h"
#include "base/interner.h"
#include "base/table.h"
#include "base/text.h"
#include <ctype.h>
#include <errno.h>
#include <string.h>

// Limit: entries of a perf map that are searched near one address. Past it: older ones are not.
#define LIMIT_PERF_MAP_OVERLAPS 65536U

enum {
  OVERHEAD_BYTES = 48, // of an allocation and its place in a table, roughly
  // Addresses are divided into cells at each of several levels. An entry is listed at the first
  // level at which it touches at most two.
  FIRST_SHIFT = 9,
  LEVEL_SHIFT = 6,
  LEVEL_COUNT = 10,
};

struct entry {
  uint64_t first, last;
  const char *name;
  uint32_t offset, number; // of its line in the file, and among all lines fed
  struct entry *previous;  // among all
  struct entry *older[2];  // in the cells of `first` and of `last`
};

struct perf_map {
  struct table cells; // the newest entry of each
  struct entry *newest;
  struct interner names;
  size_t memory_bytes;
  uint32_t count, used_levels;
  uint64_t offset, line_offset;             // of the next byte, and of the line so far
  char line[LIMIT_PERF_MAP_LINE_BYTES + 1]; // the line so far
  size_t line_size;
  char parsed[LIMIT_PERF_MAP_LINE_BYTES + 1]; // parsing cuts a line up, and more may yet come
};

struct perf_map *perf_map_new(void) {
  return calloc(1, sizeof(struct perf_map));
}

void perf_map_free(struct perf_map *map) {
  if (!map)
    return;
  for (struct entry *entry; (entry = map->newest); free(entry))
    map->newest = entry->previous;
  table_free(&map->cells);
  interner_free(&map->names);
  free(map);
}

static bool parse_hex(char **text, uint64_t *value) {
  if (!isxdigit((unsigned char)**text))
    return false;
  errno = 0;
  *value = strtoull(*text, text, 16);
  size_t blanks = strspn(*text, " \t");
  *text += blanks;
  return blanks && !errno;
}

static bool parse_line(struct perf_map *map, struct entry *entry) {
  memcpy(map->parsed, map->line, map->line_size);
  map->parsed[map->line_size] = 0;
  char *text = text_trim(map->parsed);
  uint64_t size;
  if (!parse_hex(&text, &entry->first) || !parse_hex(&text, &size) || !size || !*text)
    return false;
  entry->name = text;
  entry->offset = (uint32_t)MIN(map->line_offset, UINT32_MAX);
  entry->number = map->count;
  return !__builtin_add_overflow(entry->first, size - 1, &entry->last);
}

static uint64_t cell_of(uint64_t address, unsigned level) {
  return (address >> (FIRST_SHIFT + level * LEVEL_SHIFT)) + ((uint64_t)level << 60);
}

static int end_line(struct perf_map *map) {
  struct entry parsed = {0};
  if (!parse_line(map, &parsed))
    return 0;
  if (map->memory_bytes > (size_t)LIMIT_PERF_MAP_BYTES)
    return -EFBIG;
  size_t known = map->names.count;
  parsed.name = interner_text(&map->names, parsed.name);
  parsed.previous = map->newest;
  struct entry *entry = parsed.name ? malloc(sizeof *entry) : NULL;
  if (!entry)
    return -ENOMEM;
  *entry = parsed;
  map->newest = entry;
  map->count++;
  map->memory_bytes += sizeof *entry + OVERHEAD_BYTES +
                       (map->names.count - known) * (strlen(entry->name) + OVERHEAD_BYTES);
  unsigned level = 0;
  while (cell_of(entry->last, level) - cell_of(entry->first, level) > 1)
    level++;
  map->used_levels |= 1U << level;
  uint64_t cell = cell_of(entry->first, level);
  int result = 0;
  for (size_t i = 0; result == 0 && cell + i <= cell_of(entry->last, level); i++) {
    entry->older[i] = table_get(&map->cells, cell + i);
    result = table_put(&map->cells, cell + i, entry);
  }
  return result;
}

int perf_map_feed(struct perf_map *map, const void *bytes, size_t size) {
  for (const char *at = bytes; size;) {
    const char *newline = memchr(at, '\n', size);
    size_t length = newline ? (size_t)(newline - at) : size;
    size_t kept = MIN(length, (size_t)LIMIT_PERF_MAP_LINE_BYTES - map->line_size);
    memcpy(map->line + map->line_size, at, kept);
    map->line_size += kept;
    map->offset += length + (newline != NULL);
    if (!newline)
      break;
    int result = end_line(map);
    map->line_size = 0;
    map->line_offset = map->offset;
    if (result < 0)
      return result;
    at += length + 1;
    size -= length + 1;
  }
  return 0;
}

void perf_map_rewind(struct perf_map *map) {
  perf_map_feed(map, "\n", 1);
  map->offset = map->line_offset = 0;
}

// A compiler may buffer its lines, so code that none had named yet is that of the next to come.
static bool is_better(const struct entry *entry, const struct entry *best, uint64_t size) {
  bool was_written = entry->offset < size;
  if (!best || was_written != (best->offset < size))
    return !best || was_written;
  return was_written || entry->offset == best->offset ? entry->number > best->number
                                                      : entry->offset < best->offset;
}

const char *perf_map_lookup_at(struct perf_map *map, uint64_t address, uint64_t size) {
  struct entry unfinished;
  const struct entry *best = NULL;
  if (map->line_size && parse_line(map, &unfinished) && address >= unfinished.first &&
      address <= unfinished.last)
    best = &unfinished;
  for (unsigned level = 0; level < LEVEL_COUNT; level++) {
    uint64_t cell = cell_of(address, level);
    const struct entry *entry = map->used_levels >> level & 1 ? table_get(&map->cells, cell) : NULL;
    for (size_t i = 0; entry && i < LIMIT_PERF_MAP_OVERLAPS; i++) {
      bool covers = address >= entry->first && address <= entry->last;
      best = covers && is_better(entry, best, size) ? entry : best;
      if (covers && entry->offset < size)
        break;
      entry = entry->older[cell != cell_of(entry->first, level)];
    }
  }
  return best ? best->name : NULL;
}
