// Tells the programs which processes and threads are the target's, and the engine which of them
// were running already. The programs follow those that start later by themselves.
#pragma once

#include "backends/sampler/bpf/programs/records.h"
#include "process/thread_list.h"
#include "profile/source.h"

// Zeroed has not begun.
struct bpf_members {
  struct process_tree *processes;
  struct thread_list *threads;
  size_t process_count;
  struct sideband unsent; // if it has a tid
};

int bpf_members_describe(const struct target *target, struct settings *settings,
                         struct error *error);
// -EAGAIN until all have been added.
int bpf_members_add_next(struct bpf_members *members, struct sample_source *source,
                         int processes_fd, int threads_fd, struct error *error);
void bpf_members_free(struct bpf_members *members);
