// Turns the records of a trace stream into events, in order of time across the CPUs, each with the
// name that its thread had at that moment.
#pragma once

#include "base/table.h"
#include "trace/event_type.h"

// Limit: threads whose names are kept. Past it: further ones have no name and no track.
#define LIMIT_TRACE_THREADS (1024 * KIB)
// Limit: formats and strings, or a list of events. Past it: the command fails.
#define LIMIT_TRACE_HEADER_BYTES (64 * MIB)

struct trace_thread {
  uint32_t tid;
  uint32_t pid;     // 0 if unknown
  bool is_followed; // part of the target, so that all of its events are there
  char comm[64];    // any bytes; "<...>" if unknown
};

// Functions, innermost first. There are none if it is not known.
struct event_stack {
  const char **names;
  size_t count;
};

struct trace_event {
  const struct event_type *type;
  uint64_t time_ns;
  uint32_t cpu;
  const struct trace_thread *thread;
  const uint8_t *data;
  size_t size;
  const struct event_stack *stack; // NULL unless stacks were asked for
};

// Events that one CPU lost. It is reported where it begins.
struct trace_gap {
  uint32_t cpu;
  uint64_t end_ns;
  uint64_t count; // 0 if the page did not say
};

// The caller zeroes it and fills in the first part.
struct decoder {
  struct trace_writer *writers;
  size_t writer_count;
  bool follows_all;     // the target is the whole machine
  bool omits_some_cpus; // so a thread's history has holes
  bool omits_children;  // the threads that start later are not part of the target
  // May be NULL. Is asked once for each event, in order.
  const struct event_stack *(*find_stack)(void *context, const struct trace_event *event);
  void *stack_context;

  uint64_t events, lost_in_gaps, malformed;

  struct tep_handle *tep;
  struct table types;   // by id
  struct table threads; // by tid
  struct buffer header_page, header_event, strings;
  size_t long_bytes, page_bytes, header_bytes_seen;
  bool has_switches;

  struct buffer pending;
  struct table queues;
  struct page_queue *source; // of the next page
  size_t queued_bytes;
  struct trace_thread stranger; // stands for any thread past the limit
};

void decoder_free(struct decoder *decoder);
// Takes the next bytes of the stream, cut anywhere. Returns 0, -EPROTO or -ENOMEM.
int decoder_feed(struct decoder *decoder, const uint8_t *bytes, size_t size);
// Writes the events that were waiting for other CPUs. Returns 0 or -ENOMEM.
int decoder_finish(struct decoder *decoder);

// Never NULL, and valid until the next call.
struct trace_thread *decoder_thread(struct decoder *decoder, uint32_t tid);
