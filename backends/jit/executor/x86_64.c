#include "backends/jit/executor/arch.h"

#include <cpuid.h>
#include <elf.h>
#include <string.h>

enum {
  TRAP = 0xcc,
  // XSAVE's components for xmm, the upper halves of ymm, the masks, and the rest of zmm.
  VECTOR_COMPONENTS = 0xe6,
  LEGACY_AND_HEADER_BYTES = 512 + 64,
};

const char arch_triple[] = "x86_64-unknown-linux-gnu";
const uint16_t arch_elf_machine = EM_X86_64;
const uint32_t arch_stub_bytes = 8, arch_trampoline_bytes = 16;

// Alignments 1 and -8, and rip as register 16; the CFA is rsp + 8, and rip is saved just below it.
const uint8_t arch_entry_rules[11] = {1, 0x78, 16, 0x0c, 7, 8, 0x90, 1};

// For the resolver. With no components, the CPU has only FXSAVE.
uint64_t (*resolver_callback)(uint64_t trampoline) __attribute__((used));
uint64_t resolver_save_bytes __attribute__((used));
uint32_t resolver_components __attribute__((used));

void resolver_entry(void);

// r11 is the one register that is neither an argument nor preserved: rax counts the vector
// arguments of a variadic call, and r10 is the static chain.
__asm__(".pushsection .text\n"
        ".globl resolver_entry\n"
        ".type resolver_entry, @function\n"
        "resolver_entry:\n"
        "  .cfi_startproc\n"
        "  endbr64\n"
        "  push %rbp\n"
        "  .cfi_def_cfa_offset 16\n"
        "  .cfi_offset %rbp, -16\n"
        "  mov %rsp, %rbp\n"
        "  .cfi_def_cfa_register %rbp\n"
        "  .irp name, rax, rdi, rsi, rdx, rcx, r8, r9, r10\n"
        "  push %\\name\n"
        "  .endr\n"
        "  sub resolver_save_bytes(%rip), %rsp\n"
        "  and $-64, %rsp\n"
        "  mov resolver_components(%rip), %eax\n"
        "  xor %edx, %edx\n"
        "  test %eax, %eax\n"
        "  jz 1f\n"
        // XSAVE leaves most of the header alone, and XRSTOR faults unless it is zero.
        "  .irp offset, 512, 520, 528, 536, 544, 552, 560, 568\n"
        "  mov %rdx, \\offset(%rsp)\n"
        "  .endr\n"
        "  xsave (%rsp)\n"
        "  jmp 2f\n"
        "1:fxsave (%rsp)\n"
        "2:mov %r11, %rdi\n"
        "  call *resolver_callback(%rip)\n"
        "  mov %rax, %r11\n"
        "  mov resolver_components(%rip), %eax\n"
        "  xor %edx, %edx\n"
        "  test %eax, %eax\n"
        "  jz 3f\n"
        "  xrstor (%rsp)\n"
        "  jmp 4f\n"
        "3:fxrstor (%rsp)\n"
        "4:lea -64(%rbp), %rsp\n"
        "  .irp name, r10, r9, r8, rcx, rdx, rsi, rdi, rax, rbp\n"
        "  pop %\\name\n"
        "  .endr\n"
        "  .cfi_def_cfa %rsp, 8\n"
        "  .cfi_restore %rbp\n"
        "  jmp *%r11\n"
        "  .cfi_endproc\n"
        ".size resolver_entry, . - resolver_entry\n"
        ".popsection\n");

uint64_t arch_resolver(uint64_t (*resolve)(uint64_t trampoline)) {
  resolver_callback = resolve;
  resolver_save_bytes = LEGACY_AND_HEADER_BYTES;
  unsigned size, offset, features, other;
  __cpuid(1, size, offset, features, other);
  if (features & bit_OSXSAVE) {
    uint32_t enabled;
    __asm__("xgetbv" : "=a"(enabled), "=d"(other) : "c"(0));
    resolver_components = enabled & VECTOR_COMPONENTS;
  }
  for (unsigned component = 2; resolver_components >> component; component++) {
    __cpuid_count(0xd, component, size, offset, features, other);
    resolver_save_bytes = MAX(resolver_save_bytes, (uint64_t)offset + size);
  }
  return (uint64_t)resolver_entry;
}

// An instruction that ends with a 32-bit distance from its own end. Returns that end.
static uint8_t *put_relative(uint8_t *at, const char *opcode, const void *target) {
  at = mempcpy(at, opcode, strlen(opcode));
  int32_t distance = (int32_t)((intptr_t)target - (intptr_t)at - 4);
  return mempcpy(at, &distance, sizeof distance);
}

void arch_write_stub(uint8_t *at, const uint64_t *pointer) {
  memset(at, TRAP, arch_stub_bytes);
  put_relative(at, "\xff\x25", pointer); // jmp *pointer(%rip)
}

void arch_write_jump(uint8_t *at, uint64_t target) {
  memcpy(at + arch_stub_bytes, &target, sizeof target);
  arch_write_stub(at, (const uint64_t *)(at + arch_stub_bytes));
}

void arch_write_trampoline(uint8_t *at, const uint8_t *next) {
  memset(at, TRAP, arch_trampoline_bytes);
  at = put_relative(at, "\x4c\x8d\x1d", at); // lea at(%rip), %r11
  put_relative(at, "\xe9", next);            // jmp next
}

bool arch_undo_wild_call(ucontext_t *context, uint64_t address) {
  greg_t *registers = context->uc_mcontext.gregs;
  if ((uint64_t)registers[REG_RIP] != address)
    return false;
  registers[REG_RIP] = *(const greg_t *)registers[REG_RSP] - 1; // inside the call instruction
  registers[REG_RSP] += 8;
  return true;
}

// The CPU keeps its instruction cache coherent.
void arch_flush_code(char *start UNUSED, uint64_t size UNUSED) {}

uint64_t arch_static_symbol(const char *name UNUSED) {
  return 0;
}
