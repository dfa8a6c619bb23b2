#include "backends/interrupter/idle_watch.h"

#include <sys/resource.h>

// Limit: idle threads checked cheaply, or a quarter of the descriptors if less. Past it: each costs
// more at every tick.
#define LIMIT_INTERRUPT_IDLE_THREADS 4096U

static size_t watch_count;

// Sessions and modules need descriptors more than this does.
static size_t watch_limit(void) {
  static size_t limit;
  struct rlimit files;
  if (!limit && getrlimit(RLIMIT_NOFILE, &files) == 0)
    limit = MIN(files.rlim_cur / 4, (rlim_t)LIMIT_INTERRUPT_IDLE_THREADS);
  return limit;
}

bool idle_watch_holds(struct idle_watch *watch) {
  if (watch->fd < 0)
    return false;
  struct thread_usage before = watch->usage;
  watch->usage = thread_usage_reread(watch->fd);
  if (!watch->usage.turns) // gone, and its id may be another's
    idle_watch_end(watch);
  return watch->is_blocked && thread_usage_equals(watch->usage, before);
}

void idle_watch_learn(struct idle_watch *watch, uint32_t pid, uint32_t tid, bool is_blocked) {
  static bool kernel_has_no_usage, has_asked;
  watch->is_blocked = is_blocked;
  if (!has_asked) {
    has_asked = true;
    kernel_has_no_usage = !thread_usage_read((uint32_t)getpid(), (uint32_t)getpid()).turns;
  }
  if (!is_blocked || watch->fd >= 0 || kernel_has_no_usage || watch_count >= watch_limit())
    return;
  watch->fd = thread_usage_open(pid, tid);
  watch_count += watch->fd >= 0;
}

void idle_watch_end(struct idle_watch *watch) {
  watch_count -= watch->fd >= 0;
  fd_close(&watch->fd);
  *watch = IDLE_WATCH_NONE;
}
