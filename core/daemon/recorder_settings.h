// The keys of a [recorder] section, and their values.
#pragma once

#include "base/error.h"
#include "proto/recorder.pb.h"

struct recorder_setting {
  const char *name;
  int (*apply)(sonde_RecorderStart *recorder, const char *text, struct error *error);
};

enum {
  RECORDER_SETTING_COUNT = 12
};

extern const struct recorder_setting recorder_settings[RECORDER_SETTING_COUNT];

int recorder_settings_set_id(sonde_RecorderStart *recorder, const char *id, struct error *error);
// How many of pid, name, cgroup, unit and all it has. A recorder needs exactly one.
int recorder_settings_target_count(const sonde_RecorderStart *recorder);
