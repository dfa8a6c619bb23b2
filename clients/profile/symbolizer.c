#include "profile/symbolizer.h"

#include "base/array.h"
#include "profile/labels.h"
#include <inttypes.h>
#include <stdio.h>

enum {
  INLINED_FRAMES = 128
};

// What a recorded frame or stack has become. Zeroed is not yet.
struct named {
  bool is_known;
  uint32_t index;
  uint32_t depth, unnamed, unnamed_jit; // in frames, down from the root
};

struct builder {
  const struct symbolizer *symbolizer;
  struct profile *profile;
  struct named *mappings, *frames, *stacks, *threads;
  uint32_t *chain; // stacks that wait for their callers
  size_t chain_capacity;
};

void symbolizer_free(struct symbolizer *symbolizer) {
  for (size_t i = 0; i < symbolizer->source_count; i++)
    source_free(symbolizer->sources[i]);
  free(symbolizer->sources);
}

void symbolizer_open_sources(struct symbolizer *symbolizer) {
  // While a source is fetched, the capture goes on, and may add modules and move their array.
  while (symbolizer->source_count < symbolizer->recording->module_count &&
         ARRAY_RESERVE(symbolizer->sources, symbolizer->source_capacity,
                       symbolizer->source_count + 1) == 0) {
    struct recorded_module module = symbolizer->recording->modules[symbolizer->source_count];
    symbolizer->sources[symbolizer->source_count++] =
        source_open(symbolizer->client, &module, symbolizer->options);
  }
}

static void refresh_sources(struct symbolizer *symbolizer, bool is_last_time) {
  symbolizer_open_sources(symbolizer);
  for (size_t i = 0; i < symbolizer->source_count; i++) {
    struct recorded_module module = symbolizer->recording->modules[i];
    struct source *source = symbolizer->sources[i];
    if (!source)
      continue;
    source->has_new_frames |= source->module.frame_count != module.frame_count;
    source->module.frame_count = module.frame_count;
    if (!source->perf_map)
      source_refresh(source, &module);
  }
  sources_read_perf_maps(symbolizer->sources, symbolizer->source_count, is_last_time);
}

void symbolizer_refresh_sources(struct symbolizer *symbolizer) {
  refresh_sources(symbolizer, false);
}

static uint32_t mapping_for(struct builder *builder, size_t index) {
  const struct recorded_module *module = &builder->symbolizer->recording->modules[index];
  struct named *named = &builder->mappings[index];
  if (!named->is_known) {
    bool is_kernel = module->kind == sonde_ModuleKind_MODULE_KERNEL;
    bool is_jit = module->kind == sonde_ModuleKind_MODULE_JIT;
    struct profile_mapping mapping = {.path = module->path,
                                      .build_id = module->build_id,
                                      .start = is_kernel || is_jit ? module->lowest_address : 0,
                                      .limit = module->highest_address + 1,
                                      .code = is_kernel ? PROFILE_CODE_KERNEL
                                              : is_jit  ? PROFILE_CODE_JIT
                                                        : PROFILE_CODE_NATIVE};
    *named = (struct named){true, profile_add_mapping(builder->profile, &mapping)};
  }
  return named->index;
}

static uint32_t add_location(struct profile *profile, uint32_t mapping, uint64_t address,
                             const struct frame_name *names, size_t count) {
  struct profile_line lines[INLINED_FRAMES];
  for (size_t i = 0; i < count; i++) {
    struct profile_function function = {names[i].name, names[i].system_name, names[i].file};
    lines[i] = (struct profile_line){profile_add_function(profile, &function), names[i].line};
  }
  return profile_add_location(profile, &(struct profile_location){mapping, address, lines, count});
}

static uint32_t add_marker(struct profile *profile, uint32_t caller, const char *name) {
  return profile_add_stack(
      profile, caller, add_location(profile, PROFILE_NONE, 0, &(struct frame_name){name, name}, 1));
}

// For every source but an ELF file's, which can have several names at one address.
static struct frame_name plain_name(struct source *source, uint64_t address, char *text,
                                    size_t text_size) {
  if (!source)
    return (struct frame_name){"[unknown]", "[unknown]", .is_unnamed = true};
  const char *name = source->perf_map ? perf_map_lookup(source->perf_map, address)
                                      : kernel_symbols_lookup(&source->kernel, address);
  if (name)
    return (struct frame_name){name, name};
  // Where JIT functions start is unknown, and a frame for each address would shred the graph.
  if (source->perf_map)
    snprintf(text, text_size, "[jit]");
  else
    snprintf(text, text_size, "%s+0x%" PRIx64, basename(source->module.path), address);
  return (struct frame_name){text, text, .is_unnamed = true};
}

static const struct named *name_frame(struct builder *builder, uint32_t index) {
  struct named *named = &builder->frames[index];
  if (named->is_known)
    return named;
  const struct symbolizer *symbolizer = builder->symbolizer;
  const struct recorded_frame *frame = interner_key(&symbolizer->recording->frames, index);
  struct source *source = frame->module && frame->module <= symbolizer->source_count
                              ? symbolizer->sources[frame->module - 1]
                              : NULL;
  struct frame_name names[INLINED_FRAMES];
  char text[320];
  size_t count = 1;
  if (source && source->names)
    count = module_names_lookup(source->names, frame->address, names, INLINED_FRAMES);
  else
    names[0] = plain_name(source, frame->address, text, sizeof text);
  uint32_t mapping = source ? mapping_for(builder, frame->module - 1) : PROFILE_NONE;
  bool is_unnamed = names[count - 1].is_unnamed;
  *named = (struct named){
      true, add_location(builder->profile, mapping, frame->address, names, count), 1, is_unnamed,
      is_unnamed && source && source->perf_map && !source->perf_map_size};
  return named;
}

static struct named name_stack(struct builder *builder, uint32_t index) {
  const struct interner *stacks = &builder->symbolizer->recording->stacks;
  size_t waiting = 0;
  for (; index < RECORDING_TRUNCATED_ROOT && !builder->stacks[index].is_known;
       index = ((const struct recorded_stack *)interner_key(stacks, index))->caller) {
    if (ARRAY_RESERVE(builder->chain, builder->chain_capacity, waiting + 1) < 0) {
      profile_fail(builder->profile);
      return (struct named){0};
    }
    builder->chain[waiting++] = index;
  }
  struct named stack = {true, PROFILE_NONE};
  if (index == RECORDING_TRUNCATED_ROOT)
    stack.index = add_marker(builder->profile, PROFILE_NONE, PROFILE_TRUNCATED_NAME);
  else if (index != RECORDING_ROOT)
    stack = builder->stacks[index];
  while (waiting--) {
    index = builder->chain[waiting];
    const struct named *frame =
        name_frame(builder, ((const struct recorded_stack *)interner_key(stacks, index))->frame);
    stack = (struct named){true, profile_add_stack(builder->profile, stack.index, frame->index),
                           stack.depth + 1, stack.unnamed + frame->unnamed,
                           stack.unnamed_jit + frame->unnamed_jit};
    builder->stacks[index] = stack;
  }
  if (stack.index == PROFILE_NONE)
    stack.index = add_marker(builder->profile, PROFILE_NONE, "[unknown]");
  return stack;
}

static const char *const state_names[_sonde_ThreadState_ARRAYSIZE] = {
    [sonde_ThreadState_THREAD_RUNNING] = "running",
    [sonde_ThreadState_THREAD_RUNNABLE] = "runnable",
    [sonde_ThreadState_THREAD_SLEEPING] = "sleeping",
    [sonde_ThreadState_THREAD_DISK_WAIT] = "disk wait",
    [sonde_ThreadState_THREAD_STOPPED] = "stopped",
    [sonde_ThreadState_THREAD_WAITING] = "waiting",
    [sonde_ThreadState_THREAD_IN_KERNEL] = "in kernel",
};

static uint32_t thread_for(struct builder *builder, uint32_t index) {
  struct named *named = &builder->threads[index];
  if (!named->is_known) {
    const struct recorded_thread *recorded =
        interner_key(&builder->symbolizer->recording->threads, index);
    struct cgroup_labels labels = cgroup_labels(recorded->cgroup ? recorded->cgroup : "");
    struct profile_thread thread = {recorded->comm,   recorded->pid,       recorded->tid,
                                    recorded->cgroup, labels.container_id, labels.unit};
    *named = (struct named){true, profile_add_thread(builder->profile, &thread)};
  }
  return named->index;
}

static void add_sample(struct builder *builder, uint32_t index, const sonde_ProfileStarted *started,
                       struct symbol_totals *totals) {
  const struct recording *recording = builder->symbolizer->recording;
  const struct recorded_sample *recorded = interner_key(&recording->samples, index);
  struct named stack = name_stack(builder, recorded->stack);
  struct recorded_sum sum = recording->sums[index];
  struct profile_sample sample = {
      .thread = thread_for(builder, recorded->thread),
      .stack = stack.index,
      .state = started->wall_clock ? state_names[recorded->state] : "",
      .count = sum.count,
      .time_ns = started->weight_is_time ? sum.weight : sum.count * started->period_ns,
      .events = started->weight_is_time ? 0 : sum.weight,
      .slot = recorded->slot,
  };
  profile_add_sample(builder->profile, &sample);
  totals->frames += sum.count * stack.depth;
  totals->unnamed_frames += sum.count * stack.unnamed;
  totals->unnamed_jit_frames += sum.count * stack.unnamed_jit;
}

struct profile *symbolizer_build(struct symbolizer *symbolizer, const sonde_ProfileStarted *started,
                                 struct symbol_totals *totals) {
  refresh_sources(symbolizer, symbolizer->has_ended);
  // Fetching debug info lets a running capture add samples; those wait for the next build.
  const struct recording *recording = symbolizer->recording;
  size_t sample_count = recording->samples.count;
  struct builder builder = {
      .symbolizer = symbolizer,
      .profile = profile_new(),
      .mappings = calloc(recording->module_count + 1, sizeof *builder.mappings),
      .frames = calloc(recording->frames.count + 1, sizeof *builder.frames),
      .stacks = calloc(recording->stacks.count + 1, sizeof *builder.stacks),
      .threads = calloc(recording->threads.count + 1, sizeof *builder.threads),
  };
  *totals = (struct symbol_totals){0};
  bool is_ready =
      builder.profile && builder.mappings && builder.frames && builder.stacks && builder.threads;
  for (uint32_t i = 0; is_ready && i < sample_count; i++)
    add_sample(&builder, i, started, totals);
  free(builder.mappings);
  free(builder.frames);
  free(builder.stacks);
  free(builder.threads);
  free(builder.chain);
  if (is_ready && !profile_failed(builder.profile))
    return builder.profile;
  profile_free(builder.profile);
  return NULL;
}
