// A source of samples. It opens, yields raw samples and sideband in time order, and closes. The
// capture engine does the rest: target, duration, budget, walk, encoding, totals and the sink.
// pipeline.h has the functions that a source calls.
#pragma once

#include "process/target.h"
#include "profile/sample.h"
#include "profile/tracker.h"

struct runtime_plan;
struct source_type;

// The first member of a source's own structure, which the engine allocates zeroed.
struct sample_source {
  // Set by the engine, which owns what they point to.
  const struct source_type *type;
  const sonde_ProfileRequest *request;
  struct sonde_call *call; // NULL for a recorder
  const void *options;     // as in the capture's plan, and only during `init`
  struct target *target;   // its search is over before `open`
  struct tracker *tracker;
  struct throttle *throttle;
  struct pipeline *pipeline;
  struct sonde_job *job;
  bool is_background;         // nobody waits for the samples: save wake-ups
  uint64_t most_buffer_bytes; // of kernel buffers; set before `open`
  struct probe_hooks *probe;  // NULL, unless a source of probes has set it before `init`

  // Set by the source.
  sonde_ProfileStarted description; // by `init`; `open` may amend it
  uint64_t least_buffer_bytes;      // by `init`
  bool keeps_every_sample;          // by `init`: weights stay as given, and a budget only rests
  bool measures_waits;              // by `init`: it yields SAMPLE_WAIT, and no switches
  bool misses_moved_code;           // by `init`: it has no record of an mremap
  uint64_t buffer_bytes;            // by `open`
  uint64_t complete_ns;             // by `read`: everything from before this time has been yielded
  uint64_t next_read_ns;            // by `read`: when to read again at the latest; 0 for no wish
  uint64_t extra_cost_ns;           // CPU time outside its hooks, to add to; the engine takes it
  uint64_t target_cpu_ns;           // by `close`: how long the threads ran; 0 for the account's
  bool has_finished;                // by `read`: there will be no more, so the capture ends

  // For a source that measures waits. `read` lists the threads once `due_ns` has come and is past
  // `done_ns`, which it then sets to when it looked. Waits are old at `age_ns`, or if that is 0, at
  // an age of its own choice.
  struct {
    uint64_t due_ns, age_ns, done_ns;
  } listing;
};

// Only `open` may fail. Each hook but `init` does a slice of work. It returns 0 when done, -EAGAIN
// to be called again in the next turn, or -EINPROGRESS to be called again after source_wake, and
// possibly sooner.
struct source_type {
  const char *name;
  size_t size; // of the source's own structure
  // Checks the request and describes the samples. Acquires nothing.
  int (*init)(struct sample_source *source, struct error *error);
  // Starts sampling, and may yield already. If it or `init` fails, the engine tries the next source
  // that the request allows.
  int (*open)(struct sample_source *source, struct error *error);
  // Yields what has been sampled. After `stop` it is called until it returns 0 once more.
  int (*read)(struct sample_source *source);
  // Stops sampling. May be NULL.
  int (*stop)(struct sample_source *source);
  // Releases everything. Follows every `open` that was called, whatever that returned.
  int (*close)(struct sample_source *source);
  // Has a runtime's capture step run at each sample of a process and of its later forks, until they
  // exec or `plan` is NULL. After -EINPROGRESS the plan is kept, and takes effect at a source_wake,
  // as a repeated call will show. NULL for a source that cannot.
  int (*set_runtime_plan)(struct sample_source *source, uint32_t pid,
                          const struct runtime_plan *plan);
};

// What happens to the target between its samples.
struct sideband {
  enum sideband_kind {
    // For what was running before the source began to follow it: each thread, and then, with any
    // of its threads, the process, whose mappings are read now.
    SIDEBAND_THREAD,
    SIDEBAND_PROCESS,
    SIDEBAND_MAP, // of executable memory
    SIDEBAND_FORK,
    SIDEBAND_RENAME,
    SIDEBAND_EXEC,
    SIDEBAND_EXIT,
    SIDEBAND_MAPS_LOST, // of no one thread: any of the above can be missing until its time
    // These are needed only by wall clock.
    SIDEBAND_SWITCH_IN,
    SIDEBAND_SWITCH_OUT,
    SIDEBAND_SWITCHES_LOST, // of no one thread
    // From a listing: the thread has been off its CPU since then, or has run of late.
    SIDEBAND_OLD_WAIT,
    SIDEBAND_ACTIVE,
  } kind;
  uint32_t pid, tid;
  uint64_t time_ns; // on the agent's CLOCK_MONOTONIC
  union {
    struct proc_mapping mapping;
    struct {
      uint32_t pid, tid;
    } parent;
    const char *comm; // for a rename or an exec
    bool is_preempted;
    uint64_t lost_since_ns;
  };
};
