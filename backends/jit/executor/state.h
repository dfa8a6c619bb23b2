// What every part of the executor may look at.
#pragma once

#include "base/list.h"
#include "proto/jit.pb.h"

extern sonde_JitInfo server_info;
extern struct list frames_registrations; // struct registration, which frames.c keeps
