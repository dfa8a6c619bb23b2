// The rules of docs/protocol.md, by subject. Each list ends with a rule that has no name.
#pragma once

#include "check/trial.h"

extern const struct rule hello_rules[], frame_rules[], call_rules[], stream_rules[], stress_rules[];

enum {
  // For a rule that needs a call to be still open when a later frame arrives, which is a race.
  RACE_ATTEMPTS = 3
};
