#include "profile/single_sample.h"

#include "base/clock.h"
#include "base/cursor.h"
#include "proto/request_limits.h"
#include <errno.h>
#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum {
  PERIOD_US = 50,
  DATA_BYTES = 128 * KIB, // so that the one sample never wraps around
};

static size_t mapped_size(void) {
  return (size_t)getpagesize() + DATA_BYTES;
}

static int event_open(uint32_t tid, bool excludes_kernel) {
  struct perf_event_attr attributes = {.type = PERF_TYPE_SOFTWARE,
                                       .size = sizeof attributes,
                                       .config = PERF_COUNT_SW_CPU_CLOCK,
                                       .sample_period = PERIOD_US * NS_PER_US,
                                       .sample_type =
                                           PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER,
                                       .disabled = true,
                                       .exclude_kernel = excludes_kernel,
                                       .exclude_hv = true,
                                       .wakeup_events = 1,
                                       .sample_regs_user = arch_perf_register_mask,
                                       .sample_stack_user = LIMIT_STACK_COPY_BYTES};
  return (int)syscall(SYS_perf_event_open, &attributes, (pid_t)tid, -1, -1, PERF_FLAG_FD_CLOEXEC);
}

int single_sample_open(struct single_sample *sample, uint32_t tid) {
  AUTO_CLOSE int fd = event_open(tid, false);
  if (fd < 0 && (fd = event_open(tid, true)) < 0)
    return -errno;
  void *ring = mmap(NULL, mapped_size(), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (ring == MAP_FAILED)
    return -errno;
  *sample = (struct single_sample){ring, fd_take(&fd)};
  int result = ioctl(sample->fd, PERF_EVENT_IOC_REFRESH, 1) < 0 ? -errno : 0;
  if (result < 0)
    single_sample_close(sample);
  return result;
}

void single_sample_close(struct single_sample *sample) {
  if (!sample->ring)
    return;
  munmap(sample->ring, mapped_size());
  fd_close(&sample->fd);
  sample->ring = NULL;
}

static bool sample_parse(struct cursor body, struct raw_sample *raw) {
  uint64_t abi = cursor_u64(&body);
  size_t size = abi ? (size_t)__builtin_popcountll(arch_perf_register_mask) * sizeof(uint64_t) : 0;
  const uint8_t *values = cursor_take(&body, size);
  uint64_t room = cursor_u64(&body);
  const uint8_t *stack = cursor_take(&body, room);
  uint64_t copied = room ? cursor_u64(&body) : 0;
  if (body.failed || copied > room)
    return false;
  *raw = (struct raw_sample){.user_state = abi == PERF_SAMPLE_REGS_ABI_64   ? USER_STATE_NATIVE
                                           : abi == PERF_SAMPLE_REGS_ABI_32 ? USER_STATE_32_BIT
                                                                            : USER_STATE_NONE,
                             .user = {.stack = stack, .stack_size = (size_t)copied},
                             .stack_is_full = copied == room};
  if (raw->user_state == USER_STATE_NATIVE)
    arch_registers_from_perf(&raw->user.registers, values);
  return true;
}

bool single_sample_take(const struct single_sample *sample, struct raw_sample *raw) {
  if (!sample->ring)
    return false;
  uint64_t head = __atomic_load_n(&sample->ring->data_head, __ATOMIC_ACQUIRE);
  struct cursor records =
      cursor_make((const uint8_t *)sample->ring + getpagesize(), (size_t)MIN(head, DATA_BYTES));
  while (cursor_left(&records)) {
    uint32_t type = cursor_u32(&records);
    cursor_u16(&records);
    struct cursor body =
        cursor_slice(&records, cursor_u16(&records) - sizeof(struct perf_event_header));
    if (type == PERF_RECORD_SAMPLE)
      return sample_parse(body, raw);
  }
  return false;
}
