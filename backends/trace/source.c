#include "backends/trace/source.h"

#include "backends/trace/control.h"
#include "backends/trace/tracefs.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/cursor.h"
#include "stream/driver_pump.h"
#include <errno.h>
#include <inttypes.h>
#include <pb_encode.h>
#include <poll.h>

// Limit: the least kernel buffer for a CPU. Past it: less is refused.
#define LIMIT_TRACE_BUFFER_MIN_BYTES (8 * KIB)
// Limit: kernel buffers, over all CPUs. Past it: refused.
#define LIMIT_TRACE_BUFFER_BYTES (1024 * MIB)

#define PAGE_LENGTH_MASK 0x3fffffffU
#define PAGE_HAS_LOST_COUNT 0x40000000U

enum {
  // An event gets its time a moment before it can be read.
  WATERMARK_LAG_MS = 2,
  DEFAULT_BUFFER_BYTES = 4 * MIB,
  DEFAULT_TOTAL_BYTES = 128 * MIB,
};

struct cpu_buffer {
  int fd;
  struct sonde_job *job;
  struct trace_buffer_description description;
};

// A pass reads each buffer in turn up to the time at which the pass began, then says so in a
// watermark. That bounds the pass, and lets the client merge the CPUs as they come.
struct source {
  const struct sonde_host *host;
  struct driver_pump *pump;
  struct trace_order order;
  struct target *target;
  struct cpu_buffer *buffers;
  size_t buffer_count, buffer_capacity;
  bool is_signalled, has_exited;
  bool is_in_pass, is_last_pass, is_timed_pass;
  size_t position, pass_bytes, thread_position;
  uint64_t pass_start_ns, next_pass_ns;
};

static void source_release(void *context) {
  struct source *source = context;
  for (size_t i = 0; i < source->buffer_count; i++) {
    source->host->job_free(source->buffers[i].job);
    close(source->buffers[i].fd);
  }
  free(source->buffers);
  target_free(source->target);
  free(source);
}

static void target_exited(void *context) {
  struct source *source = context;
  source->has_exited = true; // in case the capture has yet to begin
  driver_pump_stop(source->pump, "exit");
}

static void order_take_target(struct trace_order *order, const struct target *target) {
  order->kind = target->kind;
  order->at_exec = target->at_exec;
  order->inherit = target->inherit;
  order->cpus = target->cpus;
  order->ids_are_threads = target->tid_count;
  order->id_count = target->tid_count ? target->tid_count : target->process_count;
  for (size_t i = 0; i < order->id_count; i++)
    order->ids[i] = target->tid_count ? target->tids[i] : target->processes[i].pid;
}

// The kernel makes a buffer of two or more whole pages, and a spare one for the reader. That counts
// where a page has 64 KiB.
static uint64_t kernel_bytes(uint64_t buffer_bytes) {
  uint64_t page_bytes = (uint64_t)getpagesize();
  return (MAX((buffer_bytes + page_bytes - 1) / page_bytes, 2U) + 1) * page_bytes;
}

static int buffers_admit(struct trace_order *order, struct driver_pump *pump, struct error *error) {
  uint64_t cpus = (uint64_t)MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);
  uint64_t names_bytes = kernel_bytes(TRACE_NAMES_BUFFER_BYTES);
  if (!order->buffer_bytes) {
    // A third leaves as much for the FIFO, and for the next capture.
    uint64_t room = driver_pump_room(pump) / cpus;
    uint64_t share = (room - MIN(room, names_bytes)) / 3;
    uint64_t usual = MIN((uint64_t)DEFAULT_BUFFER_BYTES, DEFAULT_TOTAL_BYTES / cpus);
    order->buffer_bytes = MAX(MIN(share, usual), LIMIT_TRACE_BUFFER_MIN_BYTES);
  }
  if (order->buffer_bytes < LIMIT_TRACE_BUFFER_MIN_BYTES ||
      order->buffer_bytes > LIMIT_TRACE_BUFFER_BYTES / cpus)
    return ERROR(error, -EINVAL,
                 "on this machine each CPU's buffer must be from %u to %" PRIu64 " KiB",
                 LIMIT_TRACE_BUFFER_MIN_BYTES / KIB, LIMIT_TRACE_BUFFER_BYTES / cpus / KIB);
  return driver_pump_admit(pump, (kernel_bytes(order->buffer_bytes) + names_bytes) * cpus, error);
}

static int source_prepare(void *context, struct driver_pump *pump, struct error *error) {
  struct source *source = context;
  struct target *target = source->target;
  source->pump = pump;
  if (target) {
    int result = target_search(target, error);
    if (result < 0 || (result = buffers_admit(&source->order, pump, error)) < 0)
      return result;
    if (target_watch(target, target_exited, source) < 0)
      return ERROR(error, -ENOMEM, "the agent ran out of memory");
    order_take_target(&source->order, target);
  }
  return driver_pump_spawn(pump, &source->order, sizeof source->order,
                           target ? target->cgroup_fd : -1, error);
}

static void buffer_signalled(void *context) {
  struct source *source = context;
  source->is_signalled = true;
  driver_pump_wake(source->pump);
}

static int source_adopt(void *context, int fd, const void *description, struct error *error) {
  struct source *source = context;
  struct sonde_job *job = source->host->job_new(buffer_signalled, source);
  if (!job ||
      ARRAY_RESERVE(source->buffers, source->buffer_capacity, source->buffer_count + 1) < 0) {
    source->host->job_free(job);
    close(fd);
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  }
  source->buffers[source->buffer_count++] =
      (struct cpu_buffer){fd, job, *(const struct trace_buffer_description *)description};
  return 0;
}

// Not every kernel has a descriptor for one thread. One that lives keeps the capture going, so
// the search stops there.
static void source_check_threads(struct source *source) {
  const struct trace_order *order = &source->order;
  for (; order->ids_are_threads && source->thread_position < order->id_count;
       source->thread_position++) {
    uint32_t tid = order->ids[source->thread_position];
    struct proc_stat stat;
    int result = proc_stat_read(tid, &stat);
    if ((!proc_is_gone(result) && (result < 0 || stat.state != 'Z')) ||
        source->host->should_yield())
      return;
    target_thread_exited(source->target, tid);
  }
}

static bool pass_begin(struct source *source, bool is_stopped) {
  uint64_t now_ns = clock_now_ns();
  source->is_timed_pass = now_ns >= source->next_pass_ns;
  if (!is_stopped && !source->is_timed_pass && !source->is_signalled)
    return false;
  if (source->is_timed_pass) {
    // Half, so that the pump's own timer, which is set a little later, is never too early.
    source->next_pass_ns = now_ns + driver_pump_flush_interval_ns(source->pump) / 2;
    source_check_threads(source);
  }
  source->is_in_pass = true;
  source->is_last_pass = is_stopped;
  source->is_signalled = false;
  source->pass_start_ns = is_stopped ? UINT64_MAX : now_ns;
  source->position = source->pass_bytes = 0;
  return true;
}

static int pass_end(struct source *source) {
  source->is_in_pass = false;
  if (source->is_last_pass)
    return DRIVER_READ_END;
  uint8_t time[VARINT_MAX_BYTES];
  const uint8_t *end = varint_put(time, source->pass_start_ns - WATERMARK_LAG_MS * NS_PER_MS);
  driver_pump_put(source->pump, sonde_TraceRecord_TRACE_RECORD_WATERMARK, time,
                  (size_t)(end - time));
  // Some kernels signal for any event at all. There, only the timer makes the next pass.
  bool was_worthwhile = source->is_timed_pass || source->pass_bytes >= KIB;
  // Single-shot, as a repeating poll stalls here. Should one fail, the timer still reads.
  for (size_t i = 0; was_worthwhile && i < source->buffer_count; i++)
    source->host->job_watch(source->buffers[i].job, source->buffers[i].fd, POLLIN, false);
  return DRIVER_READ_MORE;
}

static void buffer_announce(struct source *source, const struct cpu_buffer *buffer) {
  uint8_t bytes[sonde_TraceBuffer_size];
  pb_ostream_t out = pb_ostream_from_buffer(bytes, sizeof bytes);
  pb_encode(&out, sonde_TraceBuffer_fields, &buffer->description.buffer);
  driver_pump_put(source->pump, sonde_TraceRecord_TRACE_RECORD_BUFFER, bytes, out.bytes_written);
}

// Returns the time of the page's first event.
static uint64_t page_put(struct source *source, const struct trace_buffer_description *layout,
                         const uint8_t *page) {
  struct cursor header = cursor_make(page, layout->header_bytes);
  uint64_t time_ns = cursor_u64(&header);
  size_t long_bytes = cursor_left(&header);
  uint32_t commit = cursor_u32(&header);
  size_t size = layout->header_bytes + (commit & PAGE_LENGTH_MASK) +
                (commit & PAGE_HAS_LOST_COUNT ? long_bytes : 0);
  size = MIN(size, layout->page_bytes);
  driver_pump_put(source->pump, sonde_TraceRecord_TRACE_RECORD_PAGE, page, size);
  source->pass_bytes += size;
  return time_ns;
}

static int source_read(void *context, bool is_stopped, struct error *error) {
  uint8_t pages[DRIVER_READ_BYTES];
  struct source *source = context;
  if (source->has_exited)
    driver_pump_stop(source->pump, "exit");
  if (!source->is_in_pass && !pass_begin(source, is_stopped))
    return DRIVER_READ_IDLE;
  if (source->position == source->buffer_count)
    return pass_end(source);

  const struct cpu_buffer *buffer = &source->buffers[source->position];
  size_t page_bytes = buffer->description.page_bytes;
  ssize_t count = tracefs_read_pages(buffer->fd, pages, page_bytes, sizeof pages / page_bytes);
  if (count < 0)
    return ERROR(error, (int)count, "cannot read the trace buffer of CPU %u: %s",
                 buffer->description.buffer.cpu, strerror((int)-count));
  uint64_t time_ns = UINT64_MAX;
  if (count)
    buffer_announce(source, buffer);
  for (size_t i = 0; i < (size_t)count; i++)
    time_ns = page_put(source, &buffer->description, pages + i * page_bytes);
  if (time_ns >= source->pass_start_ns)
    source->position++;
  return DRIVER_READ_MORE;
}

static struct source *source_new(const struct sonde_host *host, struct sonde_call *call,
                                 const sonde_TraceSelector *events, size_t count) {
  struct source *source = calloc(1, sizeof *source);
  if (!source) {
    host->fail(call, -ENOMEM, "the agent ran out of memory");
    return NULL;
  }
  source->host = host;
  memcpy(source->order.events, events, count * sizeof *events);
  source->order.event_count = count;
  return source;
}

static int request_check(const sonde_TraceRequest *request, bool may_read_memory,
                         struct error *error) {
  if (!request->events_count)
    return ERROR(error, -EINVAL, "a trace needs at least one event");
  // Such a filter can guess at what any pointer argument points to.
  for (size_t i = 0; !may_read_memory && i < request->events_count; i++)
    if (strstr(request->events[i].filter, ".ustring"))
      return ERROR(error, -EACCES,
                   "a filter with .ustring reads the target's memory, which needs the right "
                   "'debug'; start the agent with --allow debug");
  if (!request->target.all_processes && !tracefs_shares_our_pids())
    return ERROR(error, -EOPNOTSUPP,
                 "the agent is in a pid namespace, and tracefs knows only the host's pids; run it "
                 "in the host's (docker run --pid=host, or hostPID: true)");
  return 0;
}

void trace_source_start(const struct sonde_host *host, struct sonde_call *call,
                        const sonde_TraceRequest *request) {
  static const struct driver_source kind = {trace_helper_name, source_prepare, source_adopt,
                                            source_read,       source_release, trace_sweeper_name};
  struct source *source = source_new(host, call, request->events, request->events_count);
  if (!source)
    return;
  source->order.buffer_bytes = request->buffer_bytes;
  source->order.has_cpus = request->target.cpus[0];
  source->order.may_read_memory =
      host->session_rights(host->call_session(call)) & SONDE_RIGHT_DEBUG;
  struct error error;
  int result = request_check(request, source->order.may_read_memory, &error);
  if (result < 0 || (result = target_new(&request->target, &source->target, &error)) < 0) {
    source_release(source);
    host->fail(call, result, "%s", error.message);
    return;
  }
  driver_pump_start(host, call, &request->options, &kind, source);
}

void trace_source_list(const struct sonde_host *host, struct sonde_call *call,
                       const sonde_TraceListRequest *request) {
  static const struct driver_source kind = {trace_helper_name, source_prepare,
                                            .release = source_release};
  struct source *source = source_new(host, call, request->events, request->events_count);
  if (!source)
    return;
  source->order.is_listing = true;
  source->order.is_for_stacks = request->for_stacks;
  driver_pump_start(host, call, &(sonde_DriverOptions){0}, &kind, source);
}
