// One loaded set of programs, with its events and its ring. Captures that ask for the same share
// it, so the target is sampled once however many look, and each reads the ring at its own pace.
#pragma once

#include "backends/sampler/bpf/events.h"
#include "backends/sampler/bpf/loader.h"
#include "backends/sampler/bpf/ring.h"
#include "backends/sampler/bpf/sizing.h"
#include "profile/source.h"
#include "runtimes/plan.h"

// All that decides what a feed holds. Compared as bytes.
struct bpf_order {
  struct bpf_load_request load; // without the sizes
  struct perf_event_attr attributes;
  struct cpu_list cpus;
  struct {
    uint64_t pid, start_ns; // an id alone may have gone to another process
  } processes[LIMIT_TARGET_IDS];
};

// Zeroed has no feed.
struct bpf_subscriber {
  struct list link;
  struct bpf_feed *feed;
  struct sample_source *source; // is woken when the feed has news
  struct bpf_ring_reader reader;
  struct control counted; // the losses that it has passed on, or that came before it
  uint32_t first_epoch;   // of the samples whose pages it gets
  bool has_stopped;
};

struct bpf_feed {
  struct list link, subscribers;
  struct bpf_order order;
  bool is_shared; // others may join
  uint64_t map_bytes;
  uint32_t ring_bytes;

  struct helper_call call;
  int state; // -EINPROGRESS, 0 once loaded, or a failure
  struct error error;
  struct helper_fds fds;
  struct control *control;
  struct bpf_ring ring;
  struct sonde_job *ring_job;
  struct bpf_events events;

  struct {
    enum {
      RUNTIME_UNWANTED,
      RUNTIME_WANTED,
      RUNTIME_LOADING,
      RUNTIME_LOADED,
      RUNTIME_FAILED,
    } state;
    struct helper_fds fds;
  } runtimes[RUNTIME_KIND_COUNT];
};

// Joins a feed of this order if `may_share`, or else starts to load one. Returns 0 or -ENOMEM.
int bpf_feed_subscribe(struct bpf_subscriber *subscriber, const struct bpf_order *order,
                       const struct bpf_sizes *sizes, bool may_share);
// The one that its events run.
int bpf_feed_event_program(const struct bpf_feed *feed);
// As bpf_events_open_next, once loaded. A failure is the feed's.
int bpf_feed_open_next(struct bpf_feed *feed, const struct event *event);
// Gives back the part of the ring that every subscriber has read.
void bpf_feed_release(struct bpf_feed *feed);
// As source_type.set_runtime_plan.
int bpf_feed_set_plan(struct bpf_feed *feed, uint32_t pid, const struct runtime_plan *plan);

// Each does a slice, and is false when it is done. The last subscriber ends the sampling, and
// unloads the programs.
bool bpf_feed_stop_next(struct bpf_subscriber *subscriber);
bool bpf_feed_leave_next(struct bpf_subscriber *subscriber);
