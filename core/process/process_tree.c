#include "process/process_tree.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/list.h"
#include "base/table.h"
#include <fcntl.h>
#include <stdio.h>

enum {
  // A pid is given out a moment before /proc shows it, so a scan can miss it.
  RESCAN_INTERVAL_MS = 50
};

// A process of the tree or, where the whole machine must be scanned, any other.
struct member {
  struct list link;  // in `members`, least recently scanned first
  struct list place; // in `followed` if it is in the tree, or in `new` until that is known
  bool is_followed;
  uint32_t pid, parent_pid;
  uint64_t scan, start_boot_ns;
};

struct process_tree {
  enum {
    PHASE_IDLE,
    PHASE_DESCENDING, // instead of the next three, where the kernel lists a thread's children
    PHASE_SCANNING,
    PHASE_PLACING,
    PHASE_SWEEPING,
    PHASE_LISTING
  } phase;
  bool has_descendants, lists_children;
  bool skips_scan; // in the next listing
  uint32_t own_pid;
  struct proc_ids ids; // processes, or the threads of the one that is being descended from
  struct table by_pid;
  struct list members, new, followed, *next_followed;
  uint64_t scan, scanned_ns, newest_pid;
};

struct process_tree *process_tree_new(bool has_descendants) {
  struct process_tree *tree = calloc(1, sizeof *tree);
  if (!tree)
    return NULL;
  tree->has_descendants = has_descendants;
  char text[16];
  tree->lists_children =
      has_descendants && file_read_text(text, sizeof text, "/proc/thread-self/children") >= 0;
  tree->own_pid = (uint32_t)getpid();
  tree->ids.fd = -1;
  list_init(&tree->members);
  list_init(&tree->new);
  list_init(&tree->followed);
  return tree;
}

struct process_tree *process_tree_of(const struct target *target) {
  struct process_tree *tree = process_tree_new(target->inherit && !target->tid_count);
  if (tree)
    tree->skips_scan = target->at_exec;
  for (size_t i = 0; tree && i < target->process_count; i++)
    if (process_tree_add(tree, target->processes[i].pid) < 0) {
      process_tree_free(tree);
      return NULL;
    }
  return tree;
}

void process_tree_free(struct process_tree *tree) {
  if (!tree)
    return;
  proc_ids_close(&tree->ids);
  TABLE_FOR_EACH (entry, &tree->by_pid)
    free(entry->value);
  table_free(&tree->by_pid);
  free(tree);
}

static struct member *member_add(struct process_tree *tree, uint32_t pid) {
  struct member *member = calloc(1, sizeof *member);
  if (!member || table_put(&tree->by_pid, pid, member) < 0) {
    free(member);
    return NULL;
  }
  member->pid = pid;
  member->scan = tree->scan;
  list_append(&tree->members, &member->link);
  return member;
}

static void follow(struct process_tree *tree, struct member *member) {
  list_remove(&member->place);
  list_append(&tree->followed, &member->place);
  member->is_followed = true;
}

int process_tree_add(struct process_tree *tree, uint32_t pid) {
  struct member *member = table_get(&tree->by_pid, pid);
  if (!member && !(member = member_add(tree, pid)))
    return -ENOMEM;
  if (!member->is_followed)
    follow(tree, member);
  return 0;
}

// /proc/loadavg ends with the last pid given out, and is far cheaper than a scan.
static bool needs_scan(struct process_tree *tree) {
  char text[128];
  const char *last =
      file_read_text(text, sizeof text, "/proc/loadavg") > 0 ? strrchr(text, ' ') : NULL;
  uint64_t newest_pid = last ? strtoull(last, NULL, 10) : 0, now_ns = clock_now_ns();
  if (newest_pid == tree->newest_pid && now_ns < tree->scanned_ns + RESCAN_INTERVAL_MS * NS_PER_MS)
    return false;
  tree->newest_pid = newest_pid;
  tree->scanned_ns = now_ns;
  return true;
}

static void add_children(struct process_tree *tree, uint32_t pid, uint32_t tid) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%u/task/%u/children", pid, tid);
  AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
  AUTO_BUFFER struct buffer text = {0};
  if (fd < 0 || file_read_all(fd, &text, SIZE_MAX) < 0 || !text.size)
    return;
  char *at = (char *)buffer_text(&text);
  for (uint32_t child; (child = (uint32_t)strtoul(at, &at, 10));)
    if (child != tree->own_pid)
      process_tree_add(tree, child);
}

static bool descend_next(struct process_tree *tree) {
  if (tree->next_followed == &tree->followed)
    return false;
  uint32_t pid = CONTAINER_OF(tree->next_followed, struct member, place)->pid;
  uint32_t tid =
      tree->ids.fd >= 0 || proc_ids_open(&tree->ids, pid) == 0 ? proc_ids_next(&tree->ids) : 0;
  if (tid) {
    add_children(tree, pid, tid);
  } else {
    proc_ids_close(&tree->ids);
    tree->next_followed = tree->next_followed->next;
  }
  return true;
}

static bool scan_next(struct process_tree *tree) {
  uint32_t pid = proc_ids_next(&tree->ids);
  if (!pid) {
    proc_ids_close(&tree->ids);
    return false;
  }
  struct member *member = table_get(&tree->by_pid, pid);
  struct proc_stat stat;
  if (member) {
    member->scan = tree->scan;
    list_remove(&member->link);
    list_append(&tree->members, &member->link);
  } else if (pid != tree->own_pid && proc_thread_stat_read(pid, pid, &stat) == 0 &&
             (member = member_add(tree, pid))) {
    member->parent_pid = stat.parent_pid;
    member->start_boot_ns = stat.start_boot_ns;
    list_append(&tree->new, &member->place);
  }
  return true;
}

// Pids wrap around, so a scan can meet a child before its parent. The oldest ancestor that is new
// is placed first.
static bool place_next(struct process_tree *tree) {
  if (list_is_empty(&tree->new))
    return false;
  struct member *member = CONTAINER_OF(tree->new.next, struct member, place), *parent;
  for (size_t steps = tree->by_pid.count;
       (parent = table_get(&tree->by_pid, member->parent_pid)) && !parent->is_followed &&
       list_is_linked(&parent->place) && steps;
       steps--)
    member = parent;
  list_remove(&member->place);
  if (parent && parent->is_followed && parent->start_boot_ns <= member->start_boot_ns)
    follow(tree, member);
  return true;
}

static void member_free(struct process_tree *tree, struct member *member) {
  table_remove(&tree->by_pid, member->pid);
  list_remove(&member->link);
  list_remove(&member->place);
  free(member);
}

static bool sweep_next(struct process_tree *tree) {
  struct member *oldest = CONTAINER_OF(tree->members.next, struct member, link);
  if (list_is_empty(&tree->members) || oldest->scan == tree->scan)
    return false;
  member_free(tree, oldest);
  return true;
}

static enum listing_step next_followed(struct process_tree *tree, uint32_t *pid) {
  if (tree->next_followed == &tree->followed) {
    tree->phase = PHASE_IDLE;
    return LISTING_END;
  }
  struct member *member = CONTAINER_OF(tree->next_followed, struct member, place);
  tree->next_followed = member->place.next;
  struct proc_stat stat;
  int result = proc_thread_stat_read(member->pid, member->pid, &stat);
  if (result == 0 && !member->start_boot_ns)
    member->start_boot_ns = stat.start_boot_ns;
  // Its pid may have gone to another process.
  if (result == 0 ? member->start_boot_ns != stat.start_boot_ns : proc_is_gone(result)) {
    member_free(tree, member);
    return LISTING_WORKING;
  }
  *pid = member->pid;
  return LISTING_FOUND;
}

static void begin_listing(struct process_tree *tree) {
  tree->phase = PHASE_LISTING;
  tree->next_followed = tree->followed.next;
  tree->skips_scan = false;
}

static void begin(struct process_tree *tree) {
  bool may_have_grown = tree->has_descendants && !tree->skips_scan && needs_scan(tree);
  begin_listing(tree);
  if (may_have_grown && tree->lists_children) {
    tree->phase = PHASE_DESCENDING;
  } else if (may_have_grown && proc_ids_open(&tree->ids, 0) == 0) {
    tree->scan++;
    tree->phase = PHASE_SCANNING;
  }
}

enum listing_step process_tree_next(struct process_tree *tree, uint32_t *pid) {
  switch (tree->phase) {
  case PHASE_IDLE:
    begin(tree);
    break;
  case PHASE_DESCENDING:
    if (!descend_next(tree))
      begin_listing(tree);
    break;
  case PHASE_SCANNING:
    if (!scan_next(tree))
      tree->phase = PHASE_PLACING;
    break;
  case PHASE_PLACING:
    if (!place_next(tree))
      tree->phase = PHASE_SWEEPING;
    break;
  case PHASE_SWEEPING:
    if (!sweep_next(tree))
      begin_listing(tree);
    break;
  case PHASE_LISTING:
    return next_followed(tree, pid);
  }
  return LISTING_WORKING;
}
