// The "recorder" service: captures that outlive their client, and their history.
#pragma once

#include "profile/profile_sink.h"
#include "proto/recorder.pb.h"

extern const struct sonde_backend recorder_backend;

struct recorder_service_settings {
  const struct profile_source *source;
  bool is_daemon;           // false for an agent that ends with its one session
  const char *state_folder; // or NULL
  uint64_t state_bytes;     // 0 for the default
  const sonde_RecorderStart *configured;
  size_t configured_count;
};

// After the backend's init. Opens the state folder, and starts the recorders that were running
// before and those that are configured.
int recorder_service_configure(const struct recorder_service_settings *settings,
                               struct error *error);

// The loop must then run until the last samples have been stored, or the disk is given up on.
void recorder_service_shut_down(void);
bool recorder_service_is_busy(void);
