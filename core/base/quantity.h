// Times, rates, sizes and shares as people write them. None may be zero.
#pragma once

#include "base/error.h"

// Limit: the rate, if the kernel's limit is no lower. Past it: refused.
#define LIMIT_SAMPLE_RATE_HZ 100000U
// Limit: the least CPU budget. Past it: less is refused.
#define LIMIT_CPU_BUDGET_MIN_PPM 200U

enum {
  PPM_PER_PERCENT = 10000,
  PPM_PER_WHOLE = 1000000,
};

// Seconds, or a number with ns, us, ms, s, m, h or d.
int duration_parse(const char *text, uint64_t *duration_ns, struct error *error);
int rate_parse(const char *text, uint32_t *hz, struct error *error);
// Bytes, or a number with K, M or G, each of which may end in B or iB, and counts in 1,024s.
int bytes_parse(const char *text, uint64_t *bytes, struct error *error);
// A percentage of one core, with or without its sign, as millionths.
int cpu_share_parse(const char *text, uint32_t *ppm, struct error *error);
