#include "backends/debug/sites.h"

#include "backends/debug/debug_system.h"
#include "backends/debug/watchdog.h"
#include <errno.h>
#include <sys/mman.h>

int sites_open(struct sites *sites, uint32_t pid, uint32_t tid) {
  AUTO_CLOSE int fd = debug_memory_open(tid);
  if (fd < 0)
    return fd;
  struct site_table *table =
      mmap(NULL, sizeof *table, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (table == MAP_FAILED)
    return -ENOMEM;
  *sites = (struct sites){table, pid, fd_take(&fd), -1, .can_trap = cpu_can_trap(tid)};
  return 0;
}

void sites_close(struct sites *sites) {
  if (!sites->table)
    return;
  sites_disarm(sites);
  sites->table->count = 0;
  sites->table->has_watchpoints = false;
  fd_close(&sites->watchdog_fd);
  fd_close(&sites->memory_fd);
  munmap(sites->table, sizeof *sites->table);
  sites->table = NULL;
}

int sites_guard(struct sites *sites) {
  if (!sites->table)
    return -ESRCH;
  if (sites->watchdog_fd < 0)
    sites->watchdog_fd = watchdog_start(sites->pid, sites->table, sites->memory_fd);
  return MIN(sites->watchdog_fd, 0);
}

static const cpu_code trap = CPU_TRAP_CODE;

struct site *sites_find(const struct sites *sites, uint64_t address) {
  for (uint32_t i = 0; sites->table && i < sites->table->count; i++)
    if (sites->table->sites[i].address == address && sites->table->sites[i].users)
      return &sites->table->sites[i];
  return NULL;
}

static struct site *site_place(struct site_table *table, uint64_t address) {
  struct site *unused = NULL;
  SITES_FOR_EACH(site, table) {
    if (site->address == address)
      return site;
    if (!site->users && !unused)
      unused = site;
  }
  return table->count < LIMIT_DEBUG_SITES ? &table->sites[table->count] : unused;
}

int sites_acquire(struct sites *sites, uint64_t address) {
  int result = sites_guard(sites);
  if (result < 0)
    return result;
  if (!sites->can_trap || address % sizeof trap)
    return sites->can_trap ? -EINVAL : -ENOEXEC;
  struct site_table *table = sites->table;
  struct site *site = site_place(table, address);
  if (!site)
    return -ENOSPC;
  bool is_new = site == table->sites + table->count;
  if (is_new || !site->users) {
    cpu_code original;
    if (debug_memory_read(sites->memory_fd, address, &original, sizeof original) != sizeof original)
      return -EFAULT;
    *site = (struct site){.address = address, .original = original};
    table->count += is_new;
    if (sites->is_armed)
      site_insert(site, sites->memory_fd);
    if (sites->is_armed ? !site->is_inserted : !site_is_writable(site, sites->memory_fd))
      return -EFAULT;
  }
  site->users++;
  return 0;
}

void sites_release(struct sites *sites, uint64_t address) {
  struct site *site = sites_find(sites, address);
  if (site && --site->users == 0)
    site_lift(site, sites->memory_fd);
}

void sites_arm(struct sites *sites) {
  if (!sites->table)
    return;
  sites->is_armed = true;
  SITES_FOR_EACH(site, sites->table) {
    if (site->users)
      site_insert(site, sites->memory_fd);
  }
}

void sites_disarm(struct sites *sites) {
  if (!sites->is_armed)
    return;
  sites->is_armed = false;
  SITES_FOR_EACH(site, sites->table) site_lift(site, sites->memory_fd);
}

void sites_lift(struct sites *sites, uint64_t start, uint64_t end) {
  for (uint32_t i = 0; sites->table && i < sites->table->count; i++)
    if (sites->table->sites[i].address - start < end - start)
      site_lift(&sites->table->sites[i], sites->memory_fd);
}

void sites_collect(struct sites *sites) {
  struct site_table *table = sites->table;
  for (uint32_t i = table ? table->count : 0; i-- > 0;)
    if (!table->sites[i].users) {
      table->sites[i] = table->sites[table->count - 1];
      table->count--;
    }
}

// The bytes that a site and a range of memory have in common.
struct overlap {
  size_t in_site, in_range, size;
};

static struct overlap site_overlap(const struct site *site, uint64_t address, size_t size) {
  uint64_t start = MAX(site->address, address);
  uint64_t in_site = start - site->address, in_range = start - address;
  if (in_site >= sizeof trap || in_range >= size)
    return (struct overlap){0};
  return (struct overlap){in_site, in_range, MIN(sizeof trap - in_site, size - in_range)};
}

size_t sites_read(const struct sites *sites, uint64_t address, void *out, size_t size) {
  if (!sites->table)
    return 0;
  uint8_t *bytes = out;
  size_t got = debug_memory_read(sites->memory_fd, address, bytes, size);
  SITES_FOR_EACH(site, sites->table) {
    struct overlap part = site_overlap(site, address, got);
    if (part.size && site->is_inserted &&
        memcmp(bytes + part.in_range, (const uint8_t *)&trap + part.in_site, part.size) == 0)
      memcpy(bytes + part.in_range, (const uint8_t *)&site->original + part.in_site, part.size);
  }
  return got;
}

size_t sites_write(struct sites *sites, uint64_t address, uint8_t *data, size_t size) {
  if (!sites->table)
    return 0;
  SITES_FOR_EACH(site, sites->table) {
    struct overlap part = site_overlap(site, address, size);
    memcpy((uint8_t *)&site->original + part.in_site, data + part.in_range, part.size);
    if (site->is_inserted)
      memcpy(data + part.in_range, (const uint8_t *)&trap + part.in_site, part.size);
  }
  return debug_memory_write(sites->memory_fd, address, data, size);
}
