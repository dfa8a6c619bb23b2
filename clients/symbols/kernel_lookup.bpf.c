// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Has the kernel name one of its own addresses.
#include "kernel_question.h"

// The helper that formats is only for programs that the GPL allows.
char licence[] __attribute__((section("license"))) = "GPL";

// The kernel wants the format in a map that is frozen. The loader fills it in.
const volatile char format[8];

static long (*const bpf_snprintf)(char *text, uint32_t size, const volatile char *format,
                                  uint64_t *values, uint32_t values_size) = (void *)165;

__attribute__((section("syscall"))) int sonde_name(struct kernel_question *question) {
  uint64_t address = question->address;
  // A helper may not write to the context.
  uint64_t name[sizeof question->name / 8] = {0};
  bpf_snprintf((char *)name, sizeof name, format, &address, sizeof address);
  __builtin_memcpy(question->words, name, sizeof name);
  return 0;
}
