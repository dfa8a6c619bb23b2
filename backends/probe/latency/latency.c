#include "backends/probe/latency/latency.h"

#include "backends/probe/latency/callers.h"
#include "backends/probe/latency/load.h"
#include "backends/probe/latency/search.h"
#include "backends/probe/prober.h"
#include "base/clock.h"
#include "base/text.h"
#include "budget/memory_budget.h"
#include "ebpf/system.h"
#include "loop/loop.h"
#include "profile/pipeline.h"
#include <errno.h>

enum {
  REPORT_MS = 1000,
  OPEN_CALL_BYTES = 144, // in the kernel's two maps
};

struct start {
  const struct sonde_host *host;
  const sonde_LatencyRequest *request;
};

static struct list captures = LIST_INITIALIZER(captures);

static int latency_init(struct prober *prober, const void *options, struct error *error) {
  static uint32_t last_id;
  const struct start *start = options;
  const sonde_LatencyRequest *request = start->request;
  struct latency *latency = latency_of(prober);
  if (!request->function_count || request->function_count > LIMIT_LATENCY_FUNCTIONS)
    return ERROR(error, -EINVAL, "from 1 to %u functions can be timed at once",
                 LIMIT_LATENCY_FUNCTIONS);
  latency->host = start->host;
  latency->settings = (struct latency_settings){request->slower_than_ns, request->function_count};
  list_init(&latency->searches);
  memcpy(prober->load.settings, &latency->settings, sizeof latency->settings);
  for (uint64_t i = 0; i < LATENCY_GROUPS; i++)
    prober->groups[latency_return_group(i)].leader = &prober->groups[latency_group(i)];
  prober->slowdown_ppm = request->slowdown_ppm;
  prober->hooks.has_stacks = request->slower_than_ns;
  prober->source->least_buffer_bytes += LIMIT_LATENCY_OPEN_CALLS * OPEN_CALL_BYTES +
                                        request->function_count * sizeof *latency->counts;
  prober->source->description = (sonde_ProfileStarted){
      .event = "slow-calls", .weight_is_time = true, .capture_id = ++last_id};
  return 0;
}

static size_t counts_bytes(const struct latency *latency) {
  return latency->settings.function_count * sizeof *latency->counts;
}

static int latency_open(struct prober *prober, struct error *error) {
  struct latency *latency = latency_of(prober);
  latency->functions = calloc(latency->settings.function_count, sizeof *latency->functions);
  latency->counts =
      bpf_system_map(prober->fds.all[LATENCY_FD_COUNTS], 0, counts_bytes(latency), true);
  if (!latency->functions || !latency->counts)
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  memory_budget_reserve(latency->reserved_bytes = LIMIT_LATENCY_OPEN_CALLS * OPEN_CALL_BYTES);
  prober->source->buffer_bytes += latency->reserved_bytes;
  list_append(&captures, &latency->link);
  return 0;
}

static void latency_file_found(struct prober *prober, struct probe_file *file) {
  profile_stream_announce(prober->source->pipeline->stream, file->module);
  source_add_record(prober->source, sonde_LatencyRecord_LATENCY_RECORD_FILE,
                    sonde_LatencyFile_fields, &(sonde_LatencyFile){file->module->id});
  profile_stream_hurry(prober->source->pipeline->stream);
}

// The stack was copied where the call returned, which can be in another function or in the caller.
// With the registers of the entry, the walk starts in the function that was timed.
static void rewind_to_entry(struct latency *latency, const struct probe_note *note,
                            struct unwind_input *user) {
  uint64_t sp = note->words[NOTE_ENTRY_SP], copied_sp = arch_stack_pointer(&user->registers);
  latency->return_address = note->words[NOTE_RETURN_ADDRESS];
  if (copied_sp > sp && user->piece_count < ARRAY_SIZE(latency->pieces)) {
    latency->pieces[0] = (struct unwind_piece){copied_sp, user->stack, user->stack_size};
    for (size_t i = 0; i < user->piece_count; i++)
      latency->pieces[i + 1] = user->pieces[i];
    user->pieces = latency->pieces;
    user->piece_count++;
    user->stack = (const uint8_t *)&latency->return_address;
    user->stack_size = sizeof latency->return_address;
  }
  user->registers.pc = user->registers.value[ARCH_PC] = note->words[NOTE_ENTRY_PC];
  user->registers.value[ARCH_SP] = sp;
  if (ARCH_HAS_LINK_REGISTER)
    user->registers.value[ARCH_RETURN_ADDRESS] = latency->return_address;
}

static int latency_record(struct prober *prober, const struct probe_note *note,
                          struct raw_sample *raw) {
  struct latency *latency = latency_of(prober);
  if (note->words[NOTE_NUMBER] >= latency->settings.function_count)
    return 0;
  if (!(note->flags & PROBE_WITH_STACK)) {
    latency_learn_caller(latency, note, &raw->header);
    return 0;
  }
  if (raw->user_state == USER_STATE_NATIVE)
    rewind_to_entry(latency, note, &raw->user);
  int result = source_yield(prober->source, raw);
  if (result == 0)
    prober_charge_stack(prober, latency_group(note->words[NOTE_NUMBER]), raw);
  return result;
}

static void report_function(struct latency *latency, uint32_t number) {
  struct timed_function *function = &latency->functions[number];
  struct latency_counts *shared = &latency->counts[number];
  const struct probe_group *group = &latency->prober.groups[latency_group(number)];
  uint64_t begun = shared->begun, total_ns = shared->total_ns;
  bool is_changed = begun != function->reported_begun || total_ns != function->reported_total_ns;
  if (!function->is_known || (!is_changed && !latency->is_final))
    return;
  function->reported_begun = begun;
  function->reported_total_ns = total_ns;
  sonde_LatencyCounts counts = {number, .probed_ns = group->armed_ns - function->first_armed_ns,
                                .unprobed_ns = group->suspended_ns - function->first_suspended_ns};
  for (uint32_t i = 0; begun && i < LATENCY_BUCKETS; i++)
    if (shared->buckets[i]) {
      counts.buckets[counts.buckets_count++] = i;
      counts.counts[counts.counts_count++] =
          __atomic_exchange_n(&shared->buckets[i], 0, __ATOMIC_SEQ_CST);
    }
  // Only now, so that they cover every call in the buckets.
  counts.begun = shared->begun;
  counts.total_ns = shared->total_ns;
  counts.max_ns = shared->max_ns;
  source_add_record(latency->prober.source, sonde_LatencyRecord_LATENCY_RECORD_COUNTS,
                    sonde_LatencyCounts_fields, &counts);
}

static void report_state(struct latency *latency) {
  struct prober *prober = &latency->prober;
  sonde_LatencyState state = {prober->late_count};
  for (size_t i = 0; i < ARRAY_SIZE(prober->groups); i++)
    state.cost_ns += prober->groups[i].cost_ns;
  TEXT_COPY(state.refusal, prober->refusal.message);
  source_add_record(prober->source, sonde_LatencyRecord_LATENCY_RECORD_STATE,
                    sonde_LatencyState_fields, &state);
  if (!latency->has_told_state)
    profile_stream_hurry(prober->source->pipeline->stream);
  latency->has_told_state = true;
}

// Counts wait in the kernel while the client has no room, so none is lost.
static int latency_read(struct prober *prober) {
  struct latency *latency = latency_of(prober);
  uint64_t now_ns = clock_now_ns();
  if (!prober->is_stopping)
    latency_move_returns(latency);
  if (prober->is_stopping && !latency->is_final) {
    latency->is_final = true;
    latency->next_function = 0;
  }
  if (!latency->is_final &&
      (!prober->has_settled || !source_has_room(prober->source) ||
       (latency->has_told_state && now_ns - latency->reported_ns < REPORT_MS * NS_PER_MS)))
    return 0;
  while (latency->next_function < latency->settings.function_count) {
    report_function(latency, (uint32_t)latency->next_function++);
    if (loop_should_yield())
      return -EAGAIN;
  }
  report_state(latency);
  latency->next_function = 0;
  latency->reported_ns = now_ns;
  return 0;
}

static void latency_close(struct prober *prober) {
  struct latency *latency = latency_of(prober);
  latency_cancel_searches(latency);
  list_remove(&latency->link);
  table_free(&latency->callers);
  free(latency->functions);
  bpf_system_unmap(latency->counts, counts_bytes(latency));
  memory_budget_release(latency->reserved_bytes);
}

void latency_start(const struct sonde_host *host, struct sonde_call *call,
                   const sonde_LatencyRequest *request) {
  static struct probe_mode mode = {
      .name = "probe",
      .size = sizeof(struct latency),
      .load = latency_load,
      .asks_client = true,
      .holds_loading = true,
      .minds_crowding = true,
      .init = latency_init,
      .open = latency_open,
      .file_found = latency_file_found,
      .record = latency_record,
      .read = latency_read,
      .close = latency_close,
  };
  prober_start(host, call, &request->profile, request->program, &mode,
               &(struct start){host, request});
}

static struct latency *capture_find(const struct sonde_host *host, struct sonde_call *call,
                                    uint32_t id) {
  LIST_FOR_EACH (link, &captures) {
    struct latency *latency = CONTAINER_OF(link, struct latency, link);
    const struct sample_source *source = latency->prober.source;
    if (source->description.capture_id == id && !latency->prober.is_stopping &&
        host->call_session(source->call) == host->call_session(call))
      return latency;
  }
  return NULL;
}

void latency_add_functions(const struct sonde_host *host, struct sonde_call *call,
                           const sonde_LatencyFunctions *request) {
  struct latency *latency = capture_find(host, call, request->capture_id);
  struct probe_file *file = latency ? table_get(&latency->prober.files, request->module) : NULL;
  bool is_in_range = latency;
  for (size_t i = 0; is_in_range && i < request->functions_count; i++)
    is_in_range = request->functions[i].number < latency->settings.function_count;
  if (latency)
    latency->prober.awaits =
        request->awaited == sonde_LatencyAwaited_LATENCY_AWAITS_FUNCTION  ? PROBE_AWAITS_FUNCTION
        : request->awaited == sonde_LatencyAwaited_LATENCY_AWAITS_NOTHING ? PROBE_AWAITS_NOTHING
                                                                          : PROBE_AWAITS_MORE;
  if (!latency) {
    host->fail(call, -ECANCELED, "this session has no capture %u", request->capture_id);
  } else if (!file || !is_in_range) {
    host->fail(call, -EINVAL, "the capture has no such module or function number");
  } else if (!request->functions_count) {
    if (!request->has_more)
      probe_file_done(file);
    host->reply(call, &(sonde_LatencyAdded){0});
  } else if (latency_search(file, call, &(struct sites_request){.wanted = *request}) < 0) {
    host->fail(call, -ENOBUFS, "too many files are being searched for functions");
  }
}
