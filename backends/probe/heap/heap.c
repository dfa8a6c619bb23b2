#include "backends/probe/heap/heap.h"

#include "backends/probe/heap/allocators.h"
#include "backends/probe/heap/blocks.h"
#include "backends/probe/heap/events.h"
#include "backends/probe/heap/inspections.h"
#include "backends/probe/heap/loader.h"
#include "backends/probe/heap/windows.h"
#include "backends/probe/prober.h"
#include "base/clock.h"
#include "base/text.h"
#include "process/procfs.h"

static int mode_init(struct prober *prober, const void *options, UNUSED struct error *error) {
  struct heap_capture *capture = heap_capture_of(prober);
  sonde_ProfileStarted *description = &prober->source->description;
  prober->slowdown_ppm = ((const sonde_HeapRequest *)options)->slowdown_ppm;
  prober->hooks.has_faults = prober->slowdown_ppm < PROBE_NO_LIMIT_PPM;
  prober->groups[HEAP_GROUP_FAULTS].policy = PROBE_ON;
  capture->start_ns = clock_now_ns();
  capture->clock_offset_ns = proc_monotonic_offset_ns();
  list_init(&capture->all_processes);
  TEXT_COPY(description->event, "memory");
  description->hz = 0;
  description->period_ns = 0;
  description->weight_is_time = description->kernel_frames = false;
  return 0;
}

static void file_searched(struct helper_call *call, int result, struct helper_data *answer) {
  struct probe_file *file = CONTAINER_OF(call, struct probe_file, call);
  struct sample_source *source = file->prober->source;
  const struct heap_file *found = (const void *)answer->bytes.data;
  if (result == 0 &&
      (found->site_count || found->range_count || found->runtime || found->is_python) &&
      !(file->data = malloc(sizeof *found)))
    result = -ENOMEM;
  if (result == 0 && file->data)
    memcpy(file->data, found, sizeof *found);
  for (size_t i = 0; result == 0 && i < found->site_count; i++)
    result = probe_file_add_site(file, ((const struct probe_site *)(found + 1))[i]);
  if (result < 0)
    source_warn(source, "files_not_searched", 1);
  else if (found->has_unseen_returns)
    profile_stream_notice(source->pipeline->stream,
                          "some returns of an allocator cannot be probed safely, so a few of its "
                          "blocks may be missing");
  probe_file_done(file);
}

static void mode_file_found(UNUSED struct prober *prober, struct probe_file *file) {
  int result = probe_file_call(file, heap_search_file, NULL, 0, file_searched);
  if (result < 0)
    file_searched(&file->call, result, &(struct helper_data){0});
}

static void mode_sideband(struct prober *prober, const struct sideband *sideband) {
  heap_processes_follow(heap_capture_of(prober), sideband);
}

static int mode_read(struct prober *prober) {
  struct heap_capture *capture = heap_capture_of(prober);
  struct sample_source *source = prober->source;
  heap_windows_advance(capture, source->complete_ns);
  if (prober->lost_notes != capture->lost_count)
    heap_windows_interrupt(capture, source->complete_ns);
  capture->lost_count = prober->lost_notes;
  uint64_t due_ns = heap_inspections_follow(capture, clock_now_ns());
  if (due_ns && (!source->next_read_ns || due_ns < source->next_read_ns))
    source->next_read_ns = due_ns;
  return 0;
}

static void mode_close(struct prober *prober) {
  struct heap_capture *capture = heap_capture_of(prober);
  helper_call_cancel(&capture->inspection);
  helper_waiter_stop(&capture->waiter);
  heap_processes_free(capture);
}

static struct probe_mode mode = {
    .name = "probe",
    .size = sizeof(struct heap_capture),
    .load = heap_load,
    .holds_loading = true,
    .minds_crowding = true,
    .init = mode_init,
    .file_found = mode_file_found,
    .record = heap_event_record,
    .sideband = mode_sideband,
    .read = mode_read,
    .close = mode_close,
};

void heap_start(const struct sonde_host *host, struct sonde_call *call,
                const sonde_HeapRequest *request) {
  prober_start(host, call, &request->profile, request->program, &mode, request);
}
