#include "formats/svg.h"

#include "base/text.h"
#include "formats/markup.h"
#include "profile/amount.h"
#include "profile/call_tree.h"
#include "profile/comparison.h"
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <string.h>

// In pixels.
enum {
  WIDTH = 1200,
  MARGIN = 16,
  GRAPH_WIDTH = WIDTH - 2 * MARGIN,
  HEADER_HEIGHT = 66,
  ROW_HEIGHT = 18,
  LINE_HEIGHT = 16,
  LABEL_PADDING = 4,
  BROAD_FRAME = 24,
};
static const double narrowest_frame = 0.25, label_character_width = 6.65;

// A few rare, deep stacks would make the picture mostly empty, so it ends this many rows above
// the highest broad frame.
enum {
  SPARE_ROWS = 8
};

// In characters.
enum {
  TITLE_COLUMNS = 110,
  NOTE_COLUMNS = 175,
};

// The first ones are the kinds of frame.
enum paint {
  PAINT_INLINED = FRAME_STATE + 1,
  PAINT_GONE,
  PAINT_MUCH_LESS,
  PAINT_LESS,
  PAINT_LITTLE_LESS,
  PAINT_SAME,
  PAINT_LITTLE_MORE,
  PAINT_MORE,
  PAINT_MUCH_MORE,
  PAINT_NEW,
  PAINT_COUNT,
};

// A frame's name picks a blend of its paint's two colours, which tells neighbours apart.
static const struct {
  const char *legend;
  uint32_t colour, other;
  bool is_dark;
} paints[PAINT_COUNT] = {
    [FRAME_NATIVE] = {"native", 0xf79a6b, 0xfbd277},
    [FRAME_KERNEL] = {"kernel", 0xa9b4f7, 0xc9b2f5},
    [FRAME_JIT] = {"JIT", 0x86d19b, 0xb7e08a},
    [FRAME_RUNTIME] = {"script", 0xf2a3c9, 0xf7c2dc},
    [FRAME_TRUNCATED] = {"truncated", 0xc2304a, 0, true},
    [FRAME_THREAD] = {NULL, 0xd5dae2},
    [FRAME_STATE] = {"not running", 0x64748b, 0, true},
    [PAINT_INLINED] = {"inlined", 0x84d3dc, 0xa5dcf5},
    [PAINT_GONE] = {"gone", 0x2563c4, 0, true},
    [PAINT_MUCH_LESS] = {NULL, 0x74a9f0},
    [PAINT_LESS] = {"less", 0xa3c6f5},
    [PAINT_LITTLE_LESS] = {NULL, 0xcddff8},
    [PAINT_SAME] = {"same", 0xe1e4e9},
    [PAINT_LITTLE_MORE] = {NULL, 0xf9d6d0},
    [PAINT_MORE] = {"more", 0xf7b0a5},
    [PAINT_MUCH_MORE] = {NULL, 0xf28575},
    [PAINT_NEW] = {"new", 0xc93a2c, 0, true},
};

struct picture {
  struct call_tree tree;
  struct comparison comparison; // with an old profile
  struct buffer *out;
  uint32_t rows, rows_left_out;
  bool uses_paint[PAINT_COUNT];
};

// In a comparison, the sum of both sides.
static double size_of(const struct picture *picture, const struct call_node *node) {
  return picture->tree.profiles[SIDE_OLD]
             ? comparison_amount(&picture->comparison, SIDE_NEW, node->total[SIDE_NEW]) +
                   comparison_amount(&picture->comparison, SIDE_OLD, node->total[SIDE_OLD])
             : (double)node->total[SIDE_NEW];
}

static double width_of(const struct picture *picture, const struct call_node *node) {
  double whole = size_of(picture, picture->tree.nodes);
  return whole > 0 ? GRAPH_WIDTH * size_of(picture, node) / whole : 0;
}

static unsigned paint_of(const struct picture *picture, const struct call_node *node) {
  const struct call_tree *tree = &picture->tree;
  if (!tree->profiles[SIDE_OLD]) {
    enum call_frame_kind kind = node->depth ? tree->frames.all[node->frame].kind : FRAME_THREAD;
    return node->is_inlined && kind == FRAME_NATIVE ? PAINT_INLINED : kind;
  }
  if (!comparison_is_real(&picture->comparison, node->total))
    return PAINT_SAME;
  double now = comparison_amount(&picture->comparison, SIDE_NEW, node->total[SIDE_NEW]);
  double before = comparison_amount(&picture->comparison, SIDE_OLD, node->total[SIDE_OLD]);
  if (now == 0 || before == 0)
    return now == 0 ? PAINT_GONE : PAINT_NEW;
  double ratio = fmax(now / before, before / now);
  unsigned steps = ratio >= 2 ? 3 : ratio >= 1.25 ? 2 : ratio >= 1.05;
  return now > before ? PAINT_SAME + steps : PAINT_SAME - steps;
}

static uint32_t blend(unsigned paint, uint32_t part_of_255) {
  uint32_t from = paints[paint].colour, to = paints[paint].other, colour = 0;
  for (int shift = 0; shift < 24; shift += 8)
    colour |=
        ((from >> shift & 255) * (255 - part_of_255) + (to >> shift & 255) * part_of_255) / 255
        << shift;
  return to ? colour : from;
}

// Unlike the tables' hashes, this one keeps a function's colour from release to release.
static uint32_t shade_of(const char *name) {
  uint32_t hash = 0;
  for (; *name; name++)
    hash = (hash + (unsigned char)*name) * 0x9e3779b1U;
  return hash >> 24;
}

// The bytes of `text` that fit in `columns`. Characters from U+3000 up are taken as double width.
static size_t fitting_size(const char *text, size_t columns) {
  size_t size = 0;
  for (size_t used = 0; text[size]; size++) {
    unsigned char byte = (unsigned char)text[size];
    used += byte >= 0xe3 ? 2 : (byte & 0xc0) != 0x80;
    if (used > columns)
      break;
  }
  return size;
}

static void append_fitted(struct buffer *out, const char *text, size_t columns) {
  bool fits = !text[fitting_size(text, columns)];
  markup_append(out, text, fitting_size(text, fits ? columns : columns - 1));
  buffer_append_text(out, fits ? "" : "…");
}

// Where a name does not fit, its namespaces or package path go first.
static void append_label(struct buffer *out, const char *name, size_t columns) {
  static const char anonymous[] = "(anonymous namespace)";
  const char *rest = name;
  while (rest[fitting_size(rest, columns - (rest > name))]) {
    const char *end = rest + (text_starts_with(rest, anonymous) ? strlen(anonymous) : 0);
    while (isalnum((unsigned char)*end) || *end == '_' || *end == '.')
      end++;
    size_t separator = *end == '/' ? 1 : end[0] == ':' && end[1] == ':' ? 2 : 0;
    if (end == rest || !separator)
      break;
    rest = end + separator;
  }
  buffer_append_text(out, rest > name ? "…" : "");
  append_fitted(out, rest, columns - (rest > name));
}

static void append_count(const struct picture *picture, const char *label, enum side side,
                         uint64_t count) {
  buffer_printf(picture->out, "\n%s: %.2f%%, %s", label,
                100 * call_tree_share(&picture->tree, side, count),
                amount_of(picture->tree.profiles[side], count).text);
}

static void append_frame(struct picture *picture, const struct call_node *node, double x) {
  const struct call_tree *tree = &picture->tree;
  struct buffer *out = picture->out;
  struct call_frame frame =
      node->depth ? tree->frames.all[node->frame] : (struct call_frame){"all", ""};
  unsigned paint = paint_of(picture, node);
  picture->uses_paint[paint] = true;

  buffer_append_text(out, "<g><title>");
  markup_append_text(out, frame.name);
  buffer_append_text(out, node->is_inlined ? " (inlined)" : "");
  buffer_append_text(out, *frame.module ? "\n" : "");
  markup_append_text(out, frame.module);
  if (tree->profiles[SIDE_OLD]) {
    append_count(picture, "old", SIDE_OLD, node->total[SIDE_OLD]);
    append_count(picture, "new", SIDE_NEW, node->total[SIDE_NEW]);
  } else {
    append_count(picture, "total", SIDE_NEW, node->total[SIDE_NEW]);
    append_count(picture, "self", SIDE_NEW, node->self[SIDE_NEW]);
  }
  double width = width_of(picture, node);
  uint32_t y = HEADER_HEIGHT + (picture->rows - 1 - node->depth) * ROW_HEIGHT;
  buffer_printf(out,
                "</title><rect x=\"%.2f\" y=\"%u\" width=\"%.2f\" height=\"%d\"%s fill=\"#%06x\"/>",
                x, y, width - fmin(1, width / 4), ROW_HEIGHT - 1, width > 6 ? " rx=\"2\"" : "",
                blend(paint, shade_of(frame.name)));
  double columns = (width - 2 * LABEL_PADDING) / label_character_width;
  if (columns >= 4) {
    buffer_printf(out, "<text x=\"%.1f\" y=\"%u.5\"%s>", x + LABEL_PADDING, y + 12,
                  paints[paint].is_dark ? " fill=\"#fff\"" : "");
    append_label(out, frame.name, (size_t)columns);
    buffer_append_text(out, "</text>");
  }
  buffer_append_text(out, "</g>\n");
}

// Parents come before their children, so one pass in order can place every node.
static int append_frames(struct picture *picture) {
  const struct call_tree *tree = &picture->tree;
  AUTO_FREE double *lefts = calloc(tree->node_count, sizeof *lefts);
  if (!lefts)
    return -ENOMEM;
  for (uint32_t i = 0; i < tree->node_count; i++) {
    const struct call_node *node = &tree->nodes[i];
    if (node->depth >= picture->rows || width_of(picture, node) < narrowest_frame)
      continue;
    append_frame(picture, node, MARGIN + lefts[i]);
    if (!profile_bytes_fit(picture->out->size))
      return -EFBIG;
    double x = lefts[i];
    for (uint32_t child = node->first_child; child; child = tree->nodes[child].next_sibling) {
      lefts[child] = x;
      x += width_of(picture, &tree->nodes[child]);
    }
  }
  return 0;
}

static void append_legend(const struct picture *picture) {
  bool is_comparison = picture->tree.profiles[SIDE_OLD];
  size_t x = WIDTH - MARGIN + 12;
  for (unsigned paint = PAINT_COUNT; paint-- > 0;) {
    if (!paints[paint].legend ||
        !(is_comparison ? paint >= PAINT_GONE : picture->uses_paint[paint]))
      continue;
    x -= 27 + (size_t)((double)strlen(paints[paint].legend) * label_character_width);
    buffer_printf(picture->out,
                  "<rect x=\"%zu\" y=\"40\" width=\"10\" height=\"10\" rx=\"2\" fill=\"#%06x\"/>"
                  "<text class=\"note\" x=\"%zu\" y=\"49\" fill=\"#5d6675\">%s</text>\n",
                  x, blend(paint, 128), x + 15, paints[paint].legend);
  }
}

static void start_note(struct buffer *out, uint32_t y) {
  buffer_printf(out, "<text class=\"note\" x=\"%d\" y=\"%u\" fill=\"#5d6675\">", MARGIN, y);
}

static void append_heading(const struct picture *picture) {
  struct buffer *out = picture->out;
  const struct profile *profile = picture->tree.profiles[SIDE_NEW];
  const struct profile *old = picture->tree.profiles[SIDE_OLD];
  buffer_printf(out,
                "<text class=\"title\" x=\"%d\" y=\"29\" font-size=\"17\" font-weight=\"600\" "
                "font-family=\"system-ui,'Segoe UI',Helvetica,Arial,sans-serif\">",
                MARGIN);
  if (old) {
    append_fitted(out, profile_info(old)->title, TITLE_COLUMNS / 2);
    buffer_append_text(out, " → ");
  }
  append_fitted(out, profile_info(profile)->title, old ? TITLE_COLUMNS / 2 : TITLE_COLUMNS);
  buffer_append_text(out, "</text>\n");
  start_note(out, 49);
  if (old) {
    markup_append_text(out, amount_of_total(old).text);
    buffer_append_text(out, " → ");
  }
  markup_append_text(out, amount_of_total(profile).text);
  buffer_append_text(out, "</text>\n");
}

// Appends `text` under `y`, wrapped at spaces. Returns the last line's `y`.
static uint32_t append_note(struct buffer *out, uint32_t y, const char *label, const char *text) {
  for (; *text; label = "") {
    size_t size = fitting_size(text, NOTE_COLUMNS - strlen(label));
    const char *space = text[size] ? memrchr(text, ' ', size) : NULL;
    size = space ? (size_t)(space - text) + 1 : size;
    start_note(out, y += LINE_HEIGHT);
    buffer_append_text(out, label);
    markup_append(out, text, size);
    buffer_append_text(out, "</text>\n");
    text += size;
  }
  return y;
}

// Returns the picture's height.
static uint32_t append_notes(const struct picture *picture, struct buffer *out) {
  const struct profile *old = picture->tree.profiles[SIDE_OLD];
  uint32_t y = HEADER_HEIGHT + picture->rows * ROW_HEIGHT + 4;
  if (!picture->rows)
    y = append_note(out, y, "", "There are no samples in this profile.");
  if (picture->rows_left_out)
    y = append_note(
        out, y, "",
        "Narrow stacks that reach the top row may go on; the .html output has them whole.");
  if (old) {
    y = append_note(out, y, "",
                    picture->comparison.is_by_share
                        ? "Width is the mean of the old and the new share; colour is its change, "
                          "unless that is within sampling noise."
                        : "Width is the mean of the old and the new amount; colour is its change, "
                          "unless that is within sampling noise.");
    y = append_note(out, y, "old: ", profile_info(old)->quality);
  }
  y = append_note(out, y, old ? "new: " : "",
                  profile_info(picture->tree.profiles[SIDE_NEW])->quality);
  return y + 14;
}

static void count_rows(struct picture *picture) {
  const struct call_tree *tree = &picture->tree;
  uint32_t seen = 0, broad = 0;
  for (uint32_t i = 0; i < tree->node_count && tree->node_count > 1; i++) {
    double width = width_of(picture, &tree->nodes[i]);
    if (width >= narrowest_frame)
      seen = MAX(seen, tree->nodes[i].depth + 1);
    if (width >= BROAD_FRAME)
      broad = MAX(broad, tree->nodes[i].depth + 1);
  }
  picture->rows = MIN(seen, broad + SPARE_ROWS);
  picture->rows_left_out = seen - picture->rows;
}

static int append_picture(struct picture *picture) {
  count_rows(picture);
  AUTO_BUFFER struct buffer notes = {0};
  uint32_t height = append_notes(picture, &notes);
  buffer_printf(picture->out,
                "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"
                "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%u\" "
                "viewBox=\"0 0 %d %u\" fill=\"#1d2430\" font-size=\"11\" "
                "font-family=\"ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace\">\n"
                "<style>g{cursor:default}g:hover rect{stroke:#1d2430}"
                "@media(prefers-color-scheme:dark){.paper{fill:#14171d}.title{fill:#e8ebf0}"
                ".note{fill:#98a2b3}g:hover rect{stroke:#fff}}</style>\n"
                "<rect class=\"paper\" width=\"%d\" height=\"%u\" rx=\"8\" fill=\"#fcfcfd\"/>\n",
                WIDTH, height, WIDTH, height, WIDTH, height);
  append_heading(picture);
  int result = picture->rows ? append_frames(picture) : 0;
  append_legend(picture);
  buffer_append(picture->out, notes.data, notes.size);
  buffer_append_text(picture->out, "</svg>\n");
  return notes.failed ? -ENOMEM : result;
}

static bool has_several_thread_names(const struct profile *profile) {
  for (uint32_t i = 1; i < profile_sizes(profile).threads; i++)
    if (strcmp(profile_thread(profile, i)->comm, profile_thread(profile, 0)->comm) != 0)
      return true;
  return false;
}

int svg_write(const struct profile *profile, const struct profile *old, struct buffer *out,
              struct error *error) {
  struct picture picture = {.out = out};
  if (old)
    picture.comparison = comparison_make(profile, old);
  // Two builds of one program often differ in name, and would then have no path in common.
  bool by_thread = !old && has_several_thread_names(profile);
  int result =
      call_tree_build(&picture.tree, profile, old, by_thread ? TREE_BY_THREAD : TREE_MERGED, error);
  if (result == 0) {
    result = call_tree_sort(&picture.tree);
    if (result == 0)
      result = append_picture(&picture);
    if (result == -EFBIG)
      error_format(error, "the SVG would be too large");
    else if (result < 0)
      error_format(error, "out of memory");
  }
  call_tree_free(&picture.tree);
  return result;
}
