#include "backends/probe/heap/windows.h"

#include "backends/probe/heap/blocks.h"
#include "base/clock.h"
#include "base/hash.h"

// Limit: processes whose CPU time tells how much of their work a window saw. Past it: the elapsed
// time does.
#define LIMIT_HEAP_TIMED_PROCESSES 128U

enum {
  CLOSE_HITS = 20, // a pause longer than so many hits may be a wait
  SHORTEST_WINDOW_MS = 3,
  WINDOW_DOUBLINGS = 4,
};

static struct heap_moment moment_at(struct heap_capture *capture, uint64_t time_ns) {
  if (capture->processes.count > LIMIT_HEAP_TIMED_PROCESSES)
    return (struct heap_moment){time_ns};
  LIST_FOR_EACH (link, &capture->all_processes) {
    struct heap_process *process = CONTAINER_OF(link, struct heap_process, link);
    uint64_t cpu_ns = MAX(clock_process_cpu_ns(process->pid), process->cpu_ns);
    capture->cpu_ns += cpu_ns - process->cpu_ns;
    process->cpu_ns = cpu_ns;
  }
  return (struct heap_moment){time_ns, MAX(capture->cpu_ns, 1U)};
}

// Many short windows meet more of a program's phases. But most open while it waits, so only a long
// one sees how a burst of its work ends.
// The first ones are short, so that even a brief capture has several.
static void choose_next_length(struct heap_capture *capture, uint64_t time_ns) {
  uint64_t doublings = MIN(1 + capture->gap_count / 3, (uint64_t)WINDOW_DOUBLINGS);
  capture->gap_count++;
  capture->prober.governor.window_ns = SHORTEST_WINDOW_MS * NS_PER_MS
                                       << hash_u64(time_ns) % doublings;
}

static void window_change(struct heap_capture *capture, size_t group, struct heap_moment moment) {
  uint64_t time_ns = moment.time_ns;
  struct heap_window *window = &capture->windows[group];
  sonde_HeapWindow *record = &window->record;
  uint64_t wire_ns = MAX(heap_wire_time(capture, time_ns), MAX(record->start_ns, record->end_ns));
  window->is_open = !window->is_open;
  if (window->is_open) {
    *record = (sonde_HeapWindow){(sonde_HeapCalls)group, wire_ns, .start_cpu_ns = moment.cpu_ns};
    memset(window->last_hits, 0, sizeof window->last_hits);
  } else {
    record->end_ns = wire_ns;
    record->end_cpu_ns = moment.cpu_ns;
    // A window that the capture's end closes has no gap after it.
    if (capture->prober.is_stopping && window->epoch % 2 == 0 && window->change_count == 0 &&
        !capture->prober.groups[group].is_suspended)
      return;
    capture->missed_ns[group] = time_ns;
    choose_next_length(capture, time_ns);
    // The sooner a block is looked at, the fewer are freed before that.
    LIST_FOR_EACH (link, &capture->all_processes)
      CONTAINER_OF(link, struct heap_process, link)->inspect_ns = 0;
  }
  source_add_record(capture->prober.source, sonde_HeapRecord_HEAP_RECORD_WINDOW,
                    sonde_HeapWindow_fields, record);
}

static void apply_next_change(struct heap_capture *capture, size_t group) {
  struct heap_window *window = &capture->windows[group];
  struct heap_moment moment = window->changes[0];
  memmove(window->changes, window->changes + 1, --window->change_count * sizeof moment);
  window_change(capture, group, moment);
}

void heap_windows_advance(struct heap_capture *capture, uint64_t time_ns) {
  for (size_t group = 0; group < HEAP_GROUPS; group++) {
    struct heap_window *window = &capture->windows[group];
    // The ring's records are from before now, so a change waits for those that precede it.
    while (window->epoch != capture->prober.control->groups[group].epoch) {
      if (window->change_count == ARRAY_SIZE(window->changes))
        apply_next_change(capture, group);
      window->changes[window->change_count++] =
          moment_at(capture, capture->prober.groups[group].epoch_ns);
      window->epoch++;
    }
    while (window->change_count && window->changes[0].time_ns <= time_ns)
      apply_next_change(capture, group);
  }
}

void heap_window_count(struct heap_window *window, const struct sample_header *header,
                       const struct heap_note *note, uint64_t cost_ns) {
  if (!window->is_open)
    return;
  __auto_type last = &window->last_hits[header->tid % ARRAY_SIZE(window->last_hits)];
  uint64_t pause_ns = last->tid == header->tid ? header->time_ns - last->time_ns : UINT64_MAX;
  bool is_free = note->event == HEAP_FREED || note->event == HEAP_UNMAPPED;
  window->record.net_blocks += is_free ? -(note->address != 0) : !note->old_address;
  window->record.probe_ns += cost_ns;
  window->record.active_ns += MIN(pause_ns, CLOSE_HITS * cost_ns);
  last->tid = header->tid;
  last->time_ns = header->time_ns;
}

void heap_windows_interrupt(struct heap_capture *capture, uint64_t time_ns) {
  for (size_t group = 0; group < HEAP_GROUPS; group++)
    if (capture->windows[group].is_open) {
      struct heap_moment moment = moment_at(capture, time_ns);
      window_change(capture, group, moment);
      window_change(capture, group, moment);
    }
}
