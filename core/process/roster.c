#include "process/roster.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/list.h"
#include "base/table.h"
#include "base/text.h"
#include "process/line_reader.h"
#include <dirent.h>
#include <fcntl.h>

// Limit: levels below a target cgroup. Past it: deeper threads are not listed.
#define LIMIT_CGROUP_DEPTH 32U

enum {
  // A pid is given out a moment before /proc shows it, so a scan can miss it.
  RESCAN_INTERVAL_MS = 50
};

// A process of the machine, whether the target's or not.
struct member {
  struct list link;        // in `members`, least recently scanned first
  struct list follow_link; // in `followed`, if it is the target's
  uint32_t pid;
  uint64_t scan, start_boot_ns;
};

struct roster {
  const struct target *target;
  enum {
    PHASE_IDLE,
    PHASE_SCANNING,
    PHASE_SWEEPING,
    PHASE_LISTING
  } phase;
  struct proc_ids processes, threads;
  uint32_t pid; // whose threads are being listed
  size_t tid_index;

  struct table by_pid;
  struct list members, followed, *next_followed;
  uint64_t scan, scanned_ns, newest_pid, start_boot_ns;

  DIR *folders[LIMIT_CGROUP_DEPTH];
  size_t depth;
  struct line_reader lines;
};

static struct member *member_add(struct roster *roster, uint32_t pid) {
  struct member *member = calloc(1, sizeof *member);
  if (!member || table_put(&roster->by_pid, pid, member) < 0) {
    free(member);
    return NULL;
  }
  member->pid = pid;
  list_append(&roster->members, &member->link);
  return member;
}

static void member_free(struct roster *roster, struct member *member) {
  table_remove(&roster->by_pid, member->pid);
  list_remove(&member->link);
  list_remove(&member->follow_link);
  free(member);
}

struct roster *roster_new(const struct target *target) {
  struct roster *roster = calloc(1, sizeof *roster);
  if (!roster)
    return NULL;
  roster->target = target;
  roster->processes.fd = roster->threads.fd = roster->lines.fd = -1;
  roster->start_boot_ns = clock_read_ns(CLOCK_BOOTTIME);
  list_init(&roster->members);
  list_init(&roster->followed);
  for (size_t i = 0; i < target->process_count; i++) {
    struct member *member = member_add(roster, target->processes[i].pid);
    if (!member) {
      roster_free(roster);
      return NULL;
    }
    list_append(&roster->followed, &member->follow_link);
  }
  return roster;
}

void roster_free(struct roster *roster) {
  if (!roster)
    return;
  proc_ids_close(&roster->processes);
  proc_ids_close(&roster->threads);
  line_reader_close(&roster->lines);
  while (roster->depth)
    closedir(roster->folders[--roster->depth]);
  TABLE_FOR_EACH (entry, &roster->by_pid)
    free(entry->value);
  table_free(&roster->by_pid);
  free(roster);
}

static void cgroup_enter(struct roster *roster, int parent_fd, const char *name) {
  if (roster->depth == LIMIT_CGROUP_DEPTH)
    return;
  int fd = openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR *folder = fd < 0 ? NULL : fdopendir(fd);
  if (!folder) {
    fd_close(&fd);
    return;
  }
  roster->folders[roster->depth++] = folder;
  if (line_reader_open(&roster->lines, "/proc/self/fd/%d/cgroup.threads", fd) < 0)
    line_reader_open(&roster->lines, "/proc/self/fd/%d/tasks", fd);
}

static enum roster_step next_in_cgroup(struct roster *roster, uint32_t *tid) {
  if (!roster->depth)
    return ROSTER_END;
  char *line;
  if (roster->lines.fd >= 0 && line_reader_next(&roster->lines, &line) > 0) {
    uint64_t id = 0;
    text_to_u64(line, INT32_MAX, &id);
    *tid = (uint32_t)id;
    return id ? ROSTER_THREAD : ROSTER_WORKING;
  }
  line_reader_close(&roster->lines);
  DIR *folder = roster->folders[roster->depth - 1];
  const struct dirent *entry = readdir(folder);
  if (!entry)
    closedir(roster->folders[--roster->depth]);
  else if (entry->d_type == DT_DIR && strcmp(entry->d_name, ".") != 0 &&
           strcmp(entry->d_name, "..") != 0)
    cgroup_enter(roster, dirfd(folder), entry->d_name);
  return ROSTER_WORKING;
}

// /proc/loadavg ends with the last pid given out, and is far cheaper than a scan.
static bool needs_scan(struct roster *roster) {
  char text[128];
  const char *last =
      file_read_text(text, sizeof text, "/proc/loadavg") > 0 ? strrchr(text, ' ') : NULL;
  uint64_t newest_pid = last ? strtoull(last, NULL, 10) : 0, now_ns = clock_now_ns();
  if (newest_pid == roster->newest_pid &&
      now_ns < roster->scanned_ns + RESCAN_INTERVAL_MS * NS_PER_MS)
    return false;
  roster->newest_pid = newest_pid;
  roster->scanned_ns = now_ns;
  return true;
}

// Children from before the capture are not the target's. Start times are rounded down to a tick.
static void follow_if_new_child(struct roster *roster, struct member *member) {
  struct proc_stat stat;
  if (proc_thread_stat_read(member->pid, member->pid, &stat) < 0)
    return;
  uint64_t tick_ns = NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK);
  const struct member *parent = table_get(&roster->by_pid, stat.parent_pid);
  if (parent && list_is_linked(&parent->follow_link) &&
      stat.start_boot_ns + tick_ns > roster->start_boot_ns) {
    member->start_boot_ns = stat.start_boot_ns;
    list_append(&roster->followed, &member->follow_link);
  }
}

static bool scan_next(struct roster *roster) {
  uint32_t pid = proc_ids_next(&roster->processes);
  if (!pid) {
    proc_ids_close(&roster->processes);
    return false;
  }
  struct member *member = table_get(&roster->by_pid, pid);
  if (!member && (member = member_add(roster, pid)))
    follow_if_new_child(roster, member);
  if (member) {
    member->scan = roster->scan;
    list_remove(&member->link);
    list_append(&roster->members, &member->link);
  }
  return true;
}

static bool sweep_next(struct roster *roster) {
  struct member *oldest = CONTAINER_OF(roster->members.next, struct member, link);
  if (list_is_empty(&roster->members) || oldest->scan == roster->scan)
    return false;
  member_free(roster, oldest);
  return true;
}

// 0 at the end. A pid that has gone to another process is passed over.
static uint32_t next_followed(struct roster *roster, bool *is_alive) {
  if (roster->next_followed == &roster->followed)
    return 0;
  struct member *member = CONTAINER_OF(roster->next_followed, struct member, follow_link);
  roster->next_followed = member->follow_link.next;
  struct proc_stat stat;
  int result = proc_thread_stat_read(member->pid, member->pid, &stat);
  if (result == 0 && !member->start_boot_ns)
    member->start_boot_ns = stat.start_boot_ns;
  *is_alive = result == 0 ? member->start_boot_ns == stat.start_boot_ns : !proc_is_gone(result);
  return member->pid;
}

static enum roster_step next_in_processes(struct roster *roster, uint32_t *pid, uint32_t *tid) {
  if (roster->threads.fd >= 0 && (*tid = proc_ids_next(&roster->threads))) {
    *pid = roster->pid;
    return ROSTER_THREAD;
  }
  proc_ids_close(&roster->threads);
  bool is_alive = true;
  roster->pid = roster->target->kind == TARGET_SYSTEM ? proc_ids_next(&roster->processes)
                                                      : next_followed(roster, &is_alive);
  if (!roster->pid) {
    proc_ids_close(&roster->processes);
    return ROSTER_END;
  }
  if (is_alive)
    proc_ids_open(&roster->threads, roster->pid);
  return ROSTER_WORKING;
}

static enum roster_step next_named_thread(struct roster *roster, uint32_t *tid) {
  if (roster->tid_index == roster->target->tid_count)
    return ROSTER_END;
  *tid = roster->target->tids[roster->tid_index++];
  return *tid ? ROSTER_THREAD : ROSTER_WORKING;
}

static void begin_listing(struct roster *roster) {
  const struct target *target = roster->target;
  roster->phase = PHASE_LISTING;
  roster->tid_index = 0;
  roster->next_followed = roster->followed.next;
  if (target->kind == TARGET_CGROUP)
    cgroup_enter(roster, target->cgroup_fd, ".");
  else if (target->kind == TARGET_SYSTEM)
    proc_ids_open(&roster->processes, 0);
}

enum roster_step roster_next(struct roster *roster, uint32_t *pid, uint32_t *tid) {
  const struct target *target = roster->target;
  *pid = *tid = 0;
  switch (roster->phase) {
  case PHASE_IDLE:
    if (target->kind == TARGET_TASKS && target->inherit && !target->tid_count &&
        needs_scan(roster) && proc_ids_open(&roster->processes, 0) == 0) {
      roster->scan++;
      roster->phase = PHASE_SCANNING;
    } else {
      begin_listing(roster);
    }
    return ROSTER_WORKING;
  case PHASE_SCANNING:
    if (!scan_next(roster))
      roster->phase = PHASE_SWEEPING;
    return ROSTER_WORKING;
  case PHASE_SWEEPING:
    if (!sweep_next(roster))
      begin_listing(roster);
    return ROSTER_WORKING;
  case PHASE_LISTING:
    break;
  }
  enum roster_step step = target->kind == TARGET_CGROUP ? next_in_cgroup(roster, tid)
                          : target->tid_count           ? next_named_thread(roster, tid)
                                                        : next_in_processes(roster, pid, tid);
  if (step == ROSTER_END)
    roster->phase = PHASE_IDLE;
  return step;
}
