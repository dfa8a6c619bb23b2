// A CPU with several kinds of core, such as Intel's since Alder Lake or Arm's big.LITTLE, has a PMU
// for each kind. The kernel lists them in sysfs, as those that have a file named `cpus`.
#pragma once

#include "base/macros.h"

// The type of the PMU that counts on `cpu`. -ENOENT if all cores are alike, and -ENODEV if no PMU
// has that CPU, as while it is offline.
int core_pmu_of(unsigned cpu);
