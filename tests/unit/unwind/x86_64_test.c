#include "unwind/instruction.h"
#include <criterion/criterion.h>
#include <stdio.h>

// The C library has string functions for every vector extension.
Test(decode, lengths_agree_with_objdump_on_the_c_library) {
  FILE *listing =
      popen("objdump -d --insn-width=15 -j .text $(gcc -print-file-name=libc.so.6)", "r");
  cr_assert_not_null(listing);
  size_t count = 0;
  for (char line[512]; fgets(line, sizeof line, listing);) {
    char *at = strchr(line, '\t');
    uint8_t bytes[16] = {0};
    size_t length = 0;
    for (; at && at[1] > ' ' && length < sizeof bytes; at += 3)
      bytes[length++] = (uint8_t)strtoul(at + 1, NULL, 16);
    // objdump joins fwait to the instruction after it.
    if (length == 0 || bytes[0] == 0x9b || !strchr(line, ':'))
      continue;
    struct instruction instruction = arch_decode(cursor_make(bytes, sizeof bytes));
    if (instruction.length != length || instruction.operation == OPERATION_INVALID)
      cr_assert_fail("length %u for %s", instruction.length, line);
    count++;
  }
  cr_assert_eq(pclose(listing), 0);
  cr_assert_gt(count, 100000);
}

Test(decode, a_cut_instruction_is_invalid) {
  const uint8_t subtract[] = {0x48, 0x81, 0xec, 0x00, 0x10, 0x00, 0x00};
  struct instruction whole = arch_decode(cursor_make(subtract, sizeof subtract));
  cr_assert(whole.operation == OPERATION_MOVE && whole.destination == ARCH_SP);
  cr_assert_eq(whole.offset, -4096);
  for (size_t size = 0; size < sizeof subtract; size++)
    cr_assert_eq(arch_decode(cursor_make(subtract, size)).operation, OPERATION_INVALID);
}
