// The language runtime of the program that a process runs: looked for among its files by a helper,
// and made known to the source, which reads its frames at each sample. A process has at most one,
// the first that is found.
#pragma once

#include "modules/locate.h"
#include "proto/profile.pb.h"
#include "runtimes/plan.h"

// What the processes of one capture share. It outlives them.
struct runtime_options {
  sonde_RuntimeFrames frames;
  // Optional. Sets what is read at a process's samples; NULL for nothing. -EINPROGRESS means that
  // it is set, but that the source is not yet ready to read it.
  int (*set_plan)(void *context, uint32_t pid, const struct runtime_plan *plan);
  void *context;

  uint32_t search_count;             // under way
  struct process_runtime *not_ready; // the last for which `set_plan` gave -EINPROGRESS, or NULL
  enum runtime_kind expected_kind; // that a held process may run, until the source is ready for it
  uint32_t expected_pid;
  bool has_given_plan;
  uint64_t active_ns; // when a runtime was last found, or asked about
};

struct process_runtime {
  struct runtime_options *options;
  struct runtime_instance *instance; // NULL if there is none
  uint32_t pid, references;
  struct runtime_search *search;
  bool has_plan;       // the source has taken it
  uint64_t planned_ns; // when it was last offered
};

// Looks in one new mapping of the process of `view`, or with NULL, in all of them. Makes `*runtime`
// if it is NULL and there may be one.
void process_runtime_search(struct process_runtime **runtime, struct runtime_options *options,
                            const struct fs_view *view, const struct proc_mapping *mapping);

// These accept NULL.
// That of a child, which `view` is of.
struct process_runtime *process_runtime_fork(const struct process_runtime *parent,
                                             const struct fs_view *view);
struct process_runtime *process_runtime_ref(struct process_runtime *runtime);
void process_runtime_unref(struct process_runtime *runtime);
// What must be read of a thread at its sample, or NULL.
const struct runtime_plan *process_runtime_plan(const struct process_runtime *runtime);

// Gives the source the plan, unless it has just had it. Returns whether it will follow it.
bool process_runtime_offer_plan(struct process_runtime *runtime);
// A source takes longer to get ready for a runtime than that takes to start. So this has it begin
// before the held process `pid` runs, if `hint` has a runtime's name in it.
void runtime_options_expect(struct runtime_options *options, uint32_t pid, const char *hint);
// Whether the source is ready for the plans that it has been given, and for what is expected.
bool runtime_options_are_ready(struct runtime_options *options);
