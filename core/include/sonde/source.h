// A plug-in's source of samples, for `sonde record --source NAME`.
//
// A source opens, yields what it sees in time order, and closes. The agent does the rest: it finds
// the target, keeps the duration and the budgets, walks the stacks and sends them to the client.
//
// These structures grow only at their ends, and `size` says how far. Zero what you do not have.
#ifndef SONDE_SOURCE_H
#define SONDE_SOURCE_H

#include <sonde/backend.h>

// One capture's use of a source. Valid from `describe` until `close` returns 0.
struct sonde_source;

// What the client asked for. Valid as long as its source is.
struct sonde_capture {
  uint32_t size;
  const char *event; // "" for the source's choice
  uint32_t hz;       // 0 for the source's choice
  uint64_t period;   // instead of hz, or 0
  bool wall_clock;   // also the time off a CPU, for which the source must yield every switch
  enum {
    SONDE_TARGET_THREADS, // those that next_thread lists
    SONDE_TARGET_CGROUP,
    SONDE_TARGET_MACHINE,
  } target;
  int cgroup_fd;
  bool inherit; // also the threads and processes that those start
  bool at_exec; // they are held before an exec, where sampling should begin
  // Add this to a time from perf or BPF. It is not 0 in a time namespace.
  int64_t kernel_clock_offset_ns;
};

struct sonde_source_description {
  char event[64];
  uint64_t period_ns;    // the CPU time of one sample; 0 if weights count events instead
  uint64_t buffer_bytes; // that the kernel will hold, for the agent's memory budget
  bool kernel_frames;
};

// The agent copies what it must keep. Ids are those of the agent's pid namespace.
struct sonde_sample {
  uint32_t size;
  uint32_t cpu, pid, tid;
  uint64_t time_ns; // on CLOCK_MONOTONIC
  uint64_t weight;  // the nanoseconds or events that it stands for
  // Of user code. Bit N of `known_registers` says that the one with DWARF number N is set, which
  // the stack pointer must be. None is for a thread of the kernel.
  uint64_t pc, known_registers, registers[64];
  const void *stack; // a copy that begins at the stack pointer
  size_t stack_size;
  bool stack_is_full; // the stack may go on past the copy
  // Each is the interrupted address and then return addresses. The first is by frame pointers, and
  // is used where the copy ends.
  const uint64_t *user_chain, *kernel_chain;
  size_t user_depth, kernel_depth;
};

// What happens to the target between its samples. Without it, a process's name and mappings are
// read from /proc at its first sample.
struct sonde_sideband {
  uint32_t size;
  enum sonde_sideband_kind {
    SONDE_SIDEBAND_THREAD, // was there before the source began to follow it
    SONDE_SIDEBAND_MAP,    // of executable memory
    SONDE_SIDEBAND_FORK,
    SONDE_SIDEBAND_RENAME,
    SONDE_SIDEBAND_EXEC,
    SONDE_SIDEBAND_EXIT,
    SONDE_SIDEBAND_LOST, // some of the above were
    SONDE_SIDEBAND_SWITCH_IN,
    SONDE_SIDEBAND_SWITCH_OUT,
  } kind;
  uint32_t pid, tid;
  uint64_t time_ns;
  const char *name;                           // the thread's new one, or a mapping's path
  uint64_t start, end, offset, device, inode; // of a mapping
  uint32_t parent_pid, parent_tid;
  bool is_preempted;
};

// `open`, `read`, `stop` and `close` each do a slice of work. They return 0 when done, -EAGAIN to
// be called again in the next turn, or -EINPROGRESS to be called again after `wake`.
struct sonde_source_type {
  uint32_t size;
  const char *name;
  size_t context_size; // of the zeroed memory that each hook gets
  // Checks the request, and acquires nothing. It and `open` may return what `fail` gives.
  int (*describe)(void *context, struct sonde_source *source, const struct sonde_capture *capture,
                  struct sonde_source_description *description);
  int (*open)(void *context);
  // Yields what there is: after `wake`, at least every 1.5 s, and after `stop`. Any other negative
  // result ends the capture with what it has.
  int (*read)(void *context);
  int (*stop)(void *context); // may be NULL
  // Follows every `open` that was called, whatever that returned.
  int (*close)(void *context);
};

// The `sources` of struct sonde_host.
struct sonde_source_host {
  uint32_t size;
  // For a backend's `init`. `type` must stay valid. -EEXIST if its name is taken.
  int (*add)(const struct sonde_source_type *type);

  // Keeps the sentence for the client, and returns `error`.
  int (*fail)(struct sonde_source *source, int error, const char *format, ...)
      __attribute__((format(printf, 3, 4)));
  // From `open` on, lists the target's threads as they are now. Returns 1 with one, -EAGAIN after
  // a step that found none, or 0 at the end. The next call after the end begins again.
  int (*next_thread)(struct sonde_source *source, uint32_t *pid, uint32_t *tid);
  // Whether the CPU is online, or may come online, and is among those chosen.
  bool (*has_cpu)(const struct sonde_source *source, uint32_t cpu);
  // From `open` on, the period that a clock should have: a little off the described one, so that
  // no program stays in step with it, and longer while a CPU budget is tight.
  uint64_t (*period_ns)(const struct sonde_source *source);

  // Both return 0 once they have taken it, -EAGAIN to be given it again in a later turn, or
  // -EINVAL.
  int (*yield)(struct sonde_source *source, const struct sonde_sample *sample);
  int (*yield_sideband)(struct sonde_source *source, const struct sonde_sideband *sideband);
  // Counts samples that were taken and cannot be yielded, under a reason such as "ring_full".
  void (*lose)(struct sonde_source *source, const char *reason, uint64_t count);
  // Has the hook that is due called in the next turn. Not for use inside a hook.
  void (*wake)(struct sonde_source *source);
};

#endif
