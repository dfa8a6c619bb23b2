#include "process/procfs.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "process/confine.h"
#include "proto/request_limits.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

// The kernel's PF_ flags, as /proc/PID/stat shows them.
enum {
  TASK_FORKED_WITHOUT_EXEC = 0x40,
  TASK_KERNEL_THREAD = 0x200000,
};

int proc_ids_open(struct proc_ids *ids, uint32_t pid) {
  char path[32] = "/proc";
  if (pid)
    snprintf(path, sizeof path, "/proc/%u/task", pid);
  ids->start = ids->end = 0;
  ids->fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  return ids->fd < 0 ? -errno : 0;
}

void proc_ids_close(struct proc_ids *ids) {
  fd_close(&ids->fd);
}

uint32_t proc_ids_next(struct proc_ids *ids) {
  for (;;) {
    if (ids->start == ids->end) {
      ssize_t got = getdents64(ids->fd, ids->bytes, sizeof ids->bytes);
      if (got <= 0)
        return 0;
      ids->start = 0;
      ids->end = (size_t)got;
    }
    const char *entry = ids->bytes + ids->start;
    unsigned short entry_size;
    memcpy(&entry_size, entry + offsetof(struct dirent64, d_reclen), sizeof entry_size);
    ids->start += entry_size;
    uint64_t id;
    if (text_to_u64(entry + offsetof(struct dirent64, d_name), INT32_MAX, &id) == 0)
      return (uint32_t)id;
  }
}

bool proc_any_fd(uint32_t pid, bool (*matches)(int folder, const char *name, const void *wanted),
                 const void *wanted) {
  char path[32];
  snprintf(path, sizeof path, "/proc/%u/fd", pid);
  DIR *folder = opendir(path);
  if (!folder)
    return false;
  bool found = false;
  for (const struct dirent *entry; !found && (entry = readdir(folder));)
    found = entry->d_name[0] != '.' && matches(dirfd(folder), entry->d_name, wanted);
  closedir(folder);
  return found;
}

int proc_stat_parse(const char *text, struct proc_stat *stat) {
  // The name is the only field that can hold a space or a bracket.
  const char *open = strchr(text, '('), *close = strrchr(text, ')');
  if (!open || !close || close < open || close[1] != ' ' || !close[2])
    return -EBADMSG;
  text_copy(stat->comm, MIN(sizeof stat->comm, (size_t)(close - open)), open + 1);
  stat->state = close[2];

  // Numbered as in proc(5).
  enum {
    NEEDED_FIELDS = 25
  };
  uint64_t fields[40] = {0};
  char *at = (char *)close + 3;
  for (size_t i = 4; i < ARRAY_SIZE(fields) && (i < NEEDED_FIELDS || *at == ' '); i++) {
    if (*at != ' ')
      return -EBADMSG;
    fields[i] = strtoull(at, &at, 10);
  }
  uint64_t tick_ns = NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK);
  stat->parent_pid = (uint32_t)fields[4];
  stat->cpu_ns = (fields[14] + fields[15]) * tick_ns;
  stat->children_cpu_ns = (fields[16] + fields[17]) * tick_ns;
  stat->kernel_ns = fields[15] * tick_ns;
  stat->children_kernel_ns = fields[17] * tick_ns;
  stat->threads = (uint32_t)fields[20];
  stat->start_boot_ns = fields[22] * tick_ns;
  stat->rss_bytes = fields[24] * (uint64_t)getpagesize();
  stat->is_kernel_thread = fields[9] & TASK_KERNEL_THREAD;
  stat->has_execed = !(fields[9] & TASK_FORKED_WITHOUT_EXEC);
  stat->last_cpu = (uint32_t)fields[39];
  return 0;
}

static bool may_wait;

void proc_allow_waits(void) {
  may_wait = true;
}

// An exec takes the lock as it gives the process new memory, which has no code until later. These
// two files take no lock.
bool proc_would_wait(uint32_t id) {
  char text[256], *at = text;
  if (may_wait || file_read_text(text, sizeof text, "/proc/%u/statm", id) <= 0)
    return false;
  uint64_t pages[4]; // in all, resident, shared, and of code
  for (size_t i = 0; i < ARRAY_SIZE(pages); i++)
    pages[i] = strtoull(at, &at, 10);
  return pages[0] && !pages[3] && file_read_text(text, sizeof text, "/proc/%u/status", id) > 0 &&
         !strstr(text, "\nState:\tR");
}

int proc_stat_read(uint32_t pid, struct proc_stat *stat) {
  char text[KIB];
  ssize_t length =
      proc_would_wait(pid) ? -EBUSY : file_read_text(text, sizeof text, "/proc/%u/stat", pid);
  return length < 0 ? (int)length : proc_stat_parse(text, stat);
}

int proc_thread_stat_read(uint32_t pid, uint32_t tid, struct proc_stat *stat) {
  char text[KIB];
  ssize_t length = proc_would_wait(tid)
                       ? -EBUSY
                       : file_read_text(text, sizeof text, "/proc/%u/task/%u/stat", pid, tid);
  return length < 0 ? (int)length : proc_stat_parse(text, stat);
}

int proc_start_unix_ns(uint32_t pid, uint64_t *start_ns) {
  struct proc_stat stat;
  int result = proc_thread_stat_read(pid, pid, &stat);
  if (result == 0)
    *start_ns =
        clock_read_ns(CLOCK_REALTIME) - (clock_read_ns(CLOCK_BOOTTIME) - stat.start_boot_ns);
  return result;
}

int proc_comm_read(uint32_t tid, char *comm, size_t comm_size) {
  char text[80];
  ssize_t length = file_read_text(text, sizeof text, "/proc/%u/comm", tid);
  if (length <= 0)
    return length < 0 ? (int)length : -ESRCH;
  text[length - 1] = 0;
  text_copy(comm, comm_size, text);
  return 0;
}

int proc_status_number(uint32_t id, const char *key, bool last, uint64_t *value) {
  char text[16 * KIB], heading[32];
  ssize_t length = file_read_text(text, sizeof text, "/proc/%u/status", id);
  if (length < 0)
    return (int)length;
  snprintf(heading, sizeof heading, "\n%s:", key);
  char *at = strstr(text, heading);
  if (!at)
    return -ENODATA;
  *value = strtoull(at + strlen(heading), &at, 10);
  while (last && *at == '\t')
    *value = strtoull(at + 1, &at, 10);
  return 0;
}

uint64_t proc_own_memory_bytes(const char *key) {
  uint64_t size_kib = 0;
  proc_status_number((uint32_t)getpid(), key, false, &size_kib);
  return size_kib * KIB;
}

// Root in a user namespace has every capability, and none that counts outside it.
static bool is_in_user_namespace(void) {
  char map[64];
  return file_read_text(map, sizeof map, "/proc/self/uid_map") >= 0 && !strstr(map, " 4294967295");
}

bool proc_has_capability(unsigned capability) {
  struct capability_sets sets = {0};
  return !is_in_user_namespace() && capability_sets_read(&sets) == 0 &&
         (sets.effective & CONFINE_CAPABILITY(capability));
}

int64_t proc_monotonic_offset_ns(void) {
  char text[128];
  char *at = file_read_text(text, sizeof text, "/proc/self/timens_offsets") > 0
                 ? strstr(text, "monotonic")
                 : NULL;
  if (!at)
    return 0;
  int64_t seconds = strtoll(at + strlen("monotonic"), &at, 10);
  return seconds * (int64_t)NS_PER_S + strtoll(at, NULL, 10);
}

long proc_sysctl(const char *name, long fallback) {
  char text[32];
  return file_read_text(text, sizeof text, "/proc/sys/%s", name) > 0 ? strtol(text, NULL, 10)
                                                                     : fallback;
}

int cpu_list_parse(const char *text, struct cpu_list *list) {
  *list = (struct cpu_list){0};
  AUTO_FREE char *copy = strdup(text);
  if (!copy)
    return -ENOMEM;
  for (char *rest = copy, *range; (range = strsep(&rest, ","));) {
    char *from = text_trim(strsep(&range, "-"));
    uint64_t first, last;
    if (text_to_u64(from, LIMIT_CPUS - 1, &first) < 0 ||
        text_to_u64(range ? text_trim(range) : from, LIMIT_CPUS - 1, &last) < 0 || last < first)
      return -EINVAL;
    for (uint64_t cpu = first; cpu <= last; cpu++)
      cpu_list_add(list, (unsigned)cpu);
  }
  return 0;
}

int cpu_list_read(const char *which, struct cpu_list *list) {
  char text[LIMIT_CPUS * sizeof "9999"]; // room to list every CPU by itself
  if (file_read_text(text, sizeof text, "/sys/devices/system/cpu/%s", which) <= 0)
    snprintf(text, sizeof text, "0-%ld", sysconf(_SC_NPROCESSORS_CONF) - 1);
  return cpu_list_parse(text, list);
}
