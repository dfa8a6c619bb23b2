// x16 and x17 are the two registers that any call may lose on its way, so the code written here
// uses no others. A branch through either may also land on `bti c`, as a call does.
#include "backends/jit/executor/arch.h"

#include <elf.h>
#include <linux/membarrier.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/syscall.h>

#define BTI_C 0xd503245fU
#define BR_X16 0xd61f0200U

enum {
  INSTRUCTION_BYTES = 4,
  LINK_REGISTER = 30,
  ADRP_BYTES = 4096, // whatever the size of a page
};

const char arch_triple[] = "aarch64-unknown-linux-gnu";
const uint16_t arch_elf_machine = EM_AARCH64;
const uint32_t arch_stub_bytes = 16, arch_trampoline_bytes = 12;

// Alignments 4 and -8, and the return address in x30; the CFA is sp.
const uint8_t arch_entry_rules[11] = {4, 0x78, LINK_REGISTER, 0x0c, 31, 0};

uint64_t (*resolver_callback)(uint64_t trampoline) __attribute__((used, visibility("hidden")));
bool resolver_has_sve __attribute__((used, visibility("hidden")));

void resolver_entry(void);

// It keeps more than the arguments: x18 or x15 is the static chain, and the callers of vector and
// SVE functions count on registers that `resolve` may change. Any system call clears the
// predicates, and all of a z register but its v part.
__asm__(".pushsection .text\n"
        ".arch_extension sve\n"
        ".macro each_register do\n"
        "  \\do x0, x1, [x29, 16]\n"
        "  \\do x2, x3, [x29, 32]\n"
        "  \\do x4, x5, [x29, 48]\n"
        "  \\do x6, x7, [x29, 64]\n"
        "  \\do x8, x9, [x29, 80]\n"
        "  \\do x10, x11, [x29, 96]\n"
        "  \\do x12, x13, [x29, 112]\n"
        "  \\do x14, x15, [x29, 128]\n"
        ".endm\n"
        ".macro each_vector do\n"
        "  adrp x0, resolver_has_sve\n"
        "  ldrb w0, [x0, :lo12:resolver_has_sve]\n"
        "  cbnz w0, 1f\n"
        "  sub sp, x29, 32 * 16\n"
        "  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,"
        "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
        "  \\do q\\n, [sp, \\n * 16]\n"
        "  .endr\n"
        "  b 2f\n"
        "1:addvl x0, x29, -32\n"
        "  addvl sp, x0, -2\n"
        "  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,"
        "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
        "  \\do z\\n, [x0, \\n, mul vl]\n"
        "  .endr\n"
        "  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
        "  \\do p\\n, [sp, \\n, mul vl]\n"
        "  .endr\n"
        "2:\n"
        ".endm\n"
        ".balign 4\n"
        ".globl resolver_entry\n"
        ".type resolver_entry, %function\n"
        "resolver_entry:\n"
        "  .cfi_startproc\n"
        "  hint 25\n" // paciasp, which is a landing pad too
        "  .cfi_negate_ra_state\n"
        "  stp x29, x30, [sp, -160]!\n"
        "  .cfi_def_cfa_offset 160\n"
        "  .cfi_offset x29, -160\n"
        "  .cfi_offset x30, -152\n"
        "  mov x29, sp\n"
        "  .cfi_def_cfa_register x29\n"
        "  each_register stp\n"
        "  mrs x0, fpsr\n"
        "  mrs x1, fpcr\n"
        "  stp w0, w1, [x29, 144]\n"
        "  str x18, [x29, 152]\n"
        "  each_vector str\n"
        "  mov x0, x17\n"
        "  adrp x1, resolver_callback\n"
        "  ldr x1, [x1, :lo12:resolver_callback]\n"
        "  blr x1\n"
        "  mov x16, x0\n"
        "  each_vector ldr\n"
        "  ldr x18, [x29, 152]\n"
        "  ldp w0, w1, [x29, 144]\n"
        "  msr fpsr, x0\n"
        "  msr fpcr, x1\n"
        "  each_register ldp\n"
        "  mov sp, x29\n"
        "  .cfi_def_cfa_register sp\n"
        "  ldp x29, x30, [sp], 160\n"
        "  .cfi_def_cfa_offset 0\n"
        "  .cfi_restore x29\n"
        "  .cfi_restore x30\n"
        "  hint 29\n" // autiasp
        "  .cfi_negate_ra_state\n"
        "  br x16\n"
        "  .cfi_endproc\n"
        ".size resolver_entry, . - resolver_entry\n"
        ".purgem each_register\n"
        ".purgem each_vector\n"
        ".popsection\n");

uint64_t arch_resolver(uint64_t (*resolve)(uint64_t trampoline)) {
  resolver_callback = resolve;
  resolver_has_sve = getauxval(AT_HWCAP) & HWCAP_SVE;
  return (uint64_t)resolver_entry;
}

// adr or adrp, by the opcode.
static uint32_t with_distance(uint32_t opcode, int64_t distance) {
  return opcode | (uint32_t)(distance & 3) << 29 | (uint32_t)(distance >> 2 & 0x7ffff) << 5;
}

void arch_write_stub(uint8_t *at, const uint64_t *pointer) {
  int64_t pages = (intptr_t)pointer / ADRP_BYTES - (intptr_t)(at + INSTRUCTION_BYTES) / ADRP_BYTES;
  uint32_t slot = (uint32_t)((uintptr_t)pointer % ADRP_BYTES / sizeof *pointer);
  uint32_t code[] = {BTI_C, with_distance(0x90000010, pages), // adrp x16, pointer
                     0xf9400210 | slot << 10,                 // ldr x16, [x16, :lo12:pointer]
                     BR_X16};
  memcpy(at, code, sizeof code);
}

void arch_write_jump(uint8_t *at, uint64_t target) {
  uint32_t code[] = {0x58000050, BR_X16}; // ldr x16, . + 8
  memcpy(mempcpy(at, code, sizeof code), &target, sizeof target);
}

void arch_write_trampoline(uint8_t *at, const uint8_t *next) {
  uint32_t instructions = (uint32_t)((next - at) / INSTRUCTION_BYTES - 2);
  uint32_t code[] = {BTI_C, with_distance(0x10000011, -INSTRUCTION_BYTES), // adr x17, at
                     0x14000000 | (instructions & 0x3ffffff)};             // b next
  memcpy(at, code, sizeof code);
}

// Cleaning the caches leaves what other threads have already fetched. The barrier drops that.
void arch_flush_code(char *start, uint64_t size) {
  __builtin___clear_cache(start, start + size);
  if (syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE, 0, 0) == 0)
    syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE, 0, 0);
}

// If the link register holds the address too, the thread got there by returning.
bool arch_undo_wild_call(ucontext_t *context, uint64_t address) {
  mcontext_t *machine = &context->uc_mcontext;
  if (machine->pc != address || machine->regs[LINK_REGISTER] == address)
    return false;
  machine->pc = machine->regs[LINK_REGISTER] - INSTRUCTION_BYTES;
  return true;
}

// Compilers call these for atomic operations, and each picks the best instructions that the CPU
// has. Only the static libgcc has them. Those for __sync builtins came with GCC 12.
#define ORDERS(X, name) X(name##_relax) X(name##_acq) X(name##_rel) X(name##_acq_rel) X(name##_sync)
#define SIZES(X, name) ORDERS(X, name##1) ORDERS(X, name##2) ORDERS(X, name##4) ORDERS(X, name##8)
#define ATOMICS(X)                                                                                 \
  SIZES(X, cas)                                                                                    \
  ORDERS(X, cas16) SIZES(X, swp) SIZES(X, ldadd) SIZES(X, ldclr) SIZES(X, ldeor) SIZES(X, ldset)
#define DECLARE(name) void atomic_##name(void) __asm__("__aarch64_" #name);
#define ENTRY(name) {"__aarch64_" #name, atomic_##name},

ATOMICS(DECLARE)

uint64_t arch_static_symbol(const char *name) {
  static const struct {
    const char *name;
    void (*function)(void);
  } atomics[] = {ATOMICS(ENTRY)};
  for (size_t i = 0; i < ARRAY_SIZE(atomics); i++)
    if (strcmp(name, atomics[i].name) == 0)
      return (uint64_t)atomics[i].function;
  return 0;
}
