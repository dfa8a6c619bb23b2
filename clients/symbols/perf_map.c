#include "symbols/perf_map.h"
#include "base/interner.h"
#include "base/text.h"
#include <ctype.h>
#include <errno.h>
#include <search.h>
#include <string.h>

enum {
  ALLOCATION_OVERHEAD_BYTES = 48 // of a tree node or an interned name, roughly
};

// What is left of an entry after newer ones took their addresses. Spans never overlap.
struct span {
  uint64_t first, last;
  const char *name;
};

struct perf_map {
  void *spans; // a tsearch tree
  struct interner names;
  size_t memory_bytes;
  char line[LIMIT_PERF_MAP_LINE_BYTES + 1]; // the line so far
  size_t line_size;
  char parsed[LIMIT_PERF_MAP_LINE_BYTES + 1]; // parsing cuts a line up, and more may yet come
};

// Overlapping spans are equal, so a search finds any span that is in the way.
static int compare_spans(const void *left, const void *right) {
  const struct span *a = left, *b = right;
  return (a->first > b->last) - (a->last < b->first);
}

struct perf_map *perf_map_new(void) {
  return calloc(1, sizeof(struct perf_map));
}

void perf_map_free(struct perf_map *map) {
  if (!map)
    return;
  tdestroy(map->spans, free);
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

static bool parse_line(struct perf_map *map, struct span *span) {
  memcpy(map->parsed, map->line, map->line_size);
  map->parsed[map->line_size] = 0;
  char *text = text_trim(map->parsed);
  uint64_t size;
  if (!parse_hex(&text, &span->first) || !parse_hex(&text, &size) || !size || !*text)
    return false;
  span->name = text;
  return !__builtin_add_overflow(span->first, size - 1, &span->last);
}

static int insert_span(struct perf_map *map, struct span span) {
  struct span *copy = malloc(sizeof *copy);
  if (copy)
    *copy = span;
  if (!copy || !tsearch(copy, &map->spans, compare_spans)) {
    free(copy);
    return -ENOMEM;
  }
  map->memory_bytes += sizeof span + ALLOCATION_OVERHEAD_BYTES;
  return 0;
}

static int clear_addresses(struct perf_map *map, const struct span *newer) {
  for (struct span **node; (node = tfind(newer, &map->spans, compare_spans));) {
    struct span *older = *node;
    struct span after = {newer->last + 1, older->last, older->name};
    bool sticks_out_after = older->last > newer->last;
    if (older->first < newer->first) {
      older->last = newer->first - 1;
      if (sticks_out_after)
        return insert_span(map, after);
    } else if (sticks_out_after) {
      *older = after;
    } else {
      tdelete(older, &map->spans, compare_spans);
      free(older);
      map->memory_bytes -= sizeof after + ALLOCATION_OVERHEAD_BYTES;
    }
  }
  return 0;
}

static int end_line(struct perf_map *map) {
  struct span span;
  bool is_entry = parse_line(map, &span);
  map->line_size = 0;
  if (!is_entry)
    return 0;
  int result = clear_addresses(map, &span);
  if (result < 0)
    return result;
  if (map->memory_bytes > (size_t)LIMIT_PERF_MAP_BYTES)
    return -EFBIG;
  uint32_t id;
  size_t name_size = strlen(span.name);
  result = interner_add(&map->names, span.name, name_size, &id);
  if (result < 0)
    return result;
  if (result > 0)
    map->memory_bytes += name_size + ALLOCATION_OVERHEAD_BYTES;
  span.name = interner_key(&map->names, id);
  return insert_span(map, span);
}

int perf_map_feed(struct perf_map *map, const void *bytes, size_t size) {
  int first_failure = 0;
  for (const char *at = bytes; size;) {
    const char *newline = memchr(at, '\n', size);
    size_t length = newline ? (size_t)(newline - at) : size;
    size_t kept = MIN(length, (size_t)LIMIT_PERF_MAP_LINE_BYTES - map->line_size);
    memcpy(map->line + map->line_size, at, kept);
    map->line_size += kept;
    if (!newline)
      break;
    // Go on after a failure: later entries must still displace the names they replace.
    int result = end_line(map);
    if (!first_failure)
      first_failure = result;
    at += length + 1;
    size -= length + 1;
  }
  return first_failure;
}

const char *perf_map_lookup(struct perf_map *map, uint64_t address) {
  struct span wanted = {address, address}, unfinished;
  if (map->line_size && parse_line(map, &unfinished) && compare_spans(&wanted, &unfinished) == 0)
    return unfinished.name;
  struct span **node = tfind(&wanted, &map->spans, compare_spans);
  return node ? (*node)->name : NULL;
}
