#include "trace/decoder.h"

#include "base/text.h"
#include "proto/frame.h"
#include "proto/record.h"
#include "proto/request_limits.h"
#include "proto/trace.pb.h"
#include "trace/page.h"
#include "trace/writer.h"
#include <errno.h>
#include <sched.h>

// Limit: pages held for ordering. Past it: events can be out of order.
#define LIMIT_TRACE_MERGE_BYTES (256 * MIB)

struct queued_page {
  struct queued_page *next;
  size_t size;
  uint8_t bytes[];
};

// The pages of one of the kernel's buffers. While there are any, `page` is at the next event.
struct page_queue {
  sonde_TraceBuffer buffer;
  struct queued_page *first, *last;
  struct page page;
  uint64_t last_ns; // of the event before
};

static void queue_drop_page(struct decoder *decoder, struct page_queue *queue) {
  struct queued_page *page = queue->first;
  queue->first = page->next;
  decoder->queued_bytes -= sizeof *page + page->size;
  free(page);
}

void decoder_free(struct decoder *decoder) {
  TABLE_FOR_EACH (entry, &decoder->queues) {
    struct page_queue *queue = entry->value;
    while (queue->first)
      queue_drop_page(decoder, queue);
    free(queue);
  }
  TABLE_FOR_EACH (entry, &decoder->types)
    event_type_free(entry->value);
  TABLE_FOR_EACH (entry, &decoder->threads)
    free(entry->value);
  table_free(&decoder->queues);
  table_free(&decoder->types);
  table_free(&decoder->threads);
  buffer_free(&decoder->header_page);
  buffer_free(&decoder->header_event);
  buffer_free(&decoder->strings);
  buffer_free(&decoder->pending);
  tep_free(decoder->tep);
}

struct trace_thread *decoder_thread(struct decoder *decoder, uint32_t tid) {
  struct trace_thread *thread = table_get(&decoder->threads, tid);
  if (LIKELY(thread))
    return thread;
  thread = decoder->threads.count < LIMIT_TRACE_THREADS ? malloc(sizeof *thread) : NULL;
  if (!thread || table_put(&decoder->threads, tid, thread) < 0) {
    free(thread);
    thread = &decoder->stranger;
  }
  *thread = (struct trace_thread){tid, .is_followed = decoder->follows_all && tid};
  TEXT_COPY(thread->comm, tid ? "<...>" : "<idle>");
  return thread;
}

static void thread_rename(struct trace_thread *thread, struct cursor comm) {
  size_t size = MIN(cursor_left(&comm), sizeof thread->comm - 1);
  if (comm.failed || !thread->tid) // each CPU's idle task has another name
    return;
  memcpy(thread->comm, comm.at, size);
  thread->comm[size] = 0;
}

static struct trace_thread *thread_in(struct decoder *decoder, const struct event_field *field,
                                      const struct page *event) {
  return decoder_thread(decoder, (uint32_t)field_number(field, event->data, event->size));
}

static void names_follow(struct decoder *decoder, const struct event_type *type,
                         const struct page *event) {
  struct cursor comm = field_text(type->comm, event->data, event->size);
  if (type->role == ROLE_NEW_TASK) {
    uint32_t parent_pid = thread_in(decoder, &type->tid, event)->pid;
    struct trace_thread *child = thread_in(decoder, type->pid, event);
    bool is_thread = field_number(type->clone_flags, event->data, event->size) & CLONE_THREAD;
    child->pid = is_thread ? parent_pid : child->tid;
    child->is_followed = child->tid && !decoder->omits_children;
    thread_rename(child, comm);
  } else if (type->role == ROLE_RENAME) {
    // Some kernels leave out whose name it is. It is then the caller's, unless the old one differs.
    struct trace_thread *thread = thread_in(decoder, type->pid ? type->pid : &type->tid, event);
    struct cursor old = field_text(type->old_comm, event->data, event->size);
    if (type->pid || (cursor_left(&old) == strlen(thread->comm) &&
                      memcmp(old.at, thread->comm, cursor_left(&old)) == 0))
      thread_rename(thread, comm);
  }
}

static void event_deliver(struct decoder *decoder, const struct page_queue *queue) {
  const struct page *page = &queue->page;
  struct cursor start = cursor_make(page->data, page->size);
  const struct event_type *type = table_get(&decoder->types, cursor_u16(&start));
  if (!type || start.failed) {
    decoder->malformed++;
    return;
  }
  if (queue->buffer.is_names) {
    names_follow(decoder, type, page);
    return;
  }
  // This is the only source of names for threads outside the target.
  if (type->role == ROLE_SWITCH) {
    thread_rename(thread_in(decoder, type->prev_pid, page),
                  field_text(type->prev_comm, page->data, page->size));
    thread_rename(thread_in(decoder, type->next_pid, page),
                  field_text(type->next_comm, page->data, page->size));
  }
  struct trace_event event = {
      type,       page->time_ns, queue->buffer.cpu, thread_in(decoder, &type->tid, page),
      page->data, page->size};
  if (decoder->find_stack)
    event.stack = decoder->find_stack(decoder->stack_context, &event);
  decoder->events++;
  for (size_t i = 0; i < decoder->writer_count; i++)
    trace_writer_event(&decoder->writers[i], &event);
}

static void gap_deliver(struct decoder *decoder, const struct page_queue *queue) {
  if (queue->buffer.is_names)
    return;
  struct trace_gap gap = {queue->buffer.cpu, queue->page.time_ns, queue->page.lost};
  decoder->lost_in_gaps += gap.count;
  for (size_t i = 0; i < decoder->writer_count; i++)
    trace_writer_gap(&decoder->writers[i], &gap);
}

// Moves to the next event, dropping the pages that have none left.
static void queue_advance(struct decoder *decoder, struct page_queue *queue) {
  while (queue->first && !page_next(&queue->page)) {
    decoder->malformed += queue->page.rest.failed;
    queue_drop_page(decoder, queue);
    if (queue->first)
      queue->page = page_open(queue->first->bytes, queue->first->size, decoder->long_bytes);
  }
}

static uint64_t queue_time_ns(const struct page_queue *queue) {
  return queue->page.follows_gap ? queue->last_ns : queue->page.time_ns;
}

static void heap_sift_down(struct page_queue **heap, size_t count, size_t at) {
  for (size_t child; (child = 2 * at + 1) < count; at = child) {
    child += child + 1 < count && queue_time_ns(heap[child + 1]) < queue_time_ns(heap[child]);
    if (queue_time_ns(heap[at]) <= queue_time_ns(heap[child]))
      return;
    struct page_queue *parent = heap[at];
    heap[at] = heap[child];
    heap[child] = parent;
  }
}

static int merge_until(struct decoder *decoder, uint64_t time_ns) {
  AUTO_FREE struct page_queue **heap = calloc(decoder->queues.count + 1, sizeof(void *));
  if (!heap)
    return -ENOMEM;
  size_t count = 0;
  TABLE_FOR_EACH (entry, &decoder->queues)
    if (((struct page_queue *)entry->value)->first)
      heap[count++] = entry->value;
  for (size_t i = count / 2; i--;)
    heap_sift_down(heap, count, i);
  while (count && queue_time_ns(heap[0]) <= time_ns) {
    struct page_queue *queue = heap[0];
    if (queue->page.follows_gap) {
      gap_deliver(decoder, queue);
      queue->page.follows_gap = false;
    } else {
      event_deliver(decoder, queue);
      queue->last_ns = queue->page.time_ns;
      queue_advance(decoder, queue);
    }
    if (!queue->first)
      heap[0] = heap[--count];
    heap_sift_down(heap, count, 0);
  }
  return 0;
}

// With no writer that wants events, they need no order.
static void page_count(struct decoder *decoder, struct cursor bytes) {
  struct page page = page_open(bytes.at, cursor_left(&bytes), decoder->long_bytes);
  while (page_next(&page))
    decoder->events++;
  decoder->lost_in_gaps += page.lost;
  decoder->malformed += page.rest.failed;
}

static int take_page(struct decoder *decoder, struct cursor bytes) {
  struct page_queue *queue = decoder->source;
  size_t size = cursor_left(&bytes);
  if (!queue || !size || size > decoder->page_bytes)
    return -EPROTO;
  bool is_wanted = queue->buffer.is_names;
  for (size_t i = 0; !queue->buffer.is_names && i < decoder->writer_count; i++) {
    trace_writer_page(&decoder->writers[i], queue->buffer.cpu, bytes);
    is_wanted |= trace_format_needs_events(decoder->writers[i].format);
  }
  if (!is_wanted) {
    page_count(decoder, bytes);
    return 0;
  }
  struct queued_page *page = malloc(sizeof *page + size);
  if (!page)
    return -ENOMEM;
  *page = (struct queued_page){NULL, size};
  memcpy(page->bytes, bytes.at, size);
  decoder->queued_bytes += sizeof *page + size;
  *(queue->first ? &queue->last->next : &queue->first) = page;
  queue->last = page;
  if (queue->first == page) {
    queue->page = page_open(page->bytes, size, decoder->long_bytes);
    queue_advance(decoder, queue);
  }
  return decoder->queued_bytes > LIMIT_TRACE_MERGE_BYTES ? merge_until(decoder, UINT64_MAX) : 0;
}

static int take_buffer(struct decoder *decoder, struct cursor payload) {
  sonde_TraceBuffer buffer;
  if (!record_decode(payload, sonde_TraceBuffer_fields, &buffer) || buffer.cpu >= LIMIT_CPUS)
    return -EPROTO;
  uint64_t key = (uint64_t)buffer.cpu * 2 + buffer.is_names;
  decoder->source = table_get(&decoder->queues, key);
  if (decoder->source)
    return 0;
  struct page_queue *queue = calloc(1, sizeof *queue);
  if (!queue || table_put(&decoder->queues, key, queue) < 0) {
    free(queue);
    return -ENOMEM;
  }
  queue->buffer = buffer;
  decoder->source = queue;
  return 0;
}

static int take_thread(struct decoder *decoder, struct cursor payload) {
  sonde_DriverThread message;
  if (!record_decode(payload, sonde_DriverThread_fields, &message))
    return -EPROTO;
  struct trace_thread *thread = decoder_thread(decoder, message.tid);
  thread->pid = message.pid;
  thread->is_followed = message.tid;
  thread_rename(thread, cursor_make(message.comm.bytes, message.comm.size));
  return 0;
}

static int take_format(struct decoder *decoder, struct cursor payload) {
  struct event_type *type;
  int result = event_type_parse(decoder->tep, payload, &type);
  // Its events, should there be any, are counted as malformed.
  if (result < 0)
    return result == -EPROTO ? 0 : result;
  uint64_t id = (uint64_t)type->parsed->id;
  result = table_get(&decoder->types, id) ? -EPROTO : table_put(&decoder->types, id, type);
  if (result < 0)
    event_type_free(type);
  else
    decoder->has_switches |= type->role == ROLE_SWITCH && type->is_requested && !type->is_filtered;
  return result;
}

static int take_header_page(struct decoder *decoder, struct cursor payload) {
  if (decoder->page_bytes)
    return -EPROTO;
  buffer_append(&decoder->header_page, payload.at, cursor_left(&payload));
  const char *data = strstr(buffer_text(&decoder->header_page), " data;");
  const char *offset_text = data ? strstr(data, "offset:") : NULL;
  const char *size_text = data ? strstr(data, "size:") : NULL;
  if (!offset_text || !size_text)
    return -EPROTO;
  size_t offset = strtoul(strchr(offset_text, ':') + 1, NULL, 10);
  size_t size = strtoul(strchr(size_text, ':') + 1, NULL, 10);
  if ((offset != 12 && offset != 16) || size > LIMIT_FRAME_BODY_BYTES)
    return -EPROTO;
  decoder->long_bytes = offset - sizeof(uint64_t);
  decoder->page_bytes = offset + size;
  tep_set_long_size(decoder->tep, (int)decoder->long_bytes);
  return 0;
}

static int take_strings(struct decoder *decoder, struct cursor payload) {
  size_t start = decoder->strings.size;
  buffer_append(&decoder->strings, payload.at, cursor_left(&payload));
  const char *text = buffer_text(&decoder->strings);
  if (decoder->strings.failed)
    return -ENOMEM;
  tep_parse_printk_formats(decoder->tep, text + start);
  return 0;
}

static int take_record(void *context, uint64_t type, struct cursor payload) {
  struct decoder *decoder = context;
  if (type >= sonde_TraceRecord_TRACE_RECORD_HEADER_PAGE &&
      type <= sonde_TraceRecord_TRACE_RECORD_STRINGS &&
      (decoder->header_bytes_seen += cursor_left(&payload)) > LIMIT_TRACE_HEADER_BYTES)
    return -EPROTO;
  switch (type) {
  case sonde_DriverRecord_DRIVER_RECORD_THREAD:
    return take_thread(decoder, payload);
  case sonde_TraceRecord_TRACE_RECORD_HEADER_PAGE:
    return take_header_page(decoder, payload);
  case sonde_TraceRecord_TRACE_RECORD_HEADER_EVENT:
    buffer_append(&decoder->header_event, payload.at, cursor_left(&payload));
    return 0;
  case sonde_TraceRecord_TRACE_RECORD_FORMAT:
    return take_format(decoder, payload);
  case sonde_TraceRecord_TRACE_RECORD_STRINGS:
    return take_strings(decoder, payload);
  case sonde_TraceRecord_TRACE_RECORD_BUFFER:
    return take_buffer(decoder, payload);
  case sonde_TraceRecord_TRACE_RECORD_PAGE:
    return take_page(decoder, payload);
  case sonde_TraceRecord_TRACE_RECORD_WATERMARK:
    return merge_until(decoder, cursor_varint(&payload));
  default:
    return 0;
  }
}

int decoder_feed(struct decoder *decoder, const uint8_t *bytes, size_t size) {
  if (!decoder->tep) {
    tep_set_loglevel(TEP_LOG_NONE);
    decoder->tep = tep_alloc();
  }
  return decoder->tep ? record_feed(&decoder->pending, bytes, size, take_record, decoder) : -ENOMEM;
}

int decoder_finish(struct decoder *decoder) {
  return merge_until(decoder, UINT64_MAX);
}
