#include "bridges/llvm/cpu.h"

#include "base/cursor.h"
#include "base/text.h"
#include <elf.h>

static const struct cpu cpus[] = {
    {"x86-64", "x86_64-", EM_X86_64, 16, 14},
    {"AArch64", "aarch64-", EM_AARCH64, 30, 19},
};

const struct cpu *cpu_of_triple(const char *triple) {
  for (size_t i = 0; i < ARRAY_SIZE(cpus); i++)
    if (text_starts_with(triple, cpus[i].triple_start))
      return &cpus[i];
  return NULL;
}

const struct cpu *cpu_of_machine(uint16_t elf_machine) {
  for (size_t i = 0; i < ARRAY_SIZE(cpus); i++)
    if (cpus[i].elf_machine == elf_machine)
      return &cpus[i];
  return NULL;
}

const struct cpu *cpu_of_frames(const uint8_t *frames, size_t size) {
  struct cursor all = cursor_make(frames, size), cie = cursor_slice(&all, cursor_u32(&all));
  uint32_t id = cursor_u32(&cie);
  cursor_u8(&cie);      // the version
  cursor_string(&cie);  // the augmentation
  cursor_varint(&cie);  // the alignment of code
  cursor_sleb128(&cie); // and of data
  uint8_t return_register = cursor_u8(&cie);
  for (size_t i = 0; !id && i < ARRAY_SIZE(cpus); i++)
    if (cpus[i].return_register == return_register)
      return &cpus[i];
  return NULL;
}
