// The state of one capture of probes, and what a mode of probing provides.
#pragma once

#include "backends/probe/governor.h"
#include "backends/probe/programs/control.h"
#include "backends/probe/uprobe.h"
#include "base/table.h"
#include "profile/probe_hooks.h"

enum {
  PROBE_FD_PROGRAM,
  PROBE_FD_HOLD,
  PROBE_FD_CONTROL,
  PROBE_FD_DOORBELL,
  PROBE_FD_TO_SAMPLER, // the kernel empties a map of programs when its last descriptor is closed
  PROBE_FD_MODE,
  PROBE_HOLD_GROUP = PROBE_GROUPS, // the agent's own, in the dynamic loader
};

// With the descriptors of the sampling program and its notes.
struct probe_load_request {
  uint32_t attach_type;
  uint64_t settings[4]; // the mode's
};

// A file that a process of the target has mapped. It lasts as long as the capture.
struct probe_file {
  struct prober *prober;
  struct module *module;   // prepared
  struct helper_call call; // for probe_file_call
  void *data;              // the mode's; given to free()

  struct probe_site *sites;
  size_t site_count, site_capacity;
  size_t ready_count; // of the first sites, at the last probe_file_done
  uint32_t groups;    // a bit for each that those have
  bool is_busy;
};

struct probe_group {
  // The mode may change this at any time.
  enum probe_policy {
    PROBE_GOVERNED, // taken out for a while when it costs too much
    PROBE_ON,
    PROBE_OFF,
  } policy;
  // May be NULL. Unless this one is off, it is in place whenever that is, and governed as part of
  // it.
  struct probe_group *leader;

  enum probe_state {
    PROBE_DISARMED,
    PROBE_ARMING,
    PROBE_ARMED,
    PROBE_CLOSING, // still in place, until its `open_count` is 0 or the wait has cost too much
    PROBE_DISARMING,
  } state;
  bool is_suspended; // by the governor
  uint64_t hits;
  uint64_t changed_ns;             // its state
  uint64_t epoch_ns;               // when its epoch last changed
  uint64_t armed_ns, suspended_ns; // in all
  uint64_t cost_ns, recent_ns, closing_cost_ns, resumed_ns, resumed_cost_ns;
  uint32_t unsettled_links;
};

struct probe_holds_seen {
  uint64_t number, missed;
};

// The first member of a mode's own structure, which starts zeroed.
struct prober {
  const struct probe_mode *mode;
  struct sample_source *source;
  struct probe_hooks hooks; // `init` may clear `has_stacks`
  struct probe_load_request load;
  uint32_t slowdown_ppm; // `init` may set it
  // What a library that loads later may bring. The mode may change this at any time.
  enum probe_awaits {
    PROBE_AWAITS_MORE,     // its thread is held as far as the budget allows
    PROBE_AWAITS_FUNCTION, // that is still missing: the same, and freely while a command starts
    PROBE_AWAITS_NOTHING,  // its thread is not held, and if it has sites they count as late
  } awaits;

  struct helper_fds fds;
  struct probe_control *control;
  struct probe_governor governor;
  struct probe_group groups[PROBE_GROUPS + 1];
  bool is_settled;      // every known file has been searched, and its probes are in place
  bool is_stopping;     // probes are being taken out for good
  uint64_t late_count;  // of processes and files that ran before they had their probes
  struct error refusal; // the kernel's latest; the mode may clear it

  // The rest is for this folder.
  struct table files;     // by module id
  struct table processes; // by pid
  struct table links;
  struct list all_links;
  struct detaching *detaching; // that has room, and has not been started
  size_t busy_files, pending_links;
  bool has_changes; // that the links have yet to follow
  bool has_settled; // at any time
  uint64_t start_ns, ticked_ns, lost_notes;
  uint64_t crowding, crowding_read_ns; // runnable threads for each CPU, in hundredths
  // The target's waits for a CPU: as measured, as guessed, and as taken from its earnings so far.
  uint64_t delay_ns, guessed_delay_ns, unearned_ns;
  uint64_t settled_count; // of reads that found it settled
  struct probe_holds_seen released;
  uint64_t continued, stopped_ns; // the number of the command's last stop, and this one's start
  struct helper_waiter waiter;
};

// Hooks may be NULL, but for `load`, `file_found` and `record`.
struct probe_mode {
  const char *name;
  size_t size;
  helper_procedure *load; // see loader.h
  // Its files are searched by the client, so the capture starts before they have their probes.
  bool asks_client;
  // A thread that loads a library waits a moment for the library's probes.
  bool holds_loading;
  // Time for which the target waits for a CPU earns no budget.
  bool minds_crowding;

  // Acquires nothing. It may amend `source->description`.
  int (*init)(struct prober *prober, const void *options, struct error *error);
  // Once its programs are loaded.
  int (*open)(struct prober *prober, struct error *error);
  // Once for each ELF file. Now or later, the mode adds its sites and calls probe_file_done.
  void (*file_found)(struct prober *prober, struct probe_file *file);
  // As probe_hooks.note: returns 0, or -EAGAIN to be given the same again.
  int (*record)(struct prober *prober, const struct probe_note *note, struct raw_sample *raw);
  void (*sideband)(struct prober *prober, const struct sideband *sideband);
  // After each pass over the ring. Returns as source_type.read.
  int (*read)(struct prober *prober);
  // Follows every `init` that succeeded, once the source has begun to open.
  void (*close)(struct prober *prober);

  struct source_type type; // prober_start's
};
