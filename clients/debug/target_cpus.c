#include "debug/registers.h"

#include <string.h>

const struct target_cpu *target_cpu_find(const char *name) {
  static const struct target_cpu *const known[] = {&target_x86_64, &target_aarch64};
  for (size_t i = 0; i < ARRAY_SIZE(known); i++)
    if (strcmp(known[i]->name, name) == 0)
      return known[i];
  return NULL;
}
