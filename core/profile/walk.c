#include "profile/walk.h"

#include "base/clock.h"
#include "base/text.h"
#include "profile/moved_code.h"
#include "profile/runtime_frames.h"
#include <errno.h>

enum {
  KERNEL_FRAMES = 500
};

struct walker {
  unsigned references;
  struct unwinder *unwinder;
  struct module *kernel;
  struct runtime_frames *runtime_frames;
  struct thread *thread;
  uint64_t time_ns;
  bool is_behind; // the source is, with the process's mappings
  bool met_jit, met_unsure;
  // A region that the walk met and that was not ready: what stands for it, and why.
  struct unwind_region unready;
  int wait;
  bool met_doubt;
  struct unwind_frame frames[LIMIT_STACK_FRAMES];
};

static struct walker *shared;
// Stands in for a JIT module during a walk: a region can be shared, but JIT names cannot.
static char jit_marker;

const char *truncation_name(enum truncation truncation) {
  static const char *const names[TRUNCATION_COUNT] = {
      [TRUNCATION_DEEP_STACK] = "deep_stack",
      [TRUNCATION_UNREADABLE_STACK] = "unreadable_stack",
      [TRUNCATION_NO_RULE] = "no_unwind_rule",
      [TRUNCATION_BAD_FILE] = "unreadable_module",
      [TRUNCATION_NO_MAPPING] = "unknown_mapping",
      [TRUNCATION_32_BIT] = "32_bit_code",
      [TRUNCATION_NOT_SEEN] = "stack_not_seen",
      [TRUNCATION_NOT_PERMITTED] = "not_permitted",
      [TRUNCATION_TIMED_OUT] = "timed_out",
      [TRUNCATION_IN_DOUBT] = "mappings_in_doubt",
  };
  return names[truncation];
}

struct walker *walker_ref(void) {
  if (!shared) {
    shared = malloc(sizeof *shared);
    if (!shared)
      return NULL;
    shared->references = 0;
    shared->unwinder = unwinder_new();
    shared->kernel = module_for_kernel();
    shared->runtime_frames = runtime_frames_new(LIMIT_STACK_FRAMES);
  }
  shared->references++;
  if (!shared->unwinder || !shared->kernel || !shared->runtime_frames)
    walker_unref(shared);
  return shared;
}

void walker_unref(struct walker *walker) {
  if (!walker || --walker->references)
    return;
  unwinder_free(walker->unwinder);
  module_unref(walker->kernel);
  free(walker->runtime_frames);
  free(walker);
  shared = NULL;
}

// exec reports the first mapping of a file as long as all its segments, and does not report that it
// then unmaps the gap after the code. On AArch64 that gap has room for other code.
static void region_drop_gap(struct unwind_region *region, const struct elf_file *file) {
  uint64_t start, end, page_mask = (uint64_t)getpagesize() - 1;
  struct elf_part next;
  if (!elf_file_code_range(file, &start, &end))
    return;
  end = (end + page_mask) & ~page_mask;
  uint64_t gap = end + region->bias;
  if (gap > region->start && gap < region->end && !elf_file_part_at(file, end + page_mask, &next))
    region->end = gap;
}

static bool region_take_bias(struct region *region) {
  struct unwind_region *unwind = &region->unwind;
  return !region->module->problem &&
         elf_file_bias(region->module->file.elf, unwind->start, unwind->end - unwind->start,
                       region->offset, &unwind->bias);
}

// Returns 0, -EINPROGRESS or -ETIMEDOUT.
static int region_prepare_module(struct region *region, const struct thread *thread) {
  struct fs_view view = thread_fs_view(thread);
  int result = module_prepare(&region->module, &view, region->unwind.start);
  if (result < 0 || region_take_bias(region) ||
      (region->module->problem && !region->module->is_data))
    return result;
  struct module *member;
  struct proc_mapping mapping = {region->unwind.start, region->unwind.end, region->offset,
                                 .path = ""};
  if ((result = module_find_member(region->module, &mapping, &member)) < 0 || !member)
    return result;
  region->offset -= member->file.identity.base;
  module_ref(member);
  module_unref(region->module);
  region->module = member;
  return module_prepare(&region->module, &view, region->unwind.start);
}

static int region_prepare(struct region *region, const struct thread *thread) {
  struct unwind_region *unwind = &region->unwind;
  int result = region->module ? region_prepare_module(region, thread) : 0;
  if (result < 0)
    return result;
  struct module *module = region->module;
  region->is_prepared = true;
  // JIT compilers that map their code twice keep it in a memfd or a scratch file.
  if (!module || module->is_data ||
      (module->problem && text_starts_with(module->path, "/memfd:"))) {
    unwind->is_jit = true;
    unwind->module = &jit_marker;
  } else if (module->problem) {
    unwind->module = module;
    unwind->bias = unwind->start - region->offset;
  } else if (region_take_bias(region)) {
    unwind->module = module;
    unwind->table = module->table;
    region_drop_gap(unwind, module->file.elf);
  } else {
    // Executable, but not the file's code: addresses there must not get its names.
    unwind->bias = 0;
  }
  return 0;
}

// The frame that is left for a region that is not ready has its file's name and no more.
static const struct unwind_region *region_unready(struct walker *walker,
                                                  const struct region *region, int wait) {
  walker->wait = walker->wait ? walker->wait : wait;
  struct module *stand_in = region->module ? module_stand_in(region->module) : NULL;
  walker->unready = (struct unwind_region){.start = region->unwind.start,
                                           .end = region->unwind.end,
                                           .bias = region->unwind.start - region->offset,
                                           .module = stand_in};
  return stand_in ? &walker->unready : NULL;
}

static const struct unwind_region *find_region(void *context, uint64_t address) {
  struct walker *walker = context;
  struct region *region = address_space_find(walker->thread->process->space, address);
  if (!region || UNLIKELY(walker->wait && !region->is_prepared))
    return NULL;
  if (UNLIKELY(region->gone_ns) && walker->time_ns > region->gone_ns)
    return NULL;
  if (UNLIKELY(walker->time_ns < region->from_ns ||
               (walker->is_behind && region_is_unsteady(region)))) {
    walker->met_unsure = true;
    return NULL;
  }
  if (UNLIKELY(region->is_in_doubt)) {
    walker->met_doubt = true;
    return NULL;
  }
  if (UNLIKELY(!region->is_prepared)) {
    int result = region_prepare(region, walker->thread);
    if (result < 0)
      return region_unready(walker, region, result);
    if (address >= region->unwind.end)
      return NULL;
  }
  walker->met_jit |= region->unwind.is_jit;
  return &region->unwind;
}

static enum runtime_step step_runtime(void *context, struct runtime_cursor *cursor) {
  return runtime_frames_step(((struct walker *)context)->runtime_frames, cursor);
}

static void resolve_jit_frames(struct thread *thread, const struct stack *stack) {
  for (size_t i = 0; i < stack->count; i++)
    if (stack->frames[i].module == &jit_marker)
      stack->frames[i].module = thread_jit_module(thread);
}

static enum truncation truncation_of(enum unwind_end end, const struct raw_sample *sample,
                                     const struct stack *stack) {
  const struct module *last = stack->count ? stack->frames[stack->count - 1].module : NULL;
  if (end == UNWIND_WHOLE)
    return TRUNCATION_NONE;
  if (end == UNWIND_TOO_DEEP || (end == UNWIND_STACK_CUT && sample->stack_is_full))
    return TRUNCATION_DEEP_STACK;
  if (end == UNWIND_BAD_RULE || (last && last->problem))
    return TRUNCATION_BAD_FILE;
  if (end == UNWIND_STACK_CUT)
    return TRUNCATION_UNREADABLE_STACK;
  return end == UNWIND_NO_MAPPING ? TRUNCATION_NO_MAPPING : TRUNCATION_NO_RULE;
}

static int walk_user(struct walker *walker, struct raw_sample *sample, struct stack *stack) {
  struct process *process = walker->thread->process;
  uint64_t pc = sample->user.registers.pc;
  if (UNLIKELY(process->is_in_exec)) {
    // Until exec returns, the registers are still those of a program that is gone.
    if (stack->count && !address_space_find(process->space, pc))
      return 0;
    process->is_in_exec = stack->count != 0;
  }
  if (UNLIKELY(sample->user_state == USER_STATE_32_BIT)) {
    const struct unwind_region *region = find_region(walker, pc);
    bool in_file = region && !region->table && !region->is_jit;
    stack->frames[stack->count++] =
        (struct unwind_frame){in_file ? region->module : NULL, pc - (in_file ? region->bias : 0)};
    stack->truncation = TRUNCATION_32_BIT;
    return 0;
  }

  sample->user.find_region = find_region;
  sample->user.context = walker;
  walker->met_jit = false;
  bool has_runtime = runtime_frames_begin(walker->runtime_frames, process, sample);
  sample->user.step_runtime = has_runtime ? step_runtime : NULL;
  size_t count = 0;
  enum unwind_end end = unwinder_walk(walker->unwinder, &sample->user, stack->frames + stack->count,
                                      LIMIT_STACK_FRAMES - stack->count, &count);
  if (end == UNWIND_AGAIN)
    return -EAGAIN;
  bool awaits_runtime = has_runtime && runtime_frames_are_waiting(walker->runtime_frames);
  if (UNLIKELY(end == UNWIND_WAIT) && !walker->wait && !awaits_runtime)
    walker->wait = module_file_last_wait();
  stack->count += count;
  if (walker->met_jit)
    resolve_jit_frames(walker->thread, stack);
  stack->truncation = truncation_of(end, sample, stack);
  if (!has_runtime)
    return process->runtime && process->runtime->search ? -EINPROGRESS : 0;
  if (walker->wait && !awaits_runtime)
    return 0;
  return runtime_frames_merge(walker->runtime_frames, stack, stack->count - count,
                              walker->met_jit ? thread_jit_module(walker->thread) : NULL);
}

int walker_walk(struct walker *walker, struct tracker *tracker, struct thread *thread,
                struct raw_sample *sample, struct stack *stack) {
  *stack = (struct stack){walker->frames, MIN(sample->kernel_depth, KERNEL_FRAMES)};
  for (size_t i = 0; i < stack->count; i++) {
    uint64_t address;
    memcpy(&address, sample->kernel_chain + i * sizeof address, sizeof address);
    stack->frames[i] = (struct unwind_frame){walker->kernel, address - (i != 0)};
  }
  if (sample->user_state == USER_STATE_NONE)
    return 0;
  walker->thread = thread;
  walker->time_ns = sample->header.time_ns ?: UINT64_MAX;
  walker->met_doubt = walker->met_unsure = false;
  if (UNLIKELY(walker->is_behind = sample->mapping_doubt))
    tracker_doubt(tracker, thread, sample->mapping_doubt);
  walker->wait = tracker_load(tracker, thread);
  int result = walker->wait ? 0 : walk_user(walker, sample, stack);
  if (UNLIKELY(walker->met_doubt)) {
    struct fs_view view = thread_fs_view(thread);
    int wait = moved_code_find_copies(thread->process->space, &view);
    walker->wait = wait ? wait : -EAGAIN;
  }
  if (UNLIKELY(walker->wait) && result == 0) {
    stack->truncation = TRUNCATION_TIMED_OUT;
    return walker->wait == -ETIMEDOUT ? 0 : walker->wait;
  }
  // While records were being lost, even code that is still there may have been away.
  if (UNLIKELY(walker->met_unsure || tracker_lacks_records(tracker, walker->time_ns)))
    stack->truncation = TRUNCATION_IN_DOUBT;
  // The kernel does not report code that mremap has moved.
  struct process *process = thread->process;
  if (UNLIKELY(stack->truncation == TRUNCATION_NO_MAPPING) && stack->count == 1 &&
      !process->is_snapshot && clock_now_ns() - process->reloaded_ns > NS_PER_S) {
    process->reloaded_ns = clock_now_ns();
    tracker_reload(tracker, thread, TRUST_UNOPPOSED);
    return -EAGAIN;
  }
  return result;
}
