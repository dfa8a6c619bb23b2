#include "runtimes/instance.h"

#include "base/hash.h"
#include "base/text.h"
#include "runtimes/list.h"
#include <errno.h>
#include <stdio.h>

static char sentence[256];

static int answer_in_helper(struct helper_data *request, struct helper_data *answer) {
  const struct runtime_request *header = (const void *)request->bytes.data;
  const struct runtime *runtime =
      request->bytes.size >= sizeof *header ? runtime_of_kind(header->build.kind) : NULL;
  return runtime ? runtime_answer_all(runtime, &request->bytes, &answer->bytes) : -EPROTO;
}

struct runtime_instance *runtime_instance_new(const struct runtime_build *build, uint32_t pid) {
  const struct runtime *runtime = runtime_of_kind(build->kind);
  struct runtime_instance *instance = runtime ? calloc(1, sizeof *instance) : NULL;
  struct runtime_names *names = instance ? runtime_names_ref(build->kind, runtime) : NULL;
  if (!names) {
    free(instance);
    return NULL;
  }
  instance->facts = (struct runtime_facts){runtime, answer_in_helper, *build, names, pid};
  instance->facts.build.plan.serial = (uint32_t)hash_u64(build->symbols[0].address);
  return instance;
}

struct runtime_instance *runtime_instance_fork(const struct runtime_instance *parent,
                                               uint32_t pid) {
  struct runtime_instance *child = runtime_instance_new(&parent->facts.build, pid);
  if (child)
    memcpy(child->notes, parent->notes, sizeof child->notes);
  return child;
}

void runtime_instance_free(struct runtime_instance *instance) {
  if (!instance)
    return;
  runtime_facts_free(&instance->facts);
  free(instance);
}

const struct runtime_plan *runtime_instance_plan(const struct runtime_instance *instance) {
  return instance && instance->facts.build.plan.kind ? &instance->facts.build.plan : NULL;
}

void runtime_walk_begin(struct runtime_walk *walk, struct runtime_instance *instance,
                        const void *captured, size_t captured_size) {
  runtime_facts_trim();
  walk->facts = &instance->facts;
  walk->notes = instance->notes;
  walk->count = walk->entry_count = 0;
  walk->is_waiting = walk->is_cut = walk->is_unnamed = walk->has_failed = false;
  const struct runtime_entry *start = captured;
  walk->entries = NULL;
  // A plan can outlive the program that it was made for.
  if (captured_size < sizeof *start || start->type != RUNTIME_ENTRY_START ||
      start->position != instance->facts.build.plan.serial)
    return;
  walk->entries = start + 1;
  walk->entry_count = captured_size / sizeof *start - 1;
  walk->knows_thread = start->object;
  runtime_remember_texts(walk);
}

enum runtime_step runtime_walk_step(struct runtime_walk *walk, struct runtime_cursor *cursor) {
  const struct runtime *runtime = walk->facts->runtime;
  // The unwinder may go over its frames again.
  while (walk->count && walk->frames[walk->count - 1].host >= cursor->index)
    walk->count--;
  return runtime->step && walk->facts->build.is_known ? runtime->step(walk, cursor)
                                                      : RUNTIME_STEP_DECLINED;
}

static bool has_function(const struct runtime_walk *walk) {
  for (size_t i = 0; i < walk->count; i++)
    if (walk->frames[i].place.function != RUNTIME_NO_FUNCTION)
      return true;
  return false;
}

void runtime_walk_end(struct runtime_walk *walk, const struct unwind_frame *native, size_t count,
                      bool is_whole, const void *jit) {
  const struct runtime_build *build = &walk->facts->build;
  walk->native = native;
  walk->native_count = count;
  walk->is_whole = is_whole;
  walk->jit = jit;
  while (walk->count && walk->frames[walk->count - 1].host >= count)
    walk->count--;
  const struct runtime *runtime = walk->facts->runtime;
  if (!build->is_known || !runtime->frames || (runtime->attach && !runtime_is_attached(walk)) ||
      (build->plan.kind && !walk->entries))
    return;
  walk->is_cut = walk->entries && (!walk->entry_count ||
                                   walk->entries[walk->entry_count - 1].type != RUNTIME_ENTRY_END);
  runtime->frames(walk);
  if (walk->has_failed || !walk->count || (walk->is_cut && !has_function(walk))) {
    walk->has_failed |= walk->is_cut;
    walk->count = walk->is_cut = false;
  }
}

const char *runtime_instance_problem(const struct runtime_instance *instance) {
  const struct runtime *runtime = instance->facts.runtime;
  if (instance->facts.build.is_known)
    return NULL;
  snprintf(
      sentence, sizeof sentence,
      "this build of %s %.31s is not one that sonde can read (it knows %s), so its stacks have "
      "only native frames",
      runtime->name, instance->facts.build.version, runtime->versions);
  text_make_printable(sentence);
  return sentence;
}

const char *runtime_instance_needs_bpf(const struct runtime_instance *instance) {
  snprintf(sentence, sizeof sentence,
           "only BPF can read a running thread's %s functions, so those stacks have only native "
           "frames: run as root, or use --mode interrupt",
           instance->facts.runtime->name);
  return sentence;
}
