// One profile by interrupts, from its request to its totals.
#pragma once

#include "proto/interrupter.pb.h"
#include "proto/profile.pb.h"
#include "sonde/backend.h"

// Both complete the call, now or later.
void run_start(const struct sonde_host *host, struct sonde_call *call,
               const sonde_ProfileRequest *request);
void run_set_period(const struct sonde_host *host, struct sonde_call *call,
                    const sonde_InterrupterPeriod *request);
