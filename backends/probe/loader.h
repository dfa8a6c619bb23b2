// For the file that loads a mode's programs, before it includes their skeleton.
#pragma once

#include "backends/probe/programs/control.h"
#include "backends/probe/session.h"
#include "base/bpf_skeleton.h"
#include "ebpf/system.h"

// Takes a descriptor from a skeleton, in which 0 is none.
static inline void probe_hand_over(struct helper_data *answer, int *fd) {
  helper_fds_add(&answer->fds, *fd);
  *fd = 0;
}

// The start of a `load` procedure's request.
static inline const struct probe_load_request *probe_load_request(struct helper_data *request) {
  return (const void *)request->bytes.data;
}

// Loads an opened skeleton of the type `name`, joins it to the sampling program, and begins the
// answer. Gives 0 or a negative errno. The mode's own descriptors are then handed over, and become
// those from PROBE_FD_MODE on. The object has no variable but `probe_control`.
#define PROBE_LOAD(name, skeleton, request, answer)                                                \
  ({                                                                                               \
    (skeleton)->maps.doorbell.max_entries = (uint32_t)getpagesize();                               \
    bpf_retype_programs("sonde_probe", probe_load_request(request)->attach_type);                  \
    int result_ = name##__load(skeleton);                                                          \
    bpf_retype_programs(NULL, 0);                                                                  \
    if (result_ == 0)                                                                              \
      result_ = bpf_system_update((skeleton)->maps.to_sampler.map_fd, 0, &(request)->fds.all[0],   \
                                  BPF_ANY);                                                        \
    if (result_ == 0)                                                                              \
      result_ =                                                                                    \
          bpf_system_update((skeleton)->maps.notes.map_fd, 0, &(request)->fds.all[1], BPF_ANY);    \
    if (result_ == 0) {                                                                            \
      probe_hand_over(answer, &(skeleton)->progs.sonde_probe.prog_fd);                             \
      probe_hand_over(answer, &(skeleton)->progs.sonde_probe_hold.prog_fd);                        \
      probe_hand_over(answer, &(skeleton)->maps.bss.map_fd);                                       \
      probe_hand_over(answer, &(skeleton)->maps.doorbell.map_fd);                                  \
      probe_hand_over(answer, &(skeleton)->maps.to_sampler.map_fd);                                \
    }                                                                                              \
    _Static_assert(sizeof *(skeleton)->bss == sizeof(struct probe_control), "no other variables"); \
    result_;                                                                                       \
  })
