#include "backends/sampler/perf_system.h"

#include "backends/sampler/core_pmu.h"
#include "process/procfs.h"
#include <errno.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static bool counts_losses = true;

bool perf_system_counts_losses(void) {
  return counts_losses;
}

static int open_as_given(struct perf_event_attr *attributes, int pid, int cpu,
                         unsigned long flags) {
  attributes->size = sizeof *attributes;
  long fd = syscall(SYS_perf_event_open, attributes, pid, cpu, -1, flags | PERF_FLAG_FD_CLOEXEC);
  return fd < 0 ? -errno : (int)fd;
}

static int open_for_this_kernel(struct perf_event_attr *attributes, int pid, int cpu,
                                unsigned long flags) {
  int fd = counts_losses ? open_as_given(attributes, pid, cpu, flags) : -EINVAL;
  if (fd != -EINVAL)
    return fd;
  struct perf_event_attr older = *attributes;
  older.read_format &= ~(uint64_t)PERF_FORMAT_LOST;
  fd = open_as_given(&older, pid, cpu, flags);
  counts_losses &= fd < 0;
  return fd;
}

int perf_system_open(struct perf_event_attr *attributes, int pid, int cpu, unsigned long flags) {
  enum {
    PMU_SHIFT = 32 // PERF_PMU_TYPE_SHIFT, which older headers lack
  };
  bool is_generic =
      attributes->type == PERF_TYPE_HARDWARE || attributes->type == PERF_TYPE_HW_CACHE;
  int pmu = cpu >= 0 && (is_generic || attributes->type == PERF_TYPE_RAW)
                ? core_pmu_of((unsigned)cpu)
                : -ENOENT;
  if (pmu < 0)
    return pmu == -ENOENT ? open_for_this_kernel(attributes, pid, cpu, flags) : pmu;
  struct perf_event_attr named = *attributes;
  if (is_generic)
    named.config |= (uint64_t)pmu << PMU_SHIFT;
  else
    named.type = (uint32_t)pmu;
  int fd = open_for_this_kernel(&named, pid, cpu, flags);
  // Arm's older drivers take no name, and are chosen by the CPU.
  return fd == -ENOENT && is_generic ? open_for_this_kernel(attributes, pid, cpu, flags) : fd;
}

uint64_t perf_system_id(int fd) {
  uint64_t id = 0;
  ioctl(fd, PERF_EVENT_IOC_ID, &id);
  return id;
}

int perf_system_redirect(int fd, int ring_fd) {
  return ioctl(fd, PERF_EVENT_IOC_SET_OUTPUT, ring_fd) < 0 ? -errno : 0;
}

void perf_system_disable(int fd) {
  ioctl(fd, PERF_EVENT_IOC_DISABLE, 0);
}

void perf_system_set_period(int fd, uint64_t period) {
  ioctl(fd, PERF_EVENT_IOC_PERIOD, &period);
}

int perf_system_read(int fd, uint64_t *words, size_t count) {
  memset(words, 0, count * sizeof *words);
  return read(fd, words, count * sizeof *words) > 0 ? 0 : -EIO;
}

int perf_system_map(int fd, size_t data_size, struct perf_event_mmap_page **page) {
  void *memory =
      mmap(NULL, (size_t)getpagesize() + data_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (memory == MAP_FAILED)
    return -errno;
  *page = memory;
  return 0;
}

void perf_system_unmap(struct perf_event_mmap_page *page, size_t data_size) {
  munmap(page, (size_t)getpagesize() + data_size);
}

size_t perf_system_ring_allowance(void) {
  struct rlimit limit;
  if (proc_has_capability(CAP_IPC_LOCK) || getrlimit(RLIMIT_MEMLOCK, &limit) < 0 ||
      limit.rlim_cur == RLIM_INFINITY)
    return SIZE_MAX;
  long per_cpu_kib = proc_sysctl("kernel/perf_event_mlock_kb", 516);
  return (size_t)limit.rlim_cur + (size_t)(per_cpu_kib * sysconf(_SC_NPROCESSORS_ONLN)) * KIB;
}
