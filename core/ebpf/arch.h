// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What the programs need to know about the CPU.
#pragma once

#ifdef __TARGET_ARCH_x86_64
#include "x86_64.h"
#else
#include "aarch64.h"
#endif
