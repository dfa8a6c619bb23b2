#include "bench/bare_sample.h"

#include "base/clock.h"
#include "bench/results.h"
#include <errno.h>
#include <linux/perf_event.h>
#include <math.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum {
  RING_BYTES = 64 * KIB,
  MOST_TIMED_SAMPLES = 512,
  OVERTIME_S = 5,
};

static size_t ring_size(void) {
  size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
  return page_bytes + MAX(page_bytes, (size_t)RING_BYTES);
}

static int ring_open(struct bare_ring *ring, pid_t pid, int cpu, uint32_t hz, struct error *error) {
  AUTO_CLOSE int fd = -1;
  // With the kernel, or else without.
  for (unsigned choice = 0; choice < 2 && fd < 0; choice++) {
    struct perf_event_attr attributes = {
        .size = sizeof attributes,
        .type = PERF_TYPE_SOFTWARE,
        .config = PERF_COUNT_SW_CPU_CLOCK,
        .sample_freq = hz,
        .sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME,
        .freq = 1,
        .inherit = cpu >= 0,
        .exclude_kernel = choice == 1,
        .exclude_hv = choice == 1,
    };
    fd = (int)syscall(SYS_perf_event_open, &attributes, pid, cpu, -1, PERF_FLAG_FD_CLOEXEC);
  }
  // A ring that is mapped read-only overwrites itself, so it never fills.
  void *page = fd < 0 ? MAP_FAILED : mmap(NULL, ring_size(), PROT_READ, MAP_SHARED, fd, 0);
  if (page == MAP_FAILED)
    return ERROR(error, -errno, "cannot sample at %u Hz: %m; see `sonde doctor`", hz);
  *ring = (struct bare_ring){fd_take(&fd), page};
  return 0;
}

static void ring_close(struct bare_ring *ring) {
  munmap(ring->page, ring_size());
  close(ring->fd);
}

int bare_sampler_attach(struct bare_sampler *sampler, pid_t pid, uint32_t hz, struct error *error) {
  int cpus = (int)sysconf(_SC_NPROCESSORS_CONF);
  sampler->rings = calloc((size_t)cpus, sizeof *sampler->rings);
  if (!sampler->rings)
    return ERROR(error, -ENOMEM, "out of memory");
  for (int cpu = 0; cpu < cpus; cpu++) {
    int result = ring_open(&sampler->rings[sampler->count], pid, cpu, hz, error);
    if (result < 0 && result != -ENODEV)
      return result;
    sampler->count += result == 0;
  }
  return 0;
}

void bare_sampler_free(struct bare_sampler *sampler) {
  while (sampler->count)
    ring_close(&sampler->rings[--sampler->count]);
  free(sampler->rings);
}

bool bare_may_sample_kernel(void) {
  struct perf_event_attr attributes = {
      .size = sizeof attributes, .type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_DUMMY};
  AUTO_CLOSE int fd =
      (int)syscall(SYS_perf_event_open, &attributes, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
  return fd >= 0;
}

int bare_sample_time(uint32_t hz, double seconds, double *time_us, struct error *error) {
  struct bare_ring ring = {0};
  int result = ring_open(&ring, 0, -1, hz, error);
  if (result < 0 || !ring.page)
    return result;
  const volatile __u64 *head = &((struct perf_event_mmap_page *)ring.page)->data_head;
  double jumps_us[MOST_TIMED_SAMPLES];
  size_t count = 0;
  uint64_t earlier_ns = clock_now_ns(), seen = *head;
  uint64_t end_ns = earlier_ns + (uint64_t)(seconds * 1e9);
  // On a busy machine, the time can pass before this thread has run for one period.
  while (count < MOST_TIMED_SAMPLES && earlier_ns < end_ns + (count ? 0 : OVERTIME_S * NS_PER_S)) {
    // The sample came between two looks at the head, and so between the times around them.
    uint64_t now_ns = clock_now_ns(), latest = *head;
    if (latest != seen)
      jumps_us[count++] = (double)(clock_now_ns() - earlier_ns) / 1e3;
    seen = latest;
    earlier_ns = now_ns;
  }
  ring_close(&ring);
  *time_us = count ? bench_summarize(jumps_us, count).median : NAN;
  return 0;
}
