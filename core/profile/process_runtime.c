#include "profile/process_runtime.h"

#include "base/clock.h"
#include "base/hash.h"
#include "base/text.h"
#include "runtimes/instance.h"
#include "runtimes/list.h"
#include "runtimes/search.h"
#include <errno.h>
#include <limits.h>

enum {
  PLAN_INTERVAL_MS = 100,
  PLAIN_FILES = 512,
};

struct question {
  struct fs_view view;
  struct proc_mapping mapping; // empty for all
  char path[PATH_MAX];
};

struct runtime_search {
  struct helper_call call;
  struct process_runtime *runtime;
  struct fs_view view;
  uint64_t file_key; // 0 if all are searched
  bool has_more;     // there have been other mappings since
};

// Keys of files that hold no runtime, so that a program which is run often is searched once.
static uint64_t plain_files[PLAIN_FILES];

static uint64_t key_of(const struct proc_mapping *mapping) {
  uint64_t file[] = {mapping->device, mapping->inode, mapping->generation};
  return hash_bytes_from(hash_bytes(file, sizeof file), mapping->path, strlen(mapping->path)) | 1;
}

static void search_end(struct process_runtime *runtime) {
  if (!runtime->search)
    return;
  helper_call_cancel(&runtime->search->call);
  free(runtime->search);
  runtime->search = NULL;
  runtime->options->search_count--;
}

static void drop_instance(struct process_runtime *runtime) {
  struct runtime_options *options = runtime->options;
  if (runtime->has_plan && options->set_plan)
    options->set_plan(options->context, runtime->pid, NULL);
  if (options->not_ready == runtime)
    options->not_ready = NULL;
  runtime_instance_free(runtime->instance);
  runtime->instance = NULL;
  runtime->has_plan = false;
  runtime->planned_ns = 0;
}

static struct process_runtime *runtime_new(struct runtime_options *options, uint32_t pid) {
  struct process_runtime *runtime = malloc(sizeof *runtime);
  if (runtime)
    *runtime = (struct process_runtime){options, .pid = pid, .references = 1};
  return runtime;
}

struct process_runtime *process_runtime_ref(struct process_runtime *runtime) {
  if (runtime)
    runtime->references++;
  return runtime;
}

void process_runtime_unref(struct process_runtime *runtime) {
  if (!runtime || --runtime->references)
    return;
  search_end(runtime);
  drop_instance(runtime);
  free(runtime);
}

const struct runtime_plan *process_runtime_plan(const struct process_runtime *runtime) {
  return runtime ? runtime_instance_plan(runtime->instance) : NULL;
}

static void set_plan(struct process_runtime *runtime) {
  struct runtime_options *options = runtime->options;
  int result = options->set_plan(options->context, runtime->pid, process_runtime_plan(runtime));
  runtime->planned_ns = clock_now_ns();
  runtime->has_plan = result == 0 || result == -EINPROGRESS;
  options->has_given_plan |= runtime->has_plan;
  options->not_ready = result == -EINPROGRESS ? runtime : NULL;
}

bool process_runtime_offer_plan(struct process_runtime *runtime) {
  if (process_runtime_plan(runtime) && runtime->options->set_plan &&
      clock_now_ns() - runtime->planned_ns > PLAN_INTERVAL_MS * NS_PER_MS)
    set_plan(runtime);
  return runtime->has_plan;
}

void runtime_options_expect(struct runtime_options *options, uint32_t pid, const char *hint) {
  options->expected_pid = pid;
  for (enum runtime_kind kind = RUNTIME_NONE + 1; kind < RUNTIME_KIND_COUNT; kind++) {
    const struct runtime *runtime = runtime_of_kind(kind);
    if (options->frames && runtime->frames && strcasestr(hint, runtime->name))
      options->expected_kind = kind;
  }
}

bool runtime_options_are_ready(struct runtime_options *options) {
  if (options->expected_kind && options->set_plan) {
    struct runtime_plan empty = {options->expected_kind};
    int result = options->set_plan(options->context, options->expected_pid, &empty);
    options->set_plan(options->context, options->expected_pid, NULL);
    if (result == -EINPROGRESS)
      return false;
    options->expected_kind = RUNTIME_NONE;
  }
  if (options->not_ready && options->set_plan)
    set_plan(options->not_ready);
  return !options->not_ready;
}

static int search_in_helper(struct helper_data *request, struct helper_data *answer) {
  struct question *question = (void *)request->bytes.data;
  struct runtime_build build;
  question->mapping.path = question->path;
  int result = question->mapping.end
                   ? runtime_search_mapping(&question->view, &question->mapping, &build)
                   : runtime_search_process(&question->view, &build);
  buffer_append(&answer->bytes, &build, sizeof build);
  return result;
}

static void take_build(struct process_runtime *runtime, const struct runtime_build *build) {
  const struct runtime_instance *old = runtime->instance;
  if (old && old->facts.build.kind == build->kind && old->facts.build.bias == build->bias &&
      old->facts.build.symbols[0].address == build->symbols[0].address)
    return;
  drop_instance(runtime);
  runtime->instance = runtime_instance_new(build, runtime->pid);
  if (runtime->instance)
    runtime->options->active_ns = clock_now_ns();
  process_runtime_offer_plan(runtime);
}

static void ask(struct runtime_search *search, const struct proc_mapping *mapping);

static void on_answer(struct helper_call *call, int result, struct helper_data *answer) {
  struct runtime_search *search = CONTAINER_OF(call, struct runtime_search, call);
  const struct runtime_build *build = (const void *)answer->bytes.data;
  if (result == 0 && answer->bytes.size == sizeof *build) {
    take_build(search->runtime, build);
    if (!build->kind && search->file_key)
      plain_files[search->file_key / 2 % PLAIN_FILES] = search->file_key;
  }
  if (search->has_more && !search->runtime->instance)
    ask(search, NULL);
  else
    search_end(search->runtime);
}

static void ask(struct runtime_search *search, const struct proc_mapping *mapping) {
  static struct question question;
  question.view = search->view;
  question.mapping = mapping ? *mapping : (struct proc_mapping){0};
  TEXT_COPY(question.path, mapping ? mapping->path : "");
  search->file_key = mapping ? key_of(mapping) : 0;
  search->has_more = false;
  struct helper_request request = {search_in_helper, &question,
                                   offsetof(struct question, path) + strlen(question.path) + 1,
                                   helper_key(HELPER_KEY_VIEW, search->runtime->pid)};
  if (helper_call_start(&search->call, &request, on_answer) < 0)
    search_end(search->runtime);
}

static bool is_worth_searching(const struct process_runtime *runtime,
                               const struct proc_mapping *mapping) {
  if ((runtime && runtime->instance) || !mapping->inode || !runtime_may_be_in(mapping->path))
    return false;
  uint64_t key = key_of(mapping);
  return plain_files[key / 2 % PLAIN_FILES] != key;
}

void process_runtime_search(struct process_runtime **runtime, struct runtime_options *options,
                            const struct fs_view *view, const struct proc_mapping *mapping) {
  if (!options->frames || !fs_view_pid(view) ||
      (mapping && !is_worth_searching(*runtime, mapping)) ||
      (!*runtime && !(*runtime = runtime_new(options, fs_view_pid(view)))))
    return;
  struct runtime_search *search = (*runtime)->search;
  if (search) {
    search->has_more = true;
  } else if ((search = (*runtime)->search = malloc(sizeof *search))) {
    *search = (struct runtime_search){.runtime = *runtime, .view = *view};
    options->search_count++;
    ask(search, mapping);
  }
}

struct process_runtime *process_runtime_fork(const struct process_runtime *parent,
                                             const struct fs_view *view) {
  struct process_runtime *child = NULL;
  if (parent && parent->instance && (child = runtime_new(parent->options, fs_view_pid(view))))
    child->instance = runtime_instance_fork(parent->instance, child->pid);
  else if (parent && parent->search)
    process_runtime_search(&child, parent->options, view, NULL);
  return child;
}
