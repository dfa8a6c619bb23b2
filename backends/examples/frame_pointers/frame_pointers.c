// A module for sonded that adds the source "fp". It copies only 2 KiB of each stack and takes the
// rest from frame pointers, so its samples are thirty times smaller than the perf source's.
//
// To stay short it samples only user code, gives each thread one ring, and follows no thread that
// starts later. It ignores -C.
#include <asm/perf_regs.h>
#include <errno.h>
#include <linux/perf_event.h>
#include <poll.h>
#include <sonde/source.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <time.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum {
  DEFAULT_HZ = 999,
  MOST_HZ = 20000,
  MOST_THREADS = 32,
  COPY_BYTES = 2048,
  RING_BYTES = 256 * 1024,
  PC = -1,
};

// perf's numbers, in its order, and DWARF's.
static const struct {
  int perf, dwarf;
} registers[] = {
#ifdef __x86_64__
    {PERF_REG_X86_BP, 6}, {PERF_REG_X86_SP, 7}, {PERF_REG_X86_IP, PC}
#else
    {PERF_REG_ARM64_X29, 29},
    {PERF_REG_ARM64_LR, 30},
    {PERF_REG_ARM64_SP, 31},
    {PERF_REG_ARM64_PC, PC}
#endif
};

struct ring {
  int fd;
  struct perf_event_mmap_page *page;
  struct sonde_job *job;
};

struct sampler {
  struct sonde_source *source;
  const struct sonde_capture *capture;
  uint64_t period_ns;
  struct ring rings[MOST_THREADS];
  size_t ring_count;
  uint64_t record[UINT16_MAX / 8 + 1];
};

static const struct sonde_host *host;
static const struct sonde_source_host *agent;

static int describe(void *context, struct sonde_source *source, const struct sonde_capture *capture,
                    struct sonde_source_description *description) {
  struct sampler *sampler = context;
  sampler->source = source;
  sampler->capture = capture;
  if (capture->target != SONDE_TARGET_THREADS || capture->event[0] || capture->period ||
      capture->wall_clock || capture->hz > MOST_HZ)
    return agent->fail(source, -EINVAL, "it samples only processes, by CPU time, at up to %d Hz",
                       MOST_HZ);
  *description = (struct sonde_source_description){
      "cpu-clock", 1000000000 / (capture->hz ? capture->hz : DEFAULT_HZ), RING_BYTES};
  return 0;
}

static void ring_signalled(void *context) {
  agent->wake(((struct sampler *)context)->source);
}

static int follow_thread(struct sampler *sampler, uint32_t tid) {
  struct perf_event_attr attributes = {
      .type = PERF_TYPE_SOFTWARE,
      .size = sizeof attributes,
      .config = PERF_COUNT_SW_CPU_CLOCK,
      .sample_period = sampler->period_ns,
      .sample_type = PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_CALLCHAIN |
                     PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER,
      .sample_stack_user = COPY_BYTES,
      .disabled = sampler->capture->at_exec,
      .enable_on_exec = sampler->capture->at_exec,
      .exclude_kernel = 1,
      .exclude_callchain_kernel = 1,
      .mmap = 1,
      .mmap2 = 1,
      .comm = 1,
      .comm_exec = 1,
      .use_clockid = 1,
      .clockid = CLOCK_MONOTONIC,
      .watermark = 1,
      .wakeup_watermark = RING_BYTES / 4,
  };
  for (size_t i = 0; i < COUNT(registers); i++)
    attributes.sample_regs_user |= UINT64_C(1) << registers[i].perf;
  if (sampler->ring_count == MOST_THREADS)
    return agent->fail(sampler->source, -E2BIG, "it follows at most %d threads", MOST_THREADS);
  int fd = (int)syscall(SYS_perf_event_open, &attributes, tid, -1, -1, PERF_FLAG_FD_CLOEXEC);
  if (fd < 0)
    return errno == ESRCH ? 0 : agent->fail(sampler->source, -errno, "thread %u: %m", tid);
  struct ring *ring = &sampler->rings[sampler->ring_count++];
  *ring = (struct ring){
      fd, mmap(NULL, (size_t)getpagesize() + RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0),
      host->job_new(ring_signalled, sampler)};
  if (ring->page == MAP_FAILED || !ring->job)
    return agent->fail(sampler->source, -ENOMEM, "no room for a ring; see ulimit -l");
  return host->job_watch(ring->job, fd, POLLIN, true);
}

static int open_rings(void *context) {
  struct sampler *sampler = context;
  sampler->period_ns = agent->period_ns(sampler->source);
  uint32_t pid, tid;
  int result = agent->next_thread(sampler->source, &pid, &tid);
  if (result <= 0)
    return result;
  result = follow_thread(sampler, tid);
  return result < 0 ? result : -EAGAIN;
}

static int yield_sample(struct sampler *sampler, uint32_t pid, uint32_t tid, const uint64_t *at) {
  struct sonde_sample sample = {sizeof sample, .pid = pid, .tid = tid,
                                .weight = sampler->period_ns};
  sample.time_ns = *at++ + (uint64_t)sampler->capture->kernel_clock_offset_ns;
  uint64_t depth = *at++;
  if (depth && at[0] == (uint64_t)PERF_CONTEXT_USER) {
    sample.user_chain = at + 1;
    sample.user_depth = depth - 1;
  }
  at += depth;
  if (*at++ != PERF_SAMPLE_REGS_ABI_64) {
    agent->lose(sampler->source, "32_bit_code", 1);
    return 0;
  }
  for (size_t i = 0; i < COUNT(registers); i++, at++)
    if (registers[i].dwarf == PC) {
      sample.pc = *at;
    } else {
      sample.registers[registers[i].dwarf] = *at;
      sample.known_registers |= UINT64_C(1) << registers[i].dwarf;
    }
  uint64_t reserved = *at++;
  sample.stack = at;
  sample.stack_size = reserved ? at[reserved / 8] : 0;
  sample.stack_is_full = sample.stack_size == COPY_BYTES;
  return agent->yield(sampler->source, &sample);
}

// Returns 0 or -EAGAIN.
static int yield_record(struct sampler *sampler, struct perf_event_header header) {
  const uint64_t *words = sampler->record;
  struct sonde_sideband sideband = {sizeof sideband, .pid = (uint32_t)words[1],
                                    .tid = (uint32_t)(words[1] >> 32)};
  switch (header.type) {
  case PERF_RECORD_SAMPLE:
    return yield_sample(sampler, sideband.pid, sideband.tid, words + 2);
  case PERF_RECORD_MMAP2:
    sideband.kind = SONDE_SIDEBAND_MAP;
    sideband.start = words[2];
    sideband.end = words[2] + words[3];
    sideband.offset = words[4];
    sideband.device = makedev((uint32_t)words[5], (uint32_t)(words[5] >> 32));
    sideband.inode = words[6];
    sideband.name = (const char *)(words + 9);
    break;
  case PERF_RECORD_COMM:
    sideband.kind =
        header.misc & PERF_RECORD_MISC_COMM_EXEC ? SONDE_SIDEBAND_EXEC : SONDE_SIDEBAND_RENAME;
    sideband.name = (const char *)(words + 2);
    break;
  case PERF_RECORD_LOST:
    agent->lose(sampler->source, "ring_full", words[2]);
    sideband.kind = SONDE_SIDEBAND_LOST;
    break;
  default:
    return 0;
  }
  return agent->yield_sideband(sampler->source, &sideband);
}

static int read_ring(struct sampler *sampler, struct perf_event_mmap_page *page) {
  const uint64_t *words = (const uint64_t *)((const char *)page + page->data_offset);
  uint64_t head = __atomic_load_n(&page->data_head, __ATOMIC_ACQUIRE);
  for (uint64_t tail = page->data_tail; tail < head;) {
    struct perf_event_header header;
    memcpy(&header, &words[tail % RING_BYTES / 8], sizeof header);
    for (size_t i = 0; i < header.size / 8U; i++)
      sampler->record[i] = words[(tail / 8 + i) % (RING_BYTES / 8)];
    if (yield_record(sampler, header) == -EAGAIN)
      return -EAGAIN;
    tail += header.size;
    __atomic_store_n(&page->data_tail, tail, __ATOMIC_RELEASE);
    if (host->should_yield())
      return -EAGAIN;
  }
  return 0;
}

static int read_rings(void *context) {
  struct sampler *sampler = context;
  for (size_t i = 0; i < sampler->ring_count; i++)
    if (read_ring(sampler, sampler->rings[i].page) < 0)
      return -EAGAIN;
  return 0;
}

static int stop_rings(void *context) {
  struct sampler *sampler = context;
  for (size_t i = 0; i < sampler->ring_count; i++)
    ioctl(sampler->rings[i].fd, PERF_EVENT_IOC_DISABLE, 0);
  return 0;
}

static int close_rings(void *context) {
  struct sampler *sampler = context;
  while (sampler->ring_count) {
    struct ring *ring = &sampler->rings[--sampler->ring_count];
    host->job_free(ring->job);
    if (ring->page != MAP_FAILED)
      munmap(ring->page, (size_t)getpagesize() + RING_BYTES);
    close(ring->fd);
  }
  return 0;
}

static int init(const struct sonde_host *given) {
  static const struct sonde_source_type type = {sizeof type, "fp",       sizeof(struct sampler),
                                                describe,    open_rings, read_rings,
                                                stop_rings,  close_rings};
  if (!SONDE_HOST_HAS(given, sources))
    return -ENOTSUP;
  host = given;
  agent = host->sources;
  return agent->add(&type);
}

__attribute__((visibility("default"))) const struct sonde_backend sonde_backend = {
    SONDE_BACKEND_HEADER,
    .name = "frame_pointers",
    .version = 1,
    .init = init,
};
