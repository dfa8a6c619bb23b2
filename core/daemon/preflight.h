// The checks of the options that need a look at the machine, short of listening. They change
// nothing there.
#pragma once

#include "daemon/options.h"
#include "daemon/problems.h"

// Also reads the token.
void preflight_check(struct agent_options *options, struct problems *problems);
// What starting would find out by doing it: addresses and modules.
void preflight_predict(const struct agent_options *options, struct problems *problems);
