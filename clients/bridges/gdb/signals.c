#include "bridges/gdb/signals.h"

#include "base/macros.h"

enum {
  LAST_SIGNAL = 64,
  GDB_SIGNAL_33 = 45,
  GDB_SIGNAL_64 = 78,
  GDB_UNKNOWN = 143,
};

uint32_t signal_to_gdb(uint32_t signal) {
  static const uint8_t classic[] = {0,  1,  2,  3,  4,  5,           6,  10, 8,  9,  30,
                                    11, 31, 13, 14, 15, GDB_UNKNOWN, 20, 19, 17, 18, 21,
                                    22, 16, 24, 25, 26, 27,          28, 23, 32, 12, 77};
  if (signal < ARRAY_SIZE(classic))
    return classic[signal];
  if (signal < LAST_SIGNAL)
    return GDB_SIGNAL_33 + signal - 33;
  return signal == LAST_SIGNAL ? GDB_SIGNAL_64 : GDB_UNKNOWN;
}

uint32_t signal_from_gdb(uint64_t number) {
  for (uint32_t signal = 1; signal <= LAST_SIGNAL; signal++)
    if (signal_to_gdb(signal) == number)
      return signal;
  return 0;
}
