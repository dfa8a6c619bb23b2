#include "backends/trace/control.h"

#include "backends/trace/scope.h"
#include "backends/trace/tracefs.h"
#include "base/array.h"
#include "base/cursor.h"
#include "base/text.h"
#include "proto/frame.h"
#include "proto/request_limits.h"
#include "stream/driver_pump.h"
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

// Limit: kinds of event with `--stacks`, where many system calls count as two. Past it: refused.
#define LIMIT_TRACE_STACK_EVENTS 128U

enum {
  FEW_SYSTEM_CALLS = 32
};

const char trace_helper_name[] = "sonde-tracefs";
const char trace_sweeper_name[] = "sonde-sweeper";

struct event {
  const char *system, *name;
  const sonde_TraceSelector *selector; // NULL unless it was asked for
};

struct open_buffer {
  int fd;
  sonde_TraceBuffer buffer;
};

struct control {
  const struct trace_order *order;
  struct error *error;
  int root;
  struct instance main, names;
  char *catalog; // what `events` points into
  struct event *events;
  size_t event_count, event_capacity;
  struct cpu_list cpus; // that the machine has
  struct open_buffer *buffers;
  size_t buffer_count, buffer_capacity;
  struct buffer text; // the file that was read last
  sonde_TraceStarted started;
};

static int explain(struct control *control, int result, const char *action) {
  return result < 0 ? ERROR(control->error, result, "cannot %s: %s", action, strerror(-result)) : 0;
}

static int catalog_load(struct control *control) {
  int result = tracefs_read(control->root, &control->text, "available_events");
  control->catalog = strdup(buffer_text(&control->text));
  if (result == 0 && !control->catalog)
    result = -ENOMEM;
  for (char *rest = control->catalog, *name; result == 0 && (name = strsep(&rest, "\n"));) {
    const char *system = strsep(&name, ":");
    result = ARRAY_RESERVE(control->events, control->event_capacity, control->event_count + 1);
    if (result == 0 && name)
      control->events[control->event_count++] = (struct event){system, name};
  }
  return explain(control, result, "list the kernel's events");
}

static bool event_matches(const struct event *event, const sonde_TraceSelector *selector) {
  char copy[sizeof selector->pattern], *name = copy;
  TEXT_COPY(copy, selector->pattern);
  const char *first = strsep(&name, ":/");
  bool system_matches = fnmatch(first, event->system, FNM_CASEFOLD) == 0;
  if (!name)
    return system_matches || fnmatch(first, event->name, FNM_CASEFOLD) == 0;
  return (system_matches || !first[0]) &&
         (!name[0] || fnmatch(name, event->name, FNM_CASEFOLD) == 0);
}

// Only names from the kernel's own list ever become paths.
static int events_select(struct control *control) {
  for (size_t i = 0; i < control->order->event_count; i++) {
    const sonde_TraceSelector *selector = &control->order->events[i];
    bool found = false;
    for (size_t j = 0; j < control->event_count; j++) {
      struct event *event = &control->events[j];
      if (!event_matches(event, selector))
        continue;
      found = true;
      const char *earlier = event->selector ? event->selector->filter : "";
      if (earlier[0] && selector->filter[0] && strcmp(earlier, selector->filter) != 0)
        return ERROR(control->error, -EINVAL, "%s:%s has two filters; join them with && or ||",
                     event->system, event->name);
      if (!earlier[0])
        event->selector = selector;
    }
    if (!found)
      return ERROR(control->error, -ENOENT,
                   "this kernel has no event that matches '%s'; `sonde trace --list` shows them",
                   selector->pattern);
  }
  return 0;
}

static bool is_system_call(const struct event *event) {
  return strcmp(event->system, "syscalls") == 0;
}

static int tracepoint_list(struct control *control, const struct event *event) {
  int result =
      tracefs_read(control->root, &control->text, "events/%s/%s/id", event->system, event->name);
  uint8_t id[VARINT_MAX_BYTES];
  const uint8_t *end = varint_put(id, strtoul(buffer_text(&control->text), NULL, 10));
  helper_record(sonde_TraceRecord_TRACE_RECORD_TRACEPOINT, id, (size_t)(end - id));
  return explain(control, result, "read an event's id");
}

// Two tracepoints fire with every system call's events, and each takes long to leave.
static int tracepoints_list(struct control *control) {
  if (!tracefs_shares_our_pids())
    return ERROR(control->error, -EOPNOTSUPP,
                 "--stacks needs an agent in the host's pid namespace");
  size_t calls = 0, count = 0;
  for (size_t i = 0; i < control->event_count; i++)
    calls += control->events[i].selector && is_system_call(&control->events[i]);
  int result = 0;
  for (size_t i = 0; result == 0 && i < control->event_count; i++) {
    const struct event *event = &control->events[i];
    if (calls > FEW_SYSTEM_CALLS && is_system_call(event))
      continue;
    if (event->selector || (calls > FEW_SYSTEM_CALLS && strcmp(event->system, "raw_syscalls") == 0))
      result = count++ == LIMIT_TRACE_STACK_EVENTS
                   ? ERROR(control->error, -E2BIG,
                           "--stacks takes at most %u kinds of event, besides system calls",
                           LIMIT_TRACE_STACK_EVENTS)
                   : tracepoint_list(control, event);
  }
  return result ?: explain(control, helper_tell(HELPER_STARTED, NULL, 0, -1), "answer the agent");
}

static int events_list(struct control *control) {
  if (control->order->is_for_stacks)
    return tracepoints_list(control);
  for (size_t i = 0; i < control->event_count; i++) {
    const struct event *event = &control->events[i];
    buffer_clear(&control->text);
    buffer_printf(&control->text, "%s:%s", event->system, event->name);
    if (control->text.failed)
      return explain(control, -ENOMEM, "list the kernel's events");
    if (event->selector || !control->order->event_count)
      helper_record(sonde_TraceRecord_TRACE_RECORD_EVENT_NAME, control->text.data,
                    control->text.size);
  }
  return explain(control, helper_tell(HELPER_STARTED, NULL, 0, -1), "answer the agent");
}

static bool event_keeps_names(const struct event *event) {
  return strcmp(event->system, "task") == 0 &&
         (strcmp(event->name, "task_newtask") == 0 || strcmp(event->name, "task_rename") == 0);
}

// Recent kernels copy what some arguments of a system call point to, into fields named __X_val.
// Unless X is a name or a path, that is the program's own data, such as what it writes.
static bool format_has_program_data(const char *format) {
  static const char marker[] = "field:__data_loc char[] __";
  for (const char *at = format; (at = strstr(at, marker));) {
    at += strlen(marker);
    size_t length = strcspn(at, ";");
    if (!memmem(at, length, "name", strlen("name")) && !memmem(at, length, "path", strlen("path")))
      return true;
  }
  return false;
}

// The kernel has one switch for all such copies. `text` holds the event's format.
static int event_withhold_memory(struct control *control, const struct event *event) {
  if (control->order->may_read_memory || control->started.omits_memory ||
      strcmp(event->system, "syscalls") != 0 ||
      !format_has_program_data(buffer_text(&control->text)))
    return 0;
  control->started.omits_memory = true;
  return tracefs_write(control->main.fd, "0", "syscall_user_buf_size");
}

static int event_describe(struct control *control, const struct event *event) {
  int result = tracefs_read(control->root, &control->text, "events/%s/%s/format", event->system,
                            event->name);
  AUTO_BUFFER struct buffer record = {0};
  bool is_filtered = event->selector && event->selector->filter[0];
  buffer_append_byte(&record, (event->selector ? sonde_TraceFormatFlag_TRACE_FORMAT_REQUESTED : 0) |
                                  (is_filtered ? sonde_TraceFormatFlag_TRACE_FORMAT_FILTERED : 0));
  buffer_append(&record, event->system, strlen(event->system) + 1);
  buffer_append(&record, control->text.data, control->text.size);
  // Only a recipe for printing, which comes last, can be this long. The fields are enough.
  helper_record(sonde_TraceRecord_TRACE_RECORD_FORMAT, record.data,
                MIN(record.size, LIMIT_FRAME_BODY_BYTES));
  return record.failed ? -ENOMEM : result;
}

static int event_filter(struct control *control, const struct event *event) {
  static const char marker[] = "parse_error: ";
  const char *filter = event->selector->filter;
  int fd = control->main.fd;
  int result = tracefs_write(fd, filter, "events/%s/%s/filter", event->system, event->name);
  if (result == 0)
    return 0;
  tracefs_read(fd, &control->text, "events/%s/%s/filter", event->system, event->name);
  const char *found = strstr(buffer_text(&control->text), marker);
  const char *reason = found ? found + strlen(marker) : strerror(-result);
  return ERROR(control->error, -EINVAL, "the kernel refuses the filter '%s' for %s:%s: %.*s",
               filter, event->system, event->name, (int)strcspn(reason, "\n"), reason);
}

static int events_enable(struct control *control) {
  for (size_t i = 0; i < control->event_count; i++) {
    const struct event *event = &control->events[i];
    if (!event->selector && !event_keeps_names(event))
      continue;
    int result = event->selector && event->selector->filter[0] ? event_filter(control, event) : 0;
    if (result < 0)
      return result;
    result = event_describe(control, event);
    if (result == 0)
      result = event_withhold_memory(control, event);
    if (result == 0 && event->selector)
      result =
          tracefs_write(control->main.fd, "1", "events/%s/%s/enable", event->system, event->name);
    if (result == 0 && event_keeps_names(event))
      result = tracefs_write(control->names.fd, "1", "events/task/%s/enable", event->name);
    if (result < 0)
      return ERROR(control->error, result, "cannot enable %s:%s: %s", event->system, event->name,
                   strerror(-result));
    control->started.event_count += event->selector != NULL;
  }
  return 0;
}

// The strings that events refer to by address. Without them, events show the address.
static void strings_describe(struct control *control) {
  struct buffer *text = &control->text;
  tracefs_read(control->root, text, "printk_formats");
  for (const uint8_t *end;
       text->size && (end = memrchr(text->data, '\n', MIN(text->size, LIMIT_FRAME_BODY_BYTES)));) {
    size_t size = (size_t)(end + 1 - text->data);
    helper_record(sonde_TraceRecord_TRACE_RECORD_STRINGS, text->data, size);
    buffer_consume(text, size);
  }
}

// The number after `key`; 0 if there is none.
static uint64_t number_after(const char *text, const char *key) {
  const char *found = text ? strstr(text, key) : NULL;
  return found ? strtoull(found + strlen(key), NULL, 10) : 0;
}

static int layout_describe(struct control *control, struct trace_buffer_description *layout) {
  struct buffer *text = &control->text;
  int result = tracefs_read(control->main.fd, text, "events/header_event");
  helper_record(sonde_TraceRecord_TRACE_RECORD_HEADER_EVENT, text->data, text->size);
  if (result == 0)
    result = tracefs_read(control->main.fd, text, "events/header_page");
  helper_record(sonde_TraceRecord_TRACE_RECORD_HEADER_PAGE, text->data, text->size);
  const char *data = strstr(buffer_text(text), " data;");
  layout->header_bytes = (uint32_t)number_after(data, "offset:");
  layout->page_bytes = layout->header_bytes + (uint32_t)number_after(data, "size:");
  if (result == 0 && ((layout->header_bytes != 12 && layout->header_bytes != 16) ||
                      layout->page_bytes < KIB || layout->page_bytes > DRIVER_READ_BYTES))
    result = -EOPNOTSUPP;
  return explain(control, result, "understand this kernel's trace pages");
}

static bool records_cpu(const struct control *control, sonde_TraceBuffer buffer) {
  const struct trace_order *order = control->order;
  return cpu_list_has(order->has_cpus && !buffer.is_names ? &order->cpus : &control->cpus,
                      buffer.cpu);
}

static int buffers_open(struct control *control) {
  struct trace_buffer_description description = {0};
  int result = layout_describe(control, &description);
  if (result < 0)
    return result;
  // Names come last, so that no pass reads an event without the fork or rename before it.
  for (unsigned i = 0; result == 0 && i < 2 * LIMIT_CPUS; i++) {
    sonde_TraceBuffer buffer = description.buffer =
        (sonde_TraceBuffer){i % LIMIT_CPUS, i >= LIMIT_CPUS};
    if (!records_cpu(control, buffer))
      continue;
    result = ARRAY_RESERVE(control->buffers, control->buffer_capacity, control->buffer_count + 1);
    int fd = result < 0 ? result
                        : tracefs_open_file(buffer.is_names ? control->names.fd : control->main.fd,
                                            O_RDONLY | O_NONBLOCK, "per_cpu/cpu%u/trace_pipe_raw",
                                            buffer.cpu);
    if (fd >= 0)
      control->buffers[control->buffer_count++] = (struct open_buffer){fd, buffer};
    result = fd < 0 ? fd : helper_tell(HELPER_DESCRIPTOR, &description, sizeof description, fd);
  }
  return explain(control, result, "open the kernel's trace buffers");
}

static int instance_prepare(struct control *control, struct instance *instance, uint64_t bytes) {
  char kibibytes[24];
  snprintf(kibibytes, sizeof kibibytes, "%" PRIu64, (bytes + KIB - 1) / KIB);
  // An instance starts with the options of the top level, whatever they are.
  const struct {
    const char *file, *value;
    bool is_optional;
  } settings[] = {
      {"tracing_on", "0"},
      {"trace_clock", "mono"},
      {"options/overwrite", "1"}, // only then do pages say where the gaps are
      {"options/stacktrace", "0", true},
      {"options/userstacktrace", "0", true},
      {"buffer_percent", "25", true},
      {"buffer_size_kb", kibibytes},
  };
  int result = instance_create(control->root, instance, control->error);
  for (size_t i = 0; result == 0 && i < ARRAY_SIZE(settings); i++) {
    int written = tracefs_write(instance->fd, settings[i].value, "%s", settings[i].file);
    if (written < 0 && !settings[i].is_optional)
      result = ERROR(control->error, written, "cannot set the trace instance's %s to %s: %s",
                     settings[i].file, settings[i].value, strerror(-written));
  }
  return result;
}

static int cpus_choose(struct control *control) {
  struct buffer *mask = &control->text;
  buffer_clear(mask);
  for (unsigned word = LIMIT_CPUS / 32; word--;) {
    uint32_t bits = (uint32_t)(control->order->cpus.words[word / 2] >> (word % 2 * 32));
    if (bits || mask->size)
      buffer_printf(mask, "%s%x", mask->size ? "," : "", bits);
  }
  const char *text = buffer_text(mask);
  return explain(control,
                 mask->failed ? -ENOMEM : tracefs_write(control->main.fd, text, "tracing_cpumask"),
                 "choose the CPUs");
}

static int instances_prepare(struct control *control, sonde_DriverTotals *totals) {
  int result = explain(control, cpu_list_read("present", &control->cpus), "list the CPUs");
  if (result < 0)
    return result;
  uint64_t cpus = (uint64_t)MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);
  tracefs_sweep(control->root);
  if ((result = instance_prepare(control, &control->main, control->order->buffer_bytes)) < 0 ||
      (result = instance_prepare(control, &control->names, TRACE_NAMES_BUFFER_BYTES)) < 0)
    return result;
  if ((result = tracefs_read(control->main.fd, &control->text, "buffer_size_kb")) < 0)
    return explain(control, result, "read the size of the trace buffers");
  control->started.buffer_bytes = number_after(buffer_text(&control->text), "") * KIB;
  totals->agent_peak_rss_bytes = (control->started.buffer_bytes + TRACE_NAMES_BUFFER_BYTES) * cpus;
  return control->order->has_cpus ? cpus_choose(control) : 0;
}

static int tracing_start(struct control *control) {
  int result = tracefs_write(control->names.fd, "1", "tracing_on");
  scope_name_threads(control->order);
  // An exec renames its thread just where perf would enable its events. A trigger obeys the pid
  // filter only if it has a condition.
  if (result == 0 && control->order->at_exec)
    result = tracefs_write(control->main.fd, "traceon:1 if common_pid != 0",
                           "events/task/task_rename/trigger");
  else if (result == 0)
    result = tracefs_write(control->main.fd, "1", "tracing_on");
  if (result == 0)
    result = helper_tell(HELPER_STARTED, &control->started, sizeof control->started, -1);
  return explain(control, result, "start tracing");
}

static int tracing_stop(struct control *control) {
  int result = tracefs_write(control->main.fd, "0", "tracing_on");
  if (result == 0)
    result = tracefs_write(control->names.fd, "0", "tracing_on");
  return explain(control, result < 0 ? result : helper_tell(HELPER_STOPPED, NULL, 0, -1),
                 "stop tracing");
}

// A page says how many events went before it only if it has the room, so the totals come from here.
static int losses_count(struct control *control, sonde_DriverTotals *totals) {
  for (size_t i = 0; i < control->buffer_count; i++) {
    sonde_TraceBuffer buffer = control->buffers[i].buffer;
    int result = tracefs_read(buffer.is_names ? control->names.fd : control->main.fd,
                              &control->text, "per_cpu/cpu%u/stats", buffer.cpu);
    if (result < 0)
      return explain(control, result, "count the lost events");
    const char *stats = buffer_text(&control->text);
    uint64_t overwritten = number_after(stats, "\noverrun:");
    if (buffer.is_names) {
      totals->names_lost += overwritten;
      continue;
    }
    totals->events_overwritten += overwritten;
    totals->events_dropped +=
        number_after(stats, "commit overrun:") + number_after(stats, "dropped events:");
    totals->events_unread += number_after(stats, "entries:");
  }
  return 0;
}

static int capture_run(struct control *control, int cgroup_fd, sonde_DriverTotals *totals) {
  int result = instances_prepare(control, totals);
  const int instances[] = {control->main.fd, control->names.fd};
  if (result < 0 ||
      (result = scope_apply(control->order, cgroup_fd, instances, ARRAY_SIZE(instances),
                            control->error)) < 0 ||
      (result = events_enable(control)) < 0)
    return result;
  strings_describe(control);
  if ((result = buffers_open(control)) < 0 || (result = tracing_start(control)) < 0)
    return result;
  while (result == 0 && helper_wait_for_stop())
    result = tracing_stop(control);
  return result < 0 ? result : losses_count(control, totals);
}

static int control_run(const void *request, int cgroup_fd, sonde_DriverTotals *totals,
                       struct error *error) {
  struct control control = {request, error, tracefs_open(error), INSTANCE_NONE, INSTANCE_NONE};
  int result = control.root;
  if (result >= 0 && (result = catalog_load(&control)) == 0 &&
      (result = events_select(&control)) == 0)
    result = control.order->is_listing ? events_list(&control)
                                       : capture_run(&control, cgroup_fd, totals);

  // The agent closes its copies of the buffers only when it hears of the failure. That must not
  // wait behind records, which may be what failed.
  if (result < 0 && control.buffer_count) {
    struct helper_failure failure = {result, *error};
    helper_send(HELPER_SOCKET_FD, HELPER_FAILED, &failure, sizeof failure, -1);
    while (helper_wait_for_stop())
      continue;
  }
  for (size_t i = 0; i < control.buffer_count; i++)
    close(control.buffers[i].fd);
  struct instance *instances[] = {&control.main, &control.names};
  for (size_t i = 0; i < ARRAY_SIZE(instances); i++) {
    struct error later;
    int removed = instance_remove(instances[i], result < 0 ? &later : error);
    result = result < 0 ? result : removed;
  }
  return result;
}

DRIVER_HELPER_DEFINE(trace_helper_name, control_run, struct trace_order)

static int sweeper_run(const void *request UNUSED, int fd UNUSED, sonde_DriverTotals *totals UNUSED,
                       struct error *error) {
  AUTO_CLOSE int root = tracefs_open(error);
  if (root >= 0)
    tracefs_sweep(root);
  return MIN(root, 0);
}

DRIVER_HELPER_DEFINE(trace_sweeper_name, sweeper_run, char)
