#include "trace/stacks.h"

#include "base/array.h"
#include "base/clock.h"
#include "proto/record.h"
#include <errno.h>

// Limit: events with a stack. Past it: later ones have none, and are counted.
#define LIMIT_TRACE_STACKS (16 * 1024 * 1024U)
// Limit: distinct frames below one another in those stacks. Past it: the same.
#define LIMIT_TRACE_STACK_NODES (4 * 1024 * 1024U)
// Limit: the time from a stack to its event, as when the thread is preempted. Past it: the same.
#define LIMIT_TRACE_STACK_AGE_MS 1000U

struct taken_stack {
  uint64_t time_ns;
  uint32_t tid, stack; // the latter is PROFILE_NONE once an event has had it
};

void trace_stacks_free(struct trace_stacks *stacks) {
  capture_free(&stacks->capture);
  buffer_free(&stacks->pending);
  free(stacks->taken);
  profile_free(stacks->profile);
  free(stacks->named);
  stack_frames_free(&stacks->frames);
  free(stacks->found.names);
}

static int take_id(void *context, uint64_t type, struct cursor payload) {
  sonde_ProfileRequest *request = &((struct trace_stacks *)context)->capture.request;
  if (type != sonde_TraceRecord_TRACE_RECORD_TRACEPOINT)
    return 0;
  if (request->tracepoints_count == ARRAY_SIZE(request->tracepoints))
    return -EPROTO;
  request->tracepoints[request->tracepoints_count++] = (uint32_t)cursor_varint(&payload);
  return payload.failed ? -EPROTO : 0;
}

static int ids_received(void *context, const uint8_t *data, size_t size) {
  return record_feed(&((struct trace_stacks *)context)->pending, data, size, take_id, context);
}

// A row for each distinct stack carries its number through the naming, as the row's slot.
static int take_stack(void *context, uint64_t type, struct cursor payload) {
  struct trace_stacks *stacks = context;
  const struct profile_decoder *decoder = &stacks->capture.recording.decoder;
  struct aggregate *samples = &stacks->capture.recording.samples;
  if (type != sonde_ProfileRecord_PROFILE_RECORD_EVENT_STACK)
    return 0;
  uint64_t thread = cursor_varint(&payload), number = cursor_varint(&payload);
  uint64_t time_ns = cursor_varint(&payload);
  if (payload.failed || thread >= decoder->thread_count || number >= 2 + decoder->stack_count)
    return -EPROTO;
  if (number == 0 || stacks->count == LIMIT_TRACE_STACKS ||
      samples->table.stack_count >= LIMIT_TRACE_STACK_NODES)
    return 0;
  struct profile_sample row = {(uint32_t)thread,
                               number == 1 ? DECODED_TRUNCATED_ROOT : (uint32_t)number - 2, "", 1};
  int result = aggregate_renumber(samples, decoder, &row.thread, &row.stack);
  row.slot = row.stack;
  if (result < 0 || (result = sample_table_add(&samples->table, &row)) < 0 ||
      (result = ARRAY_RESERVE(stacks->taken, stacks->capacity, stacks->count + 1)) < 0)
    return result;
  stacks->taken[stacks->count++] =
      (struct taken_stack){time_ns, decoder->threads[thread].identity.tid, row.stack};
  return 0;
}

int trace_stacks_start(struct trace_stacks *stacks, struct client *client,
                       const sonde_TraceRequest *trace, struct error *error) {
  struct capture *capture = &stacks->capture;
  sonde_TraceListRequest request = {trace->events_count, .for_stacks = true};
  memcpy(request.events, trace->events, sizeof request.events);
  struct client_call call = {.service = "trace",
                             .method = sonde_TraceMethod_TRACE_METHOD_LIST,
                             .request_type = sonde_TraceListRequest_fields,
                             .request = &request,
                             .received = ids_received,
                             .context = stacks};
  if (client_call(client, &call) < 0) {
    *error = call.error;
    return call.result;
  }
  if (!capture->request.tracepoints_count)
    return ERROR(error, -EOPNOTSUPP, "this agent is too old for --stacks; upgrade it");
  capture->run.client = client;
  capture->request.target = trace->target;
  capture->symbols.source_lines = capture->symbols.inlined_frames_only = true;
  capture->recording.decoder.read_other = take_stack;
  capture->recording.decoder.other_context = stacks;
  int result = capture_begin(capture, error);
  return result < 0 ? ERROR(error, result, "cannot take stacks: %s", error->message) : 0;
}

void trace_stacks_step(struct trace_stacks *stacks) {
  capture_step(&stacks->capture, NULL, 0);
}

static int compare_taken(const void *left, const void *right) {
  const struct taken_stack *a = left, *b = right;
  return a->tid != b->tid ? (a->tid > b->tid) - (a->tid < b->tid)
                          : (a->time_ns > b->time_ns) - (a->time_ns < b->time_ns);
}

int trace_stacks_finish(struct trace_stacks *stacks, struct error *error) {
  struct capture *capture = &stacks->capture;
  if (!capture->call.is_done)
    run_stop(&capture->run);
  while (capture_step(capture, NULL, INT32_MAX))
    continue;
  const struct aggregate *samples = &capture->recording.samples;
  stacks->profile = symbolizer_build(&capture->symbolizer, samples, &capture->started,
                                     &(struct symbol_totals){0});
  stacks->named = calloc(samples->table.stack_count + 1, sizeof *stacks->named);
  if (!stacks->profile || !stacks->named) {
    stacks->count = 0;
    return ERROR(error, -ENOMEM, "out of memory");
  }
  for (uint32_t i = 0; i < profile_sizes(stacks->profile).samples; i++) {
    const struct profile_sample *row = profile_sample(stacks->profile, i);
    stacks->named[row->slot] = row->stack;
  }
  if (stacks->count)
    qsort(stacks->taken, stacks->count, sizeof *stacks->taken, compare_taken);
  *error = capture->call.error;
  return capture->call.result;
}

// The thread's last stack before the event, unless an earlier event has had it.
static struct taken_stack *stack_before(struct trace_stacks *stacks, uint32_t tid,
                                        uint64_t time_ns) {
  size_t low = 0;
  for (size_t high = stacks->count; low < high;) {
    size_t middle = low + (high - low) / 2;
    if (compare_taken(&stacks->taken[middle], &(struct taken_stack){time_ns, tid}) <= 0)
      low = middle + 1;
    else
      high = middle;
  }
  struct taken_stack *taken = low ? &stacks->taken[low - 1] : NULL;
  return taken && taken->tid == tid && taken->stack != PROFILE_NONE &&
                 time_ns - taken->time_ns <= LIMIT_TRACE_STACK_AGE_MS * NS_PER_MS
             ? taken
             : NULL;
}

const struct event_stack *trace_stacks_find(void *context, const struct trace_event *event) {
  struct trace_stacks *stacks = context;
  struct event_stack *found = &stacks->found;
  struct taken_stack *taken = stack_before(stacks, event->thread->tid, event->time_ns);
  found->count = 0;
  if (taken) {
    stack_frames_read(&stacks->frames, stacks->profile, stacks->named[taken->stack]);
    taken->stack = PROFILE_NONE;
  }
  if (taken && ARRAY_RESERVE(found->names, stacks->name_capacity, stacks->frames.count) == 0)
    for (; found->count < stacks->frames.count; found->count++)
      found->names[found->count] = stacks->frames.all[found->count].name;
  stacks->unmatched += !found->count && event->thread->is_followed;
  return found;
}
