// The BPF source: a program copies the live part of each stack, and drops in the kernel all that is
// not the target's.
#pragma once

#include "profile/source.h"

extern const struct source_type bpf_source;
