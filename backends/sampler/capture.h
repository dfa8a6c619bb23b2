// One profile, from its request to its totals.
#pragma once

#include "profile/profile_sink.h"

// Completes the call, and frees itself when it has.
void capture_start(const struct sonde_host *host, struct sonde_call *call,
                   const sonde_ProfileRequest *request);

// The members of struct profile_source, which describes them.
int capture_start_unhurried(const struct sonde_host *host, const sonde_ProfileRequest *request,
                            uint64_t ring_bytes, struct profile_sink *sink,
                            struct capture **started, struct error *error);
void capture_cancel(struct capture *capture);
void capture_hurry(struct capture *capture);
void capture_charge(struct capture *capture, uint64_t cost_ns);
uint32_t capture_current_hz(const struct capture *capture);
