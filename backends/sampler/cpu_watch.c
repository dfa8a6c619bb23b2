#include "backends/sampler/cpu_watch.h"

#include "base/clock.h"
#include "base/file.h"
#include <stdio.h>
#include <sys/stat.h>

enum {
  SHORTEST_SUSPEND_MS = 10
};

// Changes with each hotplug event, of whatever device, and with each suspend. It is never 0.
static uint64_t stamp_read(void) {
  char events[32] = "";
  file_read_text(events, sizeof events, "/sys/kernel/uevent_seqnum");
  uint64_t awake_ns = clock_now_ns();
  uint64_t asleep_ns = clock_read_ns(CLOCK_BOOTTIME) - awake_ns;
  return 1 + (strtoull(events, NULL, 10) << 32) + asleep_ns / (SHORTEST_SUSPEND_MS * NS_PER_MS);
}

// The folder is made anew each time that its CPU comes online, and sysfs numbers files in order.
static uint64_t topology_inode(unsigned cpu) {
  char path[64];
  snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%u/topology", cpu);
  struct stat status;
  return stat(path, &status) == 0 ? status.st_ino : 0;
}

int cpu_watch_look(struct cpu_watch *watch, struct cpu_list *online) {
  struct cpu_watch last = *watch;
  uint64_t stamp = stamp_read();
  int result = cpu_list_read("online", online);
  if (result < 0)
    return result;
  watch->stamp = stamp;
  for (unsigned cpu = 0; stamp != last.stamp && cpu < LIMIT_CPUS; cpu++) {
    uint64_t inode = cpu_list_has(online, cpu) ? topology_inode(cpu) : 0;
    watch->newest_inode = MAX(watch->newest_inode, inode);
    if (inode > last.newest_inode && cpu_list_has(&last.online, cpu))
      online->words[cpu / 64] &= ~(UINT64_C(1) << cpu % 64);
  }
  watch->online = *online;
  return 0;
}
