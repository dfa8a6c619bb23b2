// Trace Event Format: each event is an instant on its thread's track, and context switches also
// become slices that say what the thread was doing. A slice is written only if both of its ends
// were seen and nothing between them can have been missed.
#include "proto/request_limits.h"
#include "trace/json_fields.h"
#include "trace/writer.h"

enum {
  // Bits of sched_switch's prev_state.
  STATE_SLEEPING = 0x01,
  STATE_UNINTERRUPTIBLE = 0x02,
  STATE_STOPPED = 0x04 | 0x08,
  STATE_DEAD = 0x10 | 0x20,
  STATE_PARKED_OR_IDLE = 0x40 | 0x80,
};

static const char running[] = "Running", runnable[] = "Runnable";

struct track {
  uint32_t tid, pid;
  const char *state; // NULL if unknown
  uint64_t since_ns;
  uint32_t cpu; // while running
};

struct timeline {
  struct table tracks;
  bool has_begun;
  uint64_t whole_since_ns;                 // no CPU has lost an event since
  uint64_t cpu_whole_since_ns[LIMIT_CPUS]; // the same for each one
};

static struct buffer *entry_begin(struct trace_writer *writer) {
  struct timeline *timeline = writer->state;
  struct buffer *out = &writer->file.pending;
  json_put(out, timeline->has_begun ? ",\n{" : "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{");
  timeline->has_begun = true;
  return out;
}

static void put_place(struct buffer *out, const struct track *track) {
  json_put(out, ",\"pid\":");
  json_put_number(out, track->pid);
  json_put(out, ",\"tid\":");
  json_put_number(out, track->tid);
}

// NULL past the limit. A thread whose process is unknown is shown as a process of its own.
static struct track *track_of(struct trace_writer *writer, const struct trace_thread *thread) {
  struct timeline *timeline = writer->state;
  struct track *track = table_get(&timeline->tracks, thread->tid);
  if (!track && timeline->tracks.count < LIMIT_TRACE_THREADS) {
    track = calloc(1, sizeof *track);
    if (track && table_put(&timeline->tracks, thread->tid, track) < 0) {
      free(track);
      track = NULL;
    }
  }
  if (track) {
    track->tid = thread->tid;
    track->pid = thread->pid ? thread->pid : thread->tid;
  }
  return track;
}

// NULL for a thread outside the target, of which only the dealings with the target are seen.
static struct track *followed_track(struct trace_writer *writer, const struct event_field *field,
                                    const struct trace_event *event) {
  const struct trace_thread *thread =
      decoder_thread(writer->decoder, (uint32_t)field_number(field, event->data, event->size));
  return thread->is_followed ? track_of(writer, thread) : NULL;
}

static bool slice_is_sure(const struct trace_writer *writer, const struct track *track) {
  const struct timeline *timeline = writer->state;
  if (track->state == running)
    return track->since_ns >= timeline->cpu_whole_since_ns[track->cpu];
  return track->state && !writer->decoder->omits_some_cpus &&
         track->since_ns >= timeline->whole_since_ns;
}

static void track_change(struct trace_writer *writer, struct track *track, const char *state,
                         const struct trace_event *event) {
  if (slice_is_sure(writer, track) && event->time_ns >= track->since_ns) {
    struct buffer *out = entry_begin(writer);
    json_put(out, "\"ph\":\"X\",\"cat\":\"sched\",\"name\":\"");
    json_put(out, track->state);
    json_put(out, "\",\"ts\":");
    json_put_microseconds(out, track->since_ns);
    json_put(out, ",\"dur\":");
    json_put_microseconds(out, event->time_ns - track->since_ns);
    put_place(out, track);
    if (track->state == running) {
      json_put(out, ",\"args\":{\"cpu\":");
      json_put_number(out, track->cpu);
      json_put(out, "}");
    }
    json_put(out, "}");
  }
  track->state = state;
  track->since_ns = event->time_ns;
  track->cpu = event->cpu;
}

static const char *state_after_switch(uint64_t bits) {
  return bits & STATE_DEAD                                ? NULL
         : bits & STATE_UNINTERRUPTIBLE                   ? "Uninterruptible"
         : bits & STATE_STOPPED                           ? "Stopped"
         : bits & (STATE_SLEEPING | STATE_PARKED_OR_IDLE) ? "Sleeping"
                                                          : runnable;
}

static void follow_scheduling(struct trace_writer *writer, const struct trace_event *event) {
  const struct event_type *type = event->type;
  struct track *track;
  if (type->role == ROLE_WAKE && (track = followed_track(writer, type->pid, event)) &&
      track->state != running && track->state != runnable &&
      (track->state || strcmp(type->name, "sched:sched_wakeup_new") == 0))
    track_change(writer, track, runnable, event);
  if (type->role != ROLE_SWITCH)
    return;
  if ((track = followed_track(writer, type->prev_pid, event))) {
    if (track->state != running || track->cpu != event->cpu)
      track->state = NULL;
    track_change(writer, track,
                 state_after_switch(field_number(type->prev_state, event->data, event->size)),
                 event);
  }
  if ((track = followed_track(writer, type->next_pid, event))) {
    if (track->state == running)
      track->state = NULL;
    track_change(writer, track, running, event);
  }
}

static void timeline_event(struct trace_writer *writer, const struct trace_event *event) {
  const struct track *track = track_of(writer, event->thread);
  struct buffer *out = entry_begin(writer);
  json_put(out, "\"ph\":\"i\",\"s\":\"t\",\"cat\":\"event\",\"name\":");
  json_put(out, event->type->json_name);
  json_put(out, ",\"ts\":");
  json_put_microseconds(out, event->time_ns);
  put_place(out, track ? track : &(struct track){event->thread->tid, event->thread->tid});
  json_put(out, ",\"args\":");
  json_put_fields(out, event->type, event->data, event->size);
  if (event->stack && event->stack->count && !out->failed) {
    out->size--; // the closing brace
    json_put(out, event->type->field_count ? ",\"user_stack\":" : "\"user_stack\":");
    json_put_stack(out, event->stack);
    json_put(out, "}");
  }
  json_put(out, "}");
  if (writer->decoder->has_switches)
    follow_scheduling(writer, event);
}

static void timeline_gap(struct trace_writer *writer, const struct trace_gap *gap) {
  struct timeline *timeline = writer->state;
  timeline->cpu_whole_since_ns[gap->cpu] = gap->end_ns;
  timeline->whole_since_ns = MAX(timeline->whole_since_ns, gap->end_ns);
  struct buffer *out = entry_begin(writer);
  json_put(out, "\"ph\":\"i\",\"s\":\"g\",\"cat\":\"loss\",\"name\":\"lost events\",\"ts\":");
  json_put_microseconds(out, gap->end_ns);
  json_put(out, ",\"pid\":0,\"tid\":0,\"args\":{\"cpu\":");
  json_put_number(out, gap->cpu);
  if (gap->count) {
    json_put(out, ",\"count\":");
    json_put_number(out, gap->count);
  }
  json_put(out, "}}");
}

static void put_name(struct trace_writer *writer, const char *what, const struct track *track,
                     uint32_t named_tid) {
  const char *comm = decoder_thread(writer->decoder, named_tid)->comm;
  struct buffer *out = entry_begin(writer);
  buffer_printf(out, "\"ph\":\"M\",\"name\":\"%s\"", what);
  put_place(out, track);
  json_put(out, ",\"args\":{\"name\":");
  json_put_text(out, comm, strlen(comm));
  json_put(out, "}}");
}

static void timeline_finish(struct trace_writer *writer) {
  struct timeline *timeline = writer->state;
  struct table named_processes = {0};
  TABLE_FOR_EACH (entry, &timeline->tracks) {
    struct track *track = entry->value;
    put_name(writer, "thread_name", track, track->tid);
    if (!table_get(&named_processes, track->pid) &&
        table_put(&named_processes, track->pid, track) == 0)
      put_name(writer, "process_name", track, track->pid);
    stream_file_drain(&writer->file);
  }
  table_free(&named_processes);
  json_put(&writer->file.pending, timeline->has_begun ? "\n]}\n" : "{\"traceEvents\":[]}\n");
}

static void timeline_release(void *context) {
  struct timeline *timeline = context;
  TABLE_FOR_EACH (entry, &timeline->tracks)
    free(entry->value);
  table_free(&timeline->tracks);
}

const struct trace_format timeline_format = {
    "json",
    ".json",
    sizeof(struct timeline),
    .event = timeline_event,
    .gap = timeline_gap,
    .finish = timeline_finish,
    .release = timeline_release,
};
