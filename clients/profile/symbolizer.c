#include "profile/symbolizer.h"

#include "base/array.h"
#include "base/text.h"
#include "profile/fold.h"
#include "profile/labels.h"

// What a frame of the aggregate has become, and what a sample through it adds to the totals.
struct named_frame {
  uint32_t location;
  bool is_marker, is_rare, is_unnamed, lacks_perf_map, calls_main;
  bool is_folded;   // its caller may choose among its names
  bool is_deferred; // its name depends on the other frames, and it has no location yet
};

struct builder {
  struct symbolizer *symbolizer;
  const struct aggregate *samples;
  struct profile *profile;
  uint32_t *mappings; // for each module, its mapping plus one
  struct named_frame *frames;
  uint32_t *stacks, *threads;
  struct table chosen; // by folded frame and caller, a location plus one
};

void symbolizer_free(struct symbolizer *symbolizer) {
  for (size_t i = 0; i < symbolizer->source_count; i++)
    source_free(symbolizer->sources[i]);
  free(symbolizer->sources);
  overloads_free(&symbolizer->overloads);
}

void symbolizer_open_sources(struct symbolizer *symbolizer) {
  // While a source is fetched, the capture goes on, and may add modules and move their array.
  while (symbolizer->source_count < symbolizer->decoder->module_count &&
         ARRAY_RESERVE(symbolizer->sources, symbolizer->source_capacity,
                       symbolizer->source_count + 1) == 0) {
    struct recorded_module module = symbolizer->decoder->modules[symbolizer->source_count];
    symbolizer->sources[symbolizer->source_count++] =
        source_open(symbolizer->client, &module, symbolizer->options);
  }
}

static void refresh_sources(struct symbolizer *symbolizer, bool is_last_time) {
  symbolizer_open_sources(symbolizer);
  for (size_t i = 0; i < symbolizer->source_count; i++) {
    struct recorded_module module = symbolizer->decoder->modules[i];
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

// Addresses are the module's own, so a mapping needs no range, and is the same in every capture.
static uint32_t mapping_for(struct builder *builder, size_t index) {
  const struct recorded_module *module = &builder->symbolizer->decoder->modules[index];
  if (!builder->mappings[index]) {
    struct profile_mapping mapping = {
        .path = module->path,
        // With a build id, offsets in a file would be taken for addresses when it is named again.
        .build_id = module->kind == sonde_ModuleKind_MODULE_MISSING ? "" : module->build_id,
        .code = module->kind == sonde_ModuleKind_MODULE_KERNEL    ? PROFILE_CODE_KERNEL
                : module->kind == sonde_ModuleKind_MODULE_JIT     ? PROFILE_CODE_JIT
                : module->kind == sonde_ModuleKind_MODULE_RUNTIME ? PROFILE_CODE_RUNTIME
                                                                  : PROFILE_CODE_NATIVE};
    builder->mappings[index] = profile_add_mapping(builder->profile, &mapping) + 1;
  }
  return builder->mappings[index] - 1;
}

uint32_t symbolizer_add_location(struct profile *profile, uint32_t mapping, uint64_t address,
                                 const struct frame_name *names, size_t count) {
  struct profile_line lines[SOURCE_NAMES_MAX];
  for (size_t i = 0; i < count; i++) {
    struct profile_function function = {names[i].name, names[i].system_name, names[i].file};
    lines[i] = (struct profile_line){profile_add_function(profile, &function), names[i].line};
  }
  return profile_add_location(profile, &(struct profile_location){mapping, address, lines, count});
}

static uint32_t add_runtime_location(struct builder *builder, const struct recorded_frame *frame) {
  const struct recorded_function *function = interner_key(
      &builder->symbolizer->decoder->functions, (uint32_t)(frame->address >> RUNTIME_LINE_BITS));
  struct frame_name name = {function->name, function->name, function->file,
                            frame->address % (1U << RUNTIME_LINE_BITS)};
  return symbolizer_add_location(builder->profile, mapping_for(builder, frame->module - 1), 0,
                                 &name, 1);
}

static uint32_t add_named_location(struct builder *builder, const struct source *source,
                                   const struct recorded_frame *frame, struct frame_name *names,
                                   size_t count) {
  for (size_t i = 0; i < count; i++)
    overloads_apply(&builder->symbolizer->overloads, &names[i]);
  uint32_t mapping = source ? mapping_for(builder, frame->module - 1) : PROFILE_NONE;
  return symbolizer_add_location(builder->profile, mapping, frame->address, names, count);
}

static struct source *source_of(const struct builder *builder, const struct recorded_frame *frame) {
  return frame->module && frame->module <= builder->symbolizer->source_count
             ? builder->symbolizer->sources[frame->module - 1]
             : NULL;
}

static struct named_frame name_frame(struct builder *builder, const struct recorded_frame *frame,
                                     bool may_defer) {
  const char *marker = frame->module == MODULE_OF_RARE          ? PROFILE_RARE_NAME
                       : frame->module == MODULE_OF_TRUNCATED   ? PROFILE_TRUNCATED_NAME
                       : frame->module == MODULE_OF_FIRST_TOUCH ? PROFILE_FIRST_TOUCH_NAME
                                                                : NULL;
  if (marker)
    return (struct named_frame){profile_add_marker(builder->profile, marker), .is_marker = true,
                                .is_rare = frame->module == MODULE_OF_RARE};
  const struct symbolizer *symbolizer = builder->symbolizer;
  struct source *source = source_of(builder, frame);
  if (source && source->module.kind == sonde_ModuleKind_MODULE_RUNTIME)
    return (struct named_frame){add_runtime_location(builder, frame)};
  struct frame_name names[SOURCE_NAMES_MAX];
  uint64_t map_size = frame->perf_map_size;
  if (source && !map_size)
    map_size = symbolizer->decoder->modules[frame->module - 1].first_perf_map_size;
  size_t count = source_name(source, frame->address, map_size, names);
  bool is_deferred = false;
  for (size_t i = 0; may_defer && i < count; i++)
    is_deferred |= overloads_note(&builder->symbolizer->overloads, &names[i]);
  if (is_deferred)
    return (struct named_frame){.is_folded = names[count - 1].is_folded, .is_deferred = true};
  bool is_unnamed = names[count - 1].is_unnamed;
  return (struct named_frame){add_named_location(builder, source, frame, names, count),
                              .is_folded = names[count - 1].is_folded, .is_unnamed = is_unnamed,
                              .calls_main = strcmp(names[0].name, "__libc_start_call_main") == 0,
                              .lacks_perf_map = is_unnamed && source && source->perf_map &&
                                                !source->perf_map_size};
}

static uint32_t name_thread(struct profile *profile, const struct recorded_thread *recorded) {
  struct cgroup_labels labels = cgroup_labels(recorded->cgroup ? recorded->cgroup : "");
  struct profile_thread thread = {recorded->comm,   recorded->pid,       recorded->tid,
                                  recorded->cgroup, labels.container_id, labels.unit};
  return profile_add_thread(profile, &thread);
}

// Debug info describes the calls of only one of the functions in a folded caller. With
// `only_notes`, the chosen names are shown to the overloads, and the result means nothing.
static uint32_t location_of(struct builder *builder, const struct stack_node *node,
                            bool only_notes) {
  const struct aggregate *samples = builder->samples;
  const struct named_frame *named = &builder->frames[node->location];
  if (!named->is_folded || node->caller == PROFILE_NONE)
    return named->location;
  uint32_t from = samples->table.stacks[node->caller].location;
  const struct recorded_frame *frame = interner_key(&samples->frames, node->location);
  const struct recorded_frame *caller = interner_key(&samples->frames, from);
  if (caller->module != frame->module || builder->frames[from].is_folded)
    return named->location;
  uint64_t key = (uint64_t)node->location << 32 | from;
  uintptr_t chosen = (uintptr_t)table_get(&builder->chosen, key);
  if (!chosen) {
    struct source *source = builder->symbolizer->sources[frame->module - 1];
    struct frame_name names[SOURCE_NAMES_MAX];
    size_t count = module_names_lookup_from(source->names, frame->address, caller->address, names,
                                            SOURCE_NAMES_MAX);
    for (size_t i = 0; only_notes && i < count; i++)
      overloads_note(&builder->symbolizer->overloads, &names[i]);
    chosen =
        (only_notes ? 0 : add_named_location(builder, source, frame, names, count)) + (uintptr_t)1;
    table_put(&builder->chosen, key, (void *)chosen);
  }
  return (uint32_t)(chosen - 1);
}

static const char *function_at(const struct builder *builder, uint32_t frame) {
  struct profile_location location =
      profile_location(builder->profile, builder->frames[frame].location);
  return profile_function(builder->profile, location.lines[location.line_count - 1].function)->name;
}

// A function that ends in a tail call leaves the stack. Only of `main` is that certain from the
// stack alone, as glibc's __libc_start_call_main calls nothing else outside glibc.
static uint32_t caller_of(struct builder *builder, const struct stack_node *node) {
  if (node->caller == PROFILE_NONE)
    return PROFILE_NONE;
  const struct aggregate *samples = builder->samples;
  uint32_t from = samples->table.stacks[node->caller].location;
  uint32_t stack = builder->stacks[node->caller];
  const struct named_frame *named = &builder->frames[node->location];
  if (!builder->frames[from].calls_main || named->is_marker || named->is_unnamed ||
      named->is_folded || profile_failed(builder->profile))
    return stack;
  const struct recorded_frame *caller = interner_key(&samples->frames, from);
  struct recorded_frame frame =
      *(const struct recorded_frame *)interner_key(&samples->frames, node->location);
  struct source *source = source_of(builder, &frame);
  if (!source || !source->names || frame.module == caller->module ||
      strcmp(function_at(builder, node->location), "main") == 0 ||
      text_starts_with(function_at(builder, node->location), "main.") ||
      !(frame.address = module_names_main(source->names)))
    return stack;
  struct frame_name name;
  module_names_lookup(source->names, frame.address, &name, 1);
  return strcmp(name.name, function_at(builder, node->location)) == 0
             ? stack
             : profile_add_stack(builder->profile, stack,
                                 add_named_location(builder, source, &frame, &name, 1));
}

static void add_stacks(struct builder *builder) {
  const struct aggregate *samples = builder->samples;
  for (uint32_t i = 0; i < samples->frames.count; i++)
    builder->frames[i] = name_frame(builder, interner_key(&samples->frames, i), true);
  for (size_t i = 0; i < samples->table.stack_count; i++)
    location_of(builder, &samples->table.stacks[i], true);
  table_free(&builder->chosen);
  for (uint32_t i = 0; i < samples->frames.count; i++)
    if (builder->frames[i].is_deferred)
      builder->frames[i] = name_frame(builder, interner_key(&samples->frames, i), false);
  for (size_t i = 0; i < samples->table.stack_count; i++) {
    const struct stack_node *node = &samples->table.stacks[i];
    builder->stacks[i] = profile_add_stack(builder->profile, caller_of(builder, node),
                                           location_of(builder, node, false));
  }
  table_free(&builder->chosen);
}

static void add_samples(struct builder *builder, const sonde_ProfileStarted *started) {
  const struct aggregate *samples = builder->samples;
  struct profile *profile = builder->profile;
  for (uint32_t i = 0; i < samples->threads.count; i++)
    builder->threads[i] = name_thread(profile, interner_key(&samples->threads, i));
  for (size_t i = 0; i < samples->table.row_count; i++) {
    struct profile_sample row = samples->table.rows[i];
    row.thread = builder->threads[row.thread];
    row.stack =
        row.stack == PROFILE_NONE
            ? profile_add_stack(profile, PROFILE_NONE, profile_add_marker(profile, "[unknown]"))
            : builder->stacks[row.stack];
    if (!started->wall_clock && strcmp(started->event, "memory") != 0)
      row.state = "";
    if (!started->weight_is_time) {
      row.events = row.time_ns;
      row.time_ns = row.count * started->period_ns;
    }
    profile_add_sample(profile, &row);
  }
}

static uint32_t translate(const uint32_t *indexes, uint32_t index) {
  return index == PROFILE_NONE ? index : indexes[index];
}

static void add_waits(struct builder *builder, uint64_t start_unix_ns) {
  const struct wait_table *waits = &builder->samples->table.waits;
  for (size_t i = 0; i < waits->count; i++) {
    struct profile_wait wait = waits->rows[i];
    wait.start_unix_ns += start_unix_ns;
    wait.thread = builder->threads[wait.thread];
    wait.stack = translate(builder->stacks, wait.stack);
    wait.waker_thread = translate(builder->threads, wait.waker_thread);
    wait.waker_stack = translate(builder->stacks, wait.waker_stack);
    profile_add_wait(builder->profile, &wait);
  }
  profile_count_dropped_waits(builder->profile, waits->dropped);
}

// Callees come after their callers, so going backwards sums the samples that pass through each.
static void count_frames(const struct builder *builder, struct symbol_totals *totals) {
  const struct sample_table *table = &builder->samples->table;
  AUTO_FREE struct {
    uint64_t all, folded;
  } *through = calloc(table->stack_count + 1, sizeof *through);
  if (!through) {
    profile_fail(builder->profile);
    return;
  }
  for (size_t i = 0; i < table->row_count; i++)
    if (table->rows[i].stack != PROFILE_NONE)
      through[table->rows[i].stack].all += table->rows[i].count;
  for (size_t i = table->stack_count; i-- > 0;) {
    const struct named_frame *frame = &builder->frames[table->stacks[i].location];
    uint64_t count = through[i].all, folded = frame->is_rare ? count : through[i].folded;
    totals->frames += frame->is_marker ? 0 : count;
    totals->unnamed_frames += frame->is_unnamed ? count : 0;
    totals->unnamed_jit_frames += frame->lacks_perf_map ? count : 0;
    uint32_t caller = table->stacks[i].caller;
    if (caller == PROFILE_NONE) {
      totals->folded_samples += folded;
    } else {
      through[caller].all += count;
      through[caller].folded += folded;
    }
  }
}

struct profile *symbolizer_build(struct symbolizer *symbolizer, const struct aggregate *samples,
                                 const sonde_ProfileStarted *started,
                                 struct symbol_totals *totals) {
  refresh_sources(symbolizer, symbolizer->has_ended);
  struct builder builder = {
      .symbolizer = symbolizer,
      .samples = samples,
      .profile = profile_new(),
      .mappings = calloc(symbolizer->source_count + 1, sizeof *builder.mappings),
      .frames = calloc(samples->frames.count + 1, sizeof *builder.frames),
      .stacks = calloc(samples->table.stack_count + 1, sizeof *builder.stacks),
      .threads = calloc(samples->threads.count + 1, sizeof *builder.threads),
  };
  *totals = (struct symbol_totals){0};
  bool is_ready =
      builder.profile && builder.mappings && builder.frames && builder.stacks && builder.threads;
  if (is_ready) {
    profile_set_info(
        builder.profile,
        &(struct profile_info){.time_name = started->wall_clock  ? "wall"
                                            : started->period_ns ? "cpu"
                                                                 : "",
                               .event_name = started->weight_is_time ? "" : started->event,
                               .period_ns = started->period_ns,
                               .start_unix_ns = started->start_unix_ns,
                               .host = started->host,
                               .slot_ns = samples->table.slot_ns,
                               .longer_than_ns = started->longer_than_ns,
                               .has_wakers = started->has_wakers});
    add_stacks(&builder);
    add_samples(&builder, started);
    add_waits(&builder, started->start_unix_ns);
    count_frames(&builder, totals);
  }
  free(builder.mappings);
  free(builder.frames);
  free(builder.stacks);
  free(builder.threads);
  if (is_ready && !profile_failed(builder.profile))
    return builder.profile;
  profile_free(builder.profile);
  return NULL;
}
