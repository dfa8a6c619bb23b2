// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The programs of the BPF source. They read at the instant of a sample, and the agent unwinds.
// They are written for the verifier of Linux 6.1, the oldest that they run on.
#include "probe.h"

struct bpf_perf_event_data {
  uint64_t registers[REGISTER_WORDS];
  uint64_t sample_period;
};

struct cpu_state {
  uint64_t events;             // of the target's, since the last sample
  uint64_t period, sampled_ns; // for an adaptive period
  uint64_t paused;             // 1 + the workspace whose sample the runtimes' program is adding to
  uint64_t runtime_kind;
  struct mapping_scratch mapping;
};

struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, 1);
  __uint(key_size, sizeof(uint32_t));
  __uint(value_size, sizeof(struct cpu_state));
} cpu_states SEC(".maps");

struct jump to_runtimes SEC(".maps");

INLINE struct cpu_state *this_cpu(void) {
  uint32_t zero = 0;
  return bpf_map_lookup_elem(&cpu_states, &zero);
}

// An event's chance of being sampled depends only on the past, so the weights have no bias.
INLINE uint64_t weigh_adaptively(struct cpu_state *cpu) {
  uint64_t now_ns = bpf_ktime_get_ns();
  uint64_t intervals = (now_ns - cpu->sampled_ns) / settings.event_interval_ns;
  uint64_t period = (intervals < 64 ? cpu->period >> intervals : 0) | 1;
  if (bpf_get_prandom_u32() % period)
    return 0;
  cpu->period = period + period / 2 + 1;
  cpu->sampled_ns = now_ns;
  return period;
}

// What a sample taken now would stand for; 0 to take none.
INLINE uint64_t weigh(struct cpu_state *cpu, uint64_t event_period) {
  if (settings.event_interval_ns)
    return weigh_adaptively(cpu);
  if (!settings.events_a_sample)
    return control.clock_period_ns ?: event_period;
  if (++cpu->events < settings.events_a_sample)
    return 0;
  cpu->events = 0;
  return settings.events_a_sample;
}

// A kernel that preempts tracepoints skips a program that is already running on that CPU, so a fork
// can go unseen.
INLINE bool is_child_of_target(uint64_t task, uint32_t pid) {
  struct ids ids;
  struct followed_process *parent;
  return settings.scope == SCOPE_PROCESSES && settings.inherits && pid &&
         pid != settings.agent_pid &&
         target_find(ADDRESS(task_struct, task, real_parent), &ids, &parent) &&
         is_thread_sampled(parent, ids.tid);
}

// Returns the index of the workspace that has the sample, or -1.
GLOBAL long sample_begin(struct bpf_perf_event_data *context, struct cpu_state *cpu) {
  if (settings.is_probe)
    return -1;
  uint64_t address = bpf_get_current_task();
  struct ids ids;
  struct followed_process *process;
  if (!cpu || (!target_find(address, &ids, &process) && !is_child_of_target(address, ids.pid)))
    return -1;
  if (!process && !(process = process_add(ids.pid))) {
    __sync_fetch_and_add(&control.unfollowed_samples, 1);
    return -1;
  }
  // In the first moments of an exec, or after one that was skipped.
  struct task_struct *task = bpf_get_current_task_btf();
  uint64_t mm = ADDRESS(task_struct, address, mm);
  if (mm && process->mm && mm != process->mm && ids.pid && !(task->flags & PF_KTHREAD)) {
    process_exec(process, ids.pid);
    name_report(RECORD_EXEC, ids, address + bpf_core_field_offset(struct task_struct, comm));
  }
  if (!is_thread_sampled(process, ids.tid) || (settings.is_wall_clock && task->flags & PF_EXITING))
    return -1;
  uint64_t weight = weigh(cpu, context->sample_period);
  if (!weight)
    return -1;

  // No clock has so short a period.
  bool is_switch = settings.is_wall_clock && context->sample_period < SHORTEST_CLOCK_NS;
  uint32_t index = workspace_claim(ids.tid);
  struct workspace *work = bpf_map_lookup_elem(&workspaces, &index);
  if (!work) {
    __sync_fetch_and_add(&control.lost_samples, !is_switch);
    return -1;
  }
  header_set(&work->sample.header, is_switch ? RECORD_SWITCH_SAMPLE : RECORD_SAMPLE, ids.pid,
             ids.tid);
  bpf_get_current_comm(work->sample.comm, sizeof work->sample.comm);
  work->sample.weight = weight;
  work->sample.workspace = index;
  sample_fill(context, work, process, !is_switch && (int64_t)context->registers[REGISTER_PC] < 0);
  const struct runtime_plan *plan = bpf_map_lookup_elem(&plans, &ids.pid);
  if (plan && work->sample.header.flags & SAMPLE_HAS_USER) {
    work->plan = *plan;
    cpu->runtime_kind = plan->kind;
    cpu->paused = work->sample.workspace + 1;
  }
  return work->sample.workspace;
}

// Returns 0, so perf itself writes nothing.
SEC("perf_event")
int sonde_sample(struct bpf_perf_event_data *context) {
  if (settings.is_probe) {
    probe_sample(context, &to_runtimes);
    return 0;
  }
  struct cpu_state *cpu = this_cpu();
  if (!cpu)
    return 0;
  uint32_t index = cpu->paused - 1;
  if (!cpu->paused) {
    index = sample_begin(context, cpu);
    if (cpu->paused)
      bpf_tail_call(context, &to_runtimes, cpu->runtime_kind);
  }
  cpu->paused = 0;
  struct workspace *work = bpf_map_lookup_elem(&workspaces, &index);
  if (work)
    sample_finish(work);
  return 0;
}

SEC("raw_tp/ma_write")
int sonde_mapping(uint64_t *arguments) {
  uint64_t state = arguments[1], vma = arguments[3], task = bpf_get_current_task();
  uint64_t tree = ADDRESS(task_struct, task, mm) + bpf_core_field_offset(struct mm_struct, mm_mt);
  struct ids ids;
  struct followed_process *process;
  struct cpu_state *cpu = this_cpu();
  if (!cpu || ADDRESS(ma_state, state, tree) != tree || !target_find(task, &ids, &process) ||
      (!process && !(process = process_add(ids.pid))) || process->awaits_exec)
    return 0;

  uint64_t start = FIELD(ma_state, state, index), end = FIELD(ma_state, state, last) + 1;
  uint64_t is_code = vma && FIELD(vm_area_struct, vma, vm_flags) & VM_EXEC;
  // mprotect splits or merges first, and only then changes the flags.
  uint64_t registers = bpf_task_pt_regs(bpf_get_current_task_btf());
  uint32_t call = kernel_word(registers + 8 * REGISTER_CALL_NUMBER);
  if (vma && (call == CALL_MPROTECT || call == CALL_PKEY_MPROTECT)) {
    start = kernel_word(registers + 8 * REGISTER_FIRST_ARGUMENT);
    end = start + kernel_word(registers + 8 * REGISTER_SECOND_ARGUMENT);
    end = (end + settings.page_bytes - 1) & -settings.page_bytes;
    is_code = kernel_word(registers + 8 * REGISTER_THIRD_ARGUMENT) & PROT_EXEC;
  }
  // One change passes the tracepoint several times.
  uint64_t store = is_code ? mix(mix(start, end), ADDRESS(vm_area_struct, vma, vm_file)) : 0;
  if (store && store != process->last_store) {
    header_set(&cpu->mapping.record.header, RECORD_MAPPING, ids.pid, ids.tid);
    cpu->mapping.record.start = start;
    cpu->mapping.record.end = end;
    mapping_report(&cpu->mapping, process, vma, REPORT_ALWAYS);
  }
  process->last_store = store;
  return 0;
}

SEC("raw_tp/sched_process_fork")
int sonde_fork(uint64_t *arguments) {
  uint64_t task = arguments[1], both = task_ids(task);
  struct ids child = {both >> 32, both}, ids;
  if (both == (uint64_t)NOT_IN_CGROUP || !child.tid)
    return 0;
  // Whatever had its id before is gone.
  bpf_map_delete_elem(&processes, &child.tid);
  bpf_map_delete_elem(&plans, &child.tid);
  struct followed_process *parent;
  if (!target_find(bpf_get_current_task(), &ids, &parent))
    return 0;
  bool is_process = child.pid == child.tid;
  bool is_sampled = !has_tasks() || (settings.inherits && is_thread_sampled(parent, ids.tid));
  if (is_process && !is_sampled)
    return 0;
  if (lists_threads() && is_sampled == (settings.scope == SCOPE_THREADS) &&
      bpf_map_update_elem(&threads, &child.tid, &child.tid, BPF_ANY) < 0)
    __sync_fetch_and_add(&control.lost_sideband, 1);

  struct record_task record;
  __builtin_memset(&record, 0, sizeof record);
  header_set(&record.header, RECORD_FORK, child.pid, child.tid);
  record.parent.pid = ids.pid;
  record.parent.tid = ids.tid;
  if (is_process && parent) {
    struct followed_process process = *parent;
    process.mm = ADDRESS(task_struct, task, mm);
    process.salt = record.header.time_ns;
    process.is_in_proc = true;
    process.has_exited = false;
    bpf_map_update_elem(&processes, &child.pid, &process, BPF_ANY);
    const struct runtime_plan *plan = bpf_map_lookup_elem(&plans, &ids.pid);
    if (plan)
      bpf_map_update_elem(&plans, &child.pid, plan, BPF_ANY);
  }
  if (ids.tid)
    ring_write_sideband(&record, sizeof record, sizeof record, settings.is_probe && is_process);
  return 0;
}

// An exec sets the name after it has dropped the old program, and before it maps the new one.
SEC("raw_tp/task_rename")
int sonde_rename(uint64_t *arguments) {
  uint64_t task = arguments[0], comm = arguments[1];
  struct ids ids;
  struct followed_process *process;
  if (!target_find(task, &ids, &process))
    return 0;
  bool is_exec = task == bpf_get_current_task() &&
                 BPF_CORE_READ_BITFIELD_PROBED((struct task_struct *)task, in_execve);
  if (is_exec)
    process_exec(process, ids.pid);
  name_report(is_exec ? RECORD_EXEC : RECORD_RENAME, ids, comm);
  return 0;
}

SEC("raw_tp/sched_process_exit")
int sonde_exit(UNUSED uint64_t *arguments) {
  struct ids ids;
  struct followed_process *process;
  if (!target_find(bpf_get_current_task(), &ids, &process) || !ids.tid)
    return 0;
  if (lists_threads())
    bpf_map_delete_elem(&threads, &ids.tid);
  uint32_t kernel_pid = bpf_get_current_pid_tgid();
  if (process && ids.tid == ids.pid) {
    process->has_exited = true;
    if (settings.layout.pid_level)
      bpf_map_update_elem(&exited, &kernel_pid, &ids.pid, BPF_ANY);
  }
  struct record_header record;
  header_set(&record, RECORD_EXIT, ids.pid, ids.tid);
  // The agent learns that chosen threads have ended only from these.
  ring_write_sideband(&record, sizeof record, sizeof record, settings.scope == SCOPE_THREADS);
  return 0;
}

// A process is kept until its main thread is freed, as the others can outlive that one's exit, and
// giving back its memory can take long.
SEC("raw_tp/sched_process_free")
int sonde_free(uint64_t *arguments) {
  uint32_t kernel_pid = FIELD(task_struct, arguments[0], pid), pid = kernel_pid;
  if (settings.layout.pid_level) {
    const uint32_t *own_pid = bpf_map_lookup_elem(&exited, &kernel_pid);
    if (!own_pid)
      return 0;
    pid = *own_pid;
    bpf_map_delete_elem(&exited, &kernel_pid);
  }
  // A process that left the cgroup exits unseen. Forgetting a live one of a cgroup does no harm.
  const struct followed_process *process = bpf_map_lookup_elem(&processes, &pid);
  if (process && (process->has_exited || settings.scope == SCOPE_CGROUP)) {
    bpf_map_delete_elem(&plans, &pid);
    bpf_map_delete_elem(&processes, &pid);
  }
  return 0;
}

GLOBAL long switch_report(uint64_t task, uint64_t type) {
  struct ids ids;
  struct followed_process *process;
  if (!target_find(task, &ids, &process) || !ids.tid || !is_thread_sampled(process, ids.tid) ||
      FIELD(task_struct, task, flags) & PF_EXITING)
    return 0;
  struct record_header record;
  header_set(&record, type, ids.pid, ids.tid);
  if (!ring_write(&record, sizeof record, sizeof record, SHARE_SAMPLES, false))
    __sync_fetch_and_add(&control.lost_switches, 1);
  return 0;
}

SEC("raw_tp/sched_switch")
int sonde_switch(uint64_t *arguments) {
  if (!settings.is_wall_clock)
    return 0;
  bool is_preempted = (uint8_t)arguments[0] || !(uint32_t)arguments[3];
  switch_report(arguments[1], is_preempted ? RECORD_PREEMPTION : RECORD_SWITCH_OUT);
  switch_report(arguments[2], RECORD_SWITCH_IN);
  return 0;
}

SEC("raw_tp/sched_wakeup")
int sonde_wakeup(uint64_t *arguments) {
  if (settings.is_wall_clock)
    switch_report(arguments[0], RECORD_WAKEUP);
  return 0;
}
