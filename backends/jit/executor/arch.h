// What the executor needs to know about the CPU. One file per architecture implements it.
//
// None of the code written here touches the stack, or any register that can hold an argument.
#pragma once

#include "base/macros.h"
#include <ucontext.h>

enum {
  ARCH_JUMP_MAX_BYTES = 16
};

extern const char arch_triple[];
extern const uint16_t arch_elf_machine;
extern const uint32_t arch_stub_bytes, arch_trampoline_bytes;

// A CIE from its code alignment on, with no augmentation, for the state at a function's entry.
extern const uint8_t arch_entry_rules[11];

// Jumps to the address in `*pointer`, which is within 1 GiB.
void arch_write_stub(uint8_t *at, const uint64_t *pointer);
// Jumps to any address.
void arch_write_jump(uint8_t *at, uint64_t target);
// Jumps to `next`, in the same page, and leaves its own address where the resolver finds it.
void arch_write_trampoline(uint8_t *at, const uint8_t *next);

// Returns the address of the resolver. It saves the argument registers, calls `resolve` with the
// trampoline's address, restores them, and jumps to what `resolve` returned.
uint64_t arch_resolver(uint64_t (*resolve)(uint64_t trampoline));

// Makes every thread run what has been written to these executable pages.
void arch_flush_code(char *start, uint64_t size);

// Finds a function that this CPU's compilers call, and that no shared library has. Else returns 0.
uint64_t arch_static_symbol(const char *name);

// If the thread faulted at `address` because it was called, undoes the call and returns true.
bool arch_undo_wild_call(ucontext_t *context, uint64_t address);
