// The lines come out sorted without being compared whole: the tree is walked in their order.
#include "formats/folded.h"

#include "base/array.h"
#include "formats/input_limits.h"
#include "profile/comparison.h"
#include <errno.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>

// What is still to write of a node. Its own line and the lines through it are separate tasks,
// because a sibling can sort between "name 7" and "name;".
struct task {
  uint32_t node;
  uint32_t prefix_size; // of the path to its parent
  bool is_line;
};

struct walk {
  struct call_tree tree;
  double factors[SIDE_COUNT]; // for a side whose counts stand for more than the other's; or 0
  uint32_t *name_sizes;       // by frame
  struct task *tasks;         // the next one is last
  size_t task_count, task_capacity;
  struct buffer path;
};

static void walk_free(struct walk *walk) {
  call_tree_free(&walk->tree);
  free(walk->name_sizes);
  free(walk->tasks);
  buffer_free(&walk->path);
}

enum {
  ENDING_BYTES = 48
};

static char *put_count(char *end, const struct walk *walk, enum side side, uint32_t node) {
  uint32_t scale = profile_weight_scale(walk->tree.profiles[side]);
  uint64_t count = walk->tree.nodes[node].self[side];
  if (walk->factors[side] > 0)
    count = (uint64_t)fmin(round((double)count * walk->factors[side]), 0x1p63);
  bool has_fraction = false;
  for (; scale > 1; scale /= 10, count /= 10)
    // Three decimals could be taken for a group of thousands.
    if ((has_fraction |= count % 10 != 0 || (scale == 10000 && count / 10 % 10 != 0)))
      *--end = (char)('0' + count % 10);
  if (has_fraction)
    *--end = '.';
  do
    *--end = (char)('0' + count % 10);
  while (count /= 10);
  *--end = ' ';
  return end;
}

// What follows the task's name, as a string that ends where `room` does.
static const char *ending_of(const struct walk *walk, const struct task *task,
                             char room[ENDING_BYTES]) {
  if (!task->is_line)
    return ";";
  room[ENDING_BYTES - 2] = '\n';
  room[ENDING_BYTES - 1] = 0;
  char *start = put_count(room + ENDING_BYTES - 2, walk, SIDE_NEW, task->node);
  return walk->tree.profiles[SIDE_OLD] ? put_count(start, walk, SIDE_OLD, task->node) : start;
}

static const char *name_of(const struct walk *walk, const struct task *task) {
  return walk->tree.frames.all[walk->tree.nodes[task->node].frame].name;
}

// Orders siblings from last to first.
static int compare_tasks(const void *left, const void *right, void *walk) {
  const char *a = name_of(walk, left), *b = name_of(walk, right);
  char rooms[2][ENDING_BYTES];
  for (bool a_ended = false, b_ended = false;; a++, b++) {
    if (!*a && !a_ended) {
      a = ending_of(walk, left, rooms[0]);
      a_ended = true;
    }
    if (!*b && !b_ended) {
      b = ending_of(walk, right, rooms[1]);
      b_ended = true;
    }
    if (*a != *b || !*a)
      return (unsigned char)*b - (unsigned char)*a;
  }
}

static bool has_line(const struct call_node *node) {
  return node->self[SIDE_NEW] || node->self[SIDE_OLD];
}

static int plan_children(struct walk *walk, uint32_t parent) {
  const struct call_node *nodes = walk->tree.nodes;
  size_t first = walk->task_count;
  for (uint32_t child = nodes[parent].first_child; child; child = nodes[child].next_sibling) {
    if (ARRAY_RESERVE(walk->tasks, walk->task_capacity, walk->task_count + 2) < 0)
      return -ENOMEM;
    if (nodes[child].first_child)
      walk->tasks[walk->task_count++] = (struct task){child, (uint32_t)walk->path.size, false};
    if (has_line(&nodes[child]))
      walk->tasks[walk->task_count++] = (struct task){child, (uint32_t)walk->path.size, true};
  }
  if (walk->task_count > first + 1)
    qsort_r(walk->tasks + first, walk->task_count - first, sizeof *walk->tasks, compare_tasks,
            walk);
  return 0;
}

// Each name, with the byte after it, appears once for every line at or below its node.
static int reserve_output(struct walk *walk, struct buffer *out) {
  const struct call_tree *tree = &walk->tree;
  walk->name_sizes = calloc(tree->frames.count + 1, sizeof *walk->name_sizes);
  AUTO_FREE uint32_t *lines = calloc(tree->node_count, sizeof *lines);
  if (!walk->name_sizes || !lines)
    return -ENOMEM;
  for (uint32_t i = 0; i < tree->frames.count; i++)
    walk->name_sizes[i] = (uint32_t)strlen(tree->frames.all[i].name);
  uint64_t size = 0;
  for (uint32_t i = tree->node_count; i-- > 1;) {
    if (tree->nodes[i].depth > LIMIT_INPUT_STACK_FRAMES)
      return -EFBIG;
    lines[i] += has_line(&tree->nodes[i]);
    lines[tree->nodes[i].parent] += lines[i];
    size += (uint64_t)lines[i] * (walk->name_sizes[tree->nodes[i].frame] + 1);
  }
  size += (uint64_t)lines[0] * ENDING_BYTES;
  if (!profile_bytes_fit(size))
    return -EFBIG;
  uint8_t *room = buffer_reserve(out, size);
  if (!room)
    return -ENOMEM;
  // Page faults are half the cost of a first write, and taking them at once halves that.
  size_t offset = (uintptr_t)room % (size_t)getpagesize();
  madvise(room - offset, size + offset, MADV_POPULATE_WRITE);
  return 0;
}

static int append_lines(struct walk *walk, struct buffer *out) {
  int result = plan_children(walk, 0);
  while (result == 0 && walk->task_count) {
    struct task task = walk->tasks[--walk->task_count];
    char room[ENDING_BYTES];
    walk->path.size = task.prefix_size;
    buffer_append(&walk->path, name_of(walk, &task),
                  walk->name_sizes[walk->tree.nodes[task.node].frame]);
    buffer_append_text(&walk->path, ending_of(walk, &task, room));
    if (walk->path.failed || walk->path.size > LIMIT_INPUT_PIECE_BYTES)
      result = -ENOMEM;
    else if (task.is_line)
      buffer_append(out, walk->path.data, walk->path.size);
    else
      result = plan_children(walk, task.node);
  }
  return result;
}

// The two counts of a line are subtracted, so they must be on one scale, even at unequal rates.
static void choose_factors(struct walk *walk) {
  const struct profile *const *profiles = walk->tree.profiles;
  struct comparison comparison = comparison_make(profiles[SIDE_NEW], profiles[SIDE_OLD]);
  double units[SIDE_COUNT];
  for (int side = 0; side < SIDE_COUNT; side++)
    units[side] = comparison.sides[side].weight > 0
                      ? comparison.sides[side].scale * profile_weight_scale(profiles[side])
                      : 0;
  double least = fmin(units[SIDE_NEW], units[SIDE_OLD]);
  for (int side = 0; least > 0 && side < SIDE_COUNT; side++)
    walk->factors[side] = units[side] > 1.01 * least ? units[side] / least : 0;
}

int folded_write(const struct profile *profile, const struct profile *old, struct buffer *out,
                 struct error *error) {
  CLEANUP(walk_free) struct walk walk = {0};
  int result = call_tree_build(&walk.tree, profile, old, TREE_FOLDED, error);
  if (result < 0)
    return result;
  if (old && !profile_info(profile)->compares_shares)
    choose_factors(&walk);
  result = reserve_output(&walk, out);
  if (result == -EFBIG)
    return ERROR(error, result, "the folded stacks would be too large");
  if (result < 0 || append_lines(&walk, out) < 0)
    return ERROR(error, -ENOMEM, "out of memory");
  return 0;
}
