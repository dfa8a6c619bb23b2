#include "formats/folded.h"

#include "formats/call_tree.h"
#include "formats/limits.h"
#include <errno.h>
#include <string.h>

struct span {
  const char *text;
  size_t size;
};

struct line {
  struct span path;
  uint64_t counts[SIDE_COUNT];
};

// Spells each frame as folded files do, followed by ';'. The spans point into `texts`.
static int spell_frames(const struct call_tree *tree, struct span *spans, struct buffer *texts) {
  for (uint32_t i = 0; i < tree->frame_count; i++) {
    size_t start = texts->size;
    buffer_append_text(texts, tree->frames[i].name);
    for (size_t at = start; at < texts->size; at++)
      if (texts->data[at] == ';')
        texts->data[at] = ':';
    buffer_append_text(texts,
                       tree->frames[i].kind == FRAME_KERNEL ? FOLDED_KERNEL_SUFFIX ";" : ";");
    spans[i].size = texts->size - start;
  }
  const char *at = buffer_text(texts);
  for (uint32_t i = 0; i < tree->frame_count && !texts->failed; at += spans[i++].size)
    spans[i].text = at;
  return texts->failed ? -ENOMEM : 0;
}

static bool ends_a_line(const struct call_node *node) {
  return node->self[SIDE_NEW] || node->self[SIDE_OLD];
}

static int compare_lines(const void *left, const void *right) {
  const struct span *a = left, *b = right;
  int order = memcmp(a->text, b->text, MIN(a->size, b->size));
  return order ? order : (a->size > b->size) - (a->size < b->size);
}

static void append_count(struct buffer *out, uint64_t count, char after) {
  char digits[24], *end = digits + sizeof digits, *at = end;
  *--at = after;
  do
    *--at = (char)('0' + count % 10);
  while (count /= 10);
  buffer_append(out, at, (size_t)(end - at));
}

static void append_lines(struct line *lines, size_t count, bool has_old, struct buffer *out) {
  qsort(lines, count, sizeof *lines, compare_lines);
  for (size_t i = 0; i < count; i++) {
    if (i + 1 < count && compare_lines(&lines[i], &lines[i + 1]) == 0) {
      for (int side = 0; side < SIDE_COUNT; side++)
        lines[i + 1].counts[side] += lines[i].counts[side];
      continue;
    }
    buffer_append(out, lines[i].path.text, lines[i].path.size);
    if (has_old)
      append_count(out, lines[i].counts[SIDE_OLD], ' ');
    append_count(out, lines[i].counts[SIDE_NEW], '\n');
  }
}

int folded_write(const struct profile *profile, const struct profile *old, struct buffer *out,
                 struct error *error) {
  AUTO_CALL_TREE struct call_tree tree = {0};
  int result = call_tree_build(&tree, profile, old, ROOTS_THREADS, error);
  if (result < 0)
    return result;
  AUTO_BUFFER struct buffer texts = {0};
  AUTO_FREE struct span *frames = calloc(tree.frame_count + 1, sizeof *frames);
  AUTO_FREE uint64_t *sizes = calloc(tree.node_count, sizeof *sizes);
  if (!frames || !sizes || spell_frames(&tree, frames, &texts) < 0)
    return ERROR(error, -ENOMEM, "out of memory");

  uint64_t total = 0;
  size_t count = 0;
  for (uint32_t i = 1; i < tree.node_count; i++) {
    sizes[i] = sizes[tree.nodes[i].parent] + frames[tree.nodes[i].frame].size;
    if (ends_a_line(&tree.nodes[i])) {
      total += sizes[i];
      count++;
    }
  }
  if (total > LIMIT_PROFILE_FILE_BYTES)
    return ERROR(error, -EFBIG, "the folded stacks would take over %u MiB; use .pb.gz or .html",
                 LIMIT_PROFILE_FILE_BYTES / MIB);
  AUTO_FREE struct line *lines = calloc(count + 1, sizeof *lines);
  AUTO_FREE char *paths = malloc(total + 1);
  if (!lines || !paths || !buffer_reserve(out, total + count * 8))
    return ERROR(error, -ENOMEM, "out of memory");
  struct line *line = lines;
  char *end = paths;
  for (uint32_t i = 1; i < tree.node_count; i++) {
    if (!ends_a_line(&tree.nodes[i]))
      continue;
    *line++ = (struct line){{end, sizes[i]}, {tree.nodes[i].self[0], tree.nodes[i].self[1]}};
    char *at = end += sizes[i];
    for (uint32_t node = i; node; node = tree.nodes[node].parent) {
      struct span frame = frames[tree.nodes[node].frame];
      memcpy(at -= frame.size, frame.text, frame.size);
    }
    end[-1] = ' ';
  }
  append_lines(lines, count, old, out);
  return 0;
}
