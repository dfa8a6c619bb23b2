// perf events and their rings. Records are written when the script makes a task do something.
#include "fuzz/protocol/kernel/kernel.h"

#include "sonde/backend.h"
#include <linux/perf_event.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

struct perf_event {
  struct perf_event *next;
  struct perf_event_attr attributes;
  const struct task *task; // NULL for all of a CPU
  int cpu;
  bool is_for_cgroup;
  size_t tasks_before; // that existed when it was opened, and so do not inherit it
  uint64_t id, lost, wakes;
  struct perf_event *output;
  struct perf_event_mmap_page *page;
  uint64_t unreported_loss;
};

static struct perf_event *events;

int event_open(const struct perf_event_attr *attributes, int pid, int cpu, unsigned long flags) {
  bool is_for_cgroup = flags & PERF_FLAG_PID_CGROUP, is_wide = is_for_cgroup || pid == -1;
  const struct task *task = is_wide ? NULL : pid ? task_find(pid) : kernel.current;
  // A dummy that asks for no records sees nothing, and only tells what the kernel would allow.
  bool is_blind = attributes->type == PERF_TYPE_SOFTWARE &&
                  attributes->config == PERF_COUNT_SW_DUMMY && !attributes->mmap &&
                  !attributes->mmap2 && !attributes->mmap_data && !attributes->comm &&
                  !attributes->task && !attributes->context_switch;
  if (task != kernel.current && !is_blind)
    require_right(strcmp(kernel.current->name, "sonde-tracer") == 0 ? SONDE_RIGHT_DEBUG
                                                                    : SONDE_RIGHT_PROFILE,
                  "sample another process");
  if (call_fails())
    return -1;
  if (!kernel.is_privileged && (is_wide || !attributes->exclude_kernel))
    return refuse(EACCES);
  if (!is_wide && (!task || task->life != TASK_ALIVE))
    return refuse(ESRCH);
  if (cpu >= CPU_COUNT || (attributes->type != PERF_TYPE_SOFTWARE && !kernel.has_counters))
    return refuse(cpu >= CPU_COUNT ? EINVAL : ENOENT);
  struct file *file = file_new(FILE_EVENT, 0);
  file->event = zeroed(sizeof *file->event);
  *file->event = (struct perf_event){
      events, *attributes, task, cpu, is_for_cgroup, kernel.task_count, ++kernel.last_event_id};
  events = file->event;
  return fd_install(file);
}

void event_close(struct perf_event *event) {
  for (struct perf_event **link = &events; *link;) {
    if ((*link)->output == event)
      (*link)->output = NULL;
    if (*link == event)
      *link = event->next;
    else
      link = &(*link)->next;
  }
  free(event);
}

int event_control(struct file *file, unsigned long request, uintptr_t argument) {
  struct perf_event *event = file->event;
  if (request == PERF_EVENT_IOC_SET_OUTPUT) {
    const struct file *output = fd_file((int)argument);
    if (!output || !output->event || call_fails())
      return refuse(EINVAL);
    event->output = output->event;
  } else if (request == PERF_EVENT_IOC_ENABLE || request == PERF_EVENT_IOC_DISABLE) {
    event->attributes.disabled = request == PERF_EVENT_IOC_DISABLE;
  } else if (request == PERF_EVENT_IOC_ID) {
    *(uint64_t *)argument = event->id;
  }
  return 0;
}

ssize_t event_read(const struct perf_event *event, void *out, size_t size) {
  uint64_t words[] = {0, 1000000, event->lost};
  size = MIN(size, sizeof words);
  memcpy(out, words, size);
  return (ssize_t)size;
}

void event_map(struct perf_event *event, void *memory, size_t size) {
  event->page = memory;
  event->page->data_offset = PAGE_BYTES;
  event->page->data_size = size - PAGE_BYTES;
  event->output = event;
}

void events_unmap(const void *memory) {
  for (struct perf_event *event = events; event; event = event->next)
    if (event->page == memory)
      event->page = NULL;
}

uint64_t event_wakes(const struct perf_event *event) {
  return event->wakes;
}

bool event_is_readable(const struct perf_event *event) {
  return event->wakes && event->page && event->page->data_head != event->page->data_tail;
}

static int task_cpu(const struct task *task) {
  return task->tid % CPU_COUNT;
}

// The tasks that a fork has made are taken to descend from every target.
static bool event_covers(const struct perf_event *event, const struct task *task) {
  bool is_heir = event->attributes.inherit && !task->leader->parent &&
                 task >= kernel.tasks + event->tasks_before;
  return !event->attributes.disabled && event->output && event->output->page &&
         (event->cpu < 0 || event->cpu == task_cpu(task)) &&
         (event->task ? event->task->tid == task->tid || (is_heir && event->task->tid == BUSY_PID)
                      : !event->is_for_cgroup || task->leader->tid == BUSY_PID);
}

static void put_word(struct bytes *record, uint64_t word) {
  bytes_append(record, &word, sizeof word);
}

static void put_pair(struct bytes *record, int low, int high) {
  put_word(record, (uint32_t)low | (uint64_t)(uint32_t)high << 32);
}

static void put_text(struct bytes *record, const char *text) {
  bytes_append(record, text, strlen(text));
  bytes_resize(record, (record->size + 8) & ~(size_t)7);
}

static void put_identity(struct bytes *record, const struct perf_event *event,
                         const struct task *task) {
  put_pair(record, task->leader->tid, task->tid);
  put_word(record, ++kernel.now_ns);
  put_word(record, event->id);
  put_word(record, event->task && event->task != task ? event->id + MIB : event->id);
}

static void ring_copy(struct perf_event_mmap_page *page, const void *data, size_t size) {
  uint8_t *ring = (uint8_t *)page + page->data_offset;
  size_t offset = page->data_head % page->data_size, part = MIN(size, page->data_size - offset);
  memcpy(ring + offset, data, part);
  memcpy(ring, (const uint8_t *)data + part, size - part);
  page->data_head += size;
}

static void ring_put(struct perf_event_mmap_page *page, uint32_t type, uint16_t flags,
                     struct bytes *body) {
  struct perf_event_header header = {type, flags, (uint16_t)(sizeof header + body->size)};
  ring_copy(page, &header, sizeof header);
  ring_copy(page, body->data, body->size);
  bytes_free(body);
}

static void event_emit(struct perf_event *event, const struct task *task, uint32_t type,
                       uint16_t flags, struct bytes *body) {
  struct perf_event *ring = event->output;
  struct perf_event_mmap_page *page = ring->page;
  if (page->data_head - page->data_tail + body->size + 128 > page->data_size) {
    event->lost++;
    ring->unreported_loss++;
    bytes_free(body);
    return;
  }
  if (ring->unreported_loss) {
    struct bytes loss = {0};
    put_word(&loss, event->id);
    put_word(&loss, ring->unreported_loss);
    put_identity(&loss, event, task);
    ring_put(page, PERF_RECORD_LOST, 0, &loss);
    ring->unreported_loss = 0;
  }
  ring_put(page, type, flags, body);
  ring->wakes += page->data_head - page->data_tail >= ring->attributes.wakeup_watermark;
}

static void put_user_state(struct bytes *record, const struct perf_event *event,
                           const struct task *task, bool is_whole) {
  enum {
    REGISTER_SP = 7,
    REGISTER_IP = 8,
  };
  for (unsigned bit = 0; bit < 64; bit++)
    if (event->attributes.sample_regs_user >> bit & 1)
      put_word(record, bit == REGISTER_SP   ? task->registers.rsp
                       : bit == REGISTER_IP ? task->registers.rip
                                            : 0);
  size_t reserved = MIN(event->attributes.sample_stack_user, is_whole ? 63 * KIB : 128);
  put_word(record, reserved);
  bytes_resize(record, record->size + reserved);
  ssize_t copied = process_copy(task->leader, task->registers.rsp,
                                record->data + record->size - reserved, NULL, reserved);
  if (reserved)
    put_word(record, (uint64_t)MAX(copied, 0));
}

static void event_sample(struct perf_event *event, const struct task *task, uint8_t detail) {
  struct bytes record = {0};
  put_identity(&record, event, task);
  if (event->attributes.sample_type & PERF_SAMPLE_PERIOD)
    put_word(&record, 1000U + detail);
  bool is_in_kernel = detail & 0x20 && !event->attributes.exclude_kernel;
  put_word(&record, is_in_kernel ? 2 : 0);
  if (is_in_kernel) {
    put_word(&record, (uint64_t)PERF_CONTEXT_KERNEL);
    put_word(&record, 0xffffffff81000100);
  }
  put_word(&record, detail & 0x40 ? PERF_SAMPLE_REGS_ABI_NONE : PERF_SAMPLE_REGS_ABI_64);
  if (detail & 0x40)
    put_word(&record, 0);
  else
    put_user_state(&record, event, task, detail & 0x80);
  kernel.sample_count++;
  kernel.has_inherited_samples |= event->task && event->task != task;
  event_emit(event, task, PERF_RECORD_SAMPLE, 0, &record);
}

void events_sample(const struct task *task, uint8_t detail) {
  for (struct perf_event *event = events; event; event = event->next)
    if (event_covers(event, task) && event->attributes.sample_period)
      for (unsigned i = 0; i <= (detail & 0x1fU); i++)
        event_sample(event, task, detail);
}

static void event_note(struct perf_event *event, const struct task *task, uint32_t type,
                       const struct task *child) {
  const struct perf_event_attr *wants = &event->attributes;
  struct bytes record = {0};
  uint16_t flags = 0;
  if (type == PERF_RECORD_SWITCH && wants->context_switch) {
    flags = task->is_sleeping ? PERF_RECORD_MISC_SWITCH_OUT : 0;
    if (!event->task) {
      type = PERF_RECORD_SWITCH_CPU_WIDE;
      put_pair(&record, 0, 0);
    }
  } else if (type == PERF_RECORD_COMM && wants->comm) {
    flags = PERF_RECORD_MISC_COMM_EXEC;
    put_pair(&record, task->leader->tid, task->tid);
    put_text(&record, task->comm);
  } else if (type == PERF_RECORD_MMAP2 && wants->mmap2) {
    put_pair(&record, task->leader->tid, task->tid);
    const uint64_t words[] = {
        CODE_START,    PAGE_BYTES, PAGE_BYTES,           (uint64_t)KERNEL_DEVICE << 32,
        PROGRAM_INODE, 0,          PROT_READ | PROT_EXEC};
    bytes_append(&record, words, sizeof words);
    put_text(&record, PROGRAM_PATH);
  } else if ((type == PERF_RECORD_FORK || type == PERF_RECORD_EXIT) && wants->task) {
    put_pair(&record, child->leader->tid, task->leader->tid);
    put_pair(&record, child->tid, task->tid);
    put_word(&record, kernel.now_ns);
  } else {
    return;
  }
  put_identity(&record, event, task);
  event_emit(event, task, type, flags, &record);
}

void events_note(const struct task *task, uint32_t type, const struct task *child) {
  for (struct perf_event *event = events; event; event = event->next)
    if (event_covers(event, task))
      event_note(event, task, type, child);
}

void events_exec(const struct task *task) {
  for (struct perf_event *event = events; event; event = event->next)
    if (event->task && event->task->tid == task->tid && event->attributes.enable_on_exec)
      event->attributes.disabled = event->attributes.enable_on_exec = 0;
  events_note(task, PERF_RECORD_COMM, task);
  events_note(task, PERF_RECORD_MMAP2, task);
}
