#include "backends/sampler/plugin_source.h"

#include "base/clock.h"
#include "base/text.h"
#include "budget/memory_budget.h"
#include "process/thread_list.h"
#include "profile/pipeline.h"
#include <stdarg.h>
#include <stdio.h>

// Limit: sources that plug-ins add. Past it: refused.
#define LIMIT_PLUGIN_SOURCES 16U

enum {
  LONGEST_PERIOD_MS = 8
};

struct plugin_type {
  struct source_type type;
  const struct sonde_source_type *hooks;
};

struct sonde_source {
  struct sample_source source;
  const struct sonde_source_type *hooks;
  struct sonde_capture capture;
  struct thread_list *threads;
  struct error error;
  uint64_t read_ns; // when the unfinished read began
  max_align_t context[];
};

static struct plugin_type types[LIMIT_PLUGIN_SOURCES];
static size_t type_count;

const struct source_type *plugin_source_find(const char *name) {
  for (size_t i = 0; i < type_count; i++)
    if (strcmp(types[i].type.name, name) == 0)
      return &types[i].type;
  return NULL;
}

static struct sonde_source *plugin_of(struct sample_source *source) {
  return CONTAINER_OF(source, struct sonde_source, source);
}

static bool is_unfinished(int result) {
  return result == -EAGAIN || result == -EINPROGRESS;
}

static int explain(const struct sonde_source *plugin, int result, struct error *error) {
  return ERROR(error, result, "the source '%s' failed: %s", plugin->hooks->name,
               plugin->error.message[0] ? plugin->error.message : strerror(-result));
}

static int plugin_init(struct sample_source *source, struct error *error) {
  struct sonde_source *plugin = plugin_of(source);
  const sonde_ProfileRequest *request = source->request;
  const struct target *target = source->target;
  plugin->hooks = ((const struct plugin_type *)source->type)->hooks;
  plugin->capture = (struct sonde_capture){
      sizeof plugin->capture,
      request->event,
      request->hz,
      request->period,
      request->wall_clock,
      target->kind == TARGET_TASKS    ? SONDE_TARGET_THREADS
      : target->kind == TARGET_CGROUP ? SONDE_TARGET_CGROUP
                                      : SONDE_TARGET_MACHINE,
      target->cgroup_fd,
      target->inherit,
      target->at_exec,
      proc_monotonic_offset_ns(),
  };
  struct sonde_source_description given = {0};
  int result = plugin->hooks->describe(plugin->context, plugin, &plugin->capture, &given);
  if (result < 0)
    return explain(plugin, result, error);
  if (request->wall_clock && !given.period_ns)
    return ERROR(error, -EINVAL, "the source '%s' does not measure time", plugin->hooks->name);
  source->description = (sonde_ProfileStarted){
      .hz = given.period_ns ? (uint32_t)(NS_PER_S / given.period_ns) : request->hz,
      .period_ns = given.period_ns,
      .weight_is_time = given.period_ns,
      .kernel_frames = given.kernel_frames,
      .wall_clock = request->wall_clock};
  text_copy(source->description.event, sizeof given.event, given.event);
  source->buffer_bytes = source->least_buffer_bytes = given.buffer_bytes;
  return 0;
}

static int plugin_open(struct sample_source *source, struct error *error) {
  struct sonde_source *plugin = plugin_of(source);
  if (!plugin->threads) {
    if (!(plugin->threads = thread_list_new(source->target)))
      return ERROR(error, -ENOMEM, "the agent ran out of memory");
    memory_budget_reserve(source->buffer_bytes);
  }
  int result = plugin->hooks->open(plugin->context);
  return result < 0 && !is_unfinished(result) ? explain(plugin, result, error) : MIN(result, 0);
}

static int plugin_read(struct sample_source *source) {
  struct sonde_source *plugin = plugin_of(source);
  if (!plugin->read_ns)
    plugin->read_ns = clock_now_ns();
  int result = source->has_finished ? 0 : plugin->hooks->read(plugin->context);
  if (is_unfinished(result))
    return result;
  source_warn(source, "source_failures", result < 0);
  source->has_finished |= result < 0;
  source->complete_ns = plugin->read_ns;
  plugin->read_ns = 0;
  return 0;
}

static int plugin_stop(struct sample_source *source) {
  struct sonde_source *plugin = plugin_of(source);
  int result = plugin->hooks->stop ? plugin->hooks->stop(plugin->context) : 0;
  return is_unfinished(result) ? result : 0;
}

static int plugin_close(struct sample_source *source) {
  struct sonde_source *plugin = plugin_of(source);
  if (!plugin->threads)
    return 0;
  int result = plugin->hooks->close(plugin->context);
  if (is_unfinished(result))
    return result;
  thread_list_free(plugin->threads);
  memory_budget_release(source->buffer_bytes);
  return 0;
}

static int add(const struct sonde_source_type *hooks) {
  if (hooks->size < sizeof *hooks || !hooks->name || !hooks->name[0] ||
      strlen(hooks->name) >= pb_membersize(sonde_ProfileRequest, source) || !hooks->describe ||
      !hooks->open || !hooks->read || !hooks->close || hooks->context_size > INT32_MAX)
    return -EINVAL;
  if (plugin_source_find(hooks->name) || strcmp(hooks->name, "perf") == 0 ||
      strcmp(hooks->name, "bpf") == 0)
    return -EEXIST;
  if (type_count == LIMIT_PLUGIN_SOURCES)
    return -ENOSPC;
  types[type_count++] =
      (struct plugin_type){{hooks->name, sizeof(struct sonde_source) + hooks->context_size,
                            plugin_init, plugin_open, plugin_read, plugin_stop, plugin_close},
                           hooks};
  return 0;
}

static PRINTF_LIKE(3) int fail(struct sonde_source *plugin, int error, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(plugin->error.message, sizeof plugin->error.message, format, arguments);
  va_end(arguments);
  return error;
}

static int next_thread(struct sonde_source *plugin, uint32_t *pid, uint32_t *tid) {
  enum listing_step step = thread_list_next(plugin->threads, pid, tid);
  if (step != LISTING_FOUND)
    return step == LISTING_END ? 0 : -EAGAIN;
  uint64_t owner = *pid;
  if (!owner && proc_status_number(*tid, "Tgid", false, &owner) < 0)
    return -EAGAIN;
  *pid = (uint32_t)owner;
  return 1;
}

static bool has_cpu(const struct sonde_source *plugin, uint32_t cpu) {
  return cpu < LIMIT_CPUS && cpu_list_has(&plugin->source.target->cpus, cpu);
}

static uint64_t period_ns(const struct sonde_source *plugin) {
  return throttle_period_ns(plugin->source.throttle, LONGEST_PERIOD_MS * NS_PER_MS);
}

static int yield(struct sonde_source *plugin, const struct sonde_sample *sample) {
  if (sample->size < sizeof *sample ||
      (sample->known_registers && !(sample->known_registers >> ARCH_SP & 1)))
    return -EINVAL;
  struct raw_sample raw = {
      {SAMPLE_RUNNING, sample->cpu, sample->pid, sample->tid, sample->time_ns,
       .running.weight = sample->weight},
      sample->known_registers ? USER_STATE_NATIVE : USER_STATE_NONE,
      {.registers = {sample->pc,
                     sample->known_registers & ((UINT64_C(1) << ARCH_REGISTER_COUNT) - 1)},
       .stack = sample->stack,
       .stack_size = sample->stack_size,
       .chain = (const uint8_t *)sample->user_chain,
       .chain_depth = sample->user_depth},
      sample->stack_is_full,
      (const uint8_t *)sample->kernel_chain,
      sample->kernel_depth,
  };
  memcpy(raw.user.registers.value, sample->registers, sizeof raw.user.registers.value);
  return source_yield(&plugin->source, &raw);
}

static int yield_sideband(struct sonde_source *plugin, const struct sonde_sideband *given) {
  static const enum sideband_kind kinds[] = {
      [SONDE_SIDEBAND_THREAD] = SIDEBAND_THREAD,
      [SONDE_SIDEBAND_MAP] = SIDEBAND_MAP,
      [SONDE_SIDEBAND_FORK] = SIDEBAND_FORK,
      [SONDE_SIDEBAND_RENAME] = SIDEBAND_RENAME,
      [SONDE_SIDEBAND_EXEC] = SIDEBAND_EXEC,
      [SONDE_SIDEBAND_EXIT] = SIDEBAND_EXIT,
      [SONDE_SIDEBAND_LOST] = SIDEBAND_MAPS_LOST,
      [SONDE_SIDEBAND_SWITCH_IN] = SIDEBAND_SWITCH_IN,
      [SONDE_SIDEBAND_SWITCH_OUT] = SIDEBAND_SWITCH_OUT,
  };
  if (given->size < sizeof *given || (size_t)given->kind >= ARRAY_SIZE(kinds) ||
      (given->kind == SONDE_SIDEBAND_MAP && given->end <= given->start))
    return -EINVAL;
  struct sideband sideband = {kinds[given->kind], given->pid, given->tid, given->time_ns};
  const char *name = given->name ? given->name : "";
  if (sideband.kind == SIDEBAND_MAP) {
    sideband.mapping = (struct proc_mapping){.start = given->start,
                                             .end = given->end,
                                             .offset = given->offset,
                                             .device = given->device,
                                             .inode = given->inode,
                                             .time_ns = given->time_ns,
                                             .executable = true,
                                             .path = name};
  } else if (sideband.kind == SIDEBAND_FORK) {
    sideband.parent.pid = given->parent_pid;
    sideband.parent.tid = given->parent_tid;
  } else if (sideband.kind == SIDEBAND_SWITCH_OUT) {
    sideband.is_preempted = given->is_preempted;
  } else {
    sideband.comm = name;
  }
  return source_yield_sideband(&plugin->source, &sideband);
}

static void lose(struct sonde_source *plugin, const char *reason, uint64_t count) {
  source_lose(&plugin->source, reason, count);
}

static void wake(struct sonde_source *plugin) {
  source_wake(&plugin->source);
}

const struct sonde_source_host plugin_source_host = {
    sizeof plugin_source_host,
    add,
    fail,
    next_thread,
    has_cpu,
    period_ns,
    yield,
    yield_sideband,
    lose,
    wake,
};
