#include "backends/debug/cpu.h"

#include "backends/debug/debug_system.h"
#include "unwind/instruction.h"
#include <cpuid.h>
#include <elf.h>
#include <errno.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/uio.h>

enum {
  DEBUG_STATUS = 6,
  DEBUG_CONTROL = 7,

  XSAVE_BYTES = 16 * KIB,
  XSAVE_FEATURES_OFFSET = 464,
  XSAVE_LEGACY_BYTES = 512,
  XSAVE_LEGACY_SET = 1,
};

bool cpu_register_set(struct cpu_registers *registers, uint32_t number, uint64_t value) {
  struct user_regs_struct *r = &registers->general;
  typeof(r->rax) *const places[] = {&r->rax, &r->rdx, &r->rcx, &r->rbx, &r->rsi, &r->rdi,
                                    &r->rbp, &r->rsp, &r->r8,  &r->r9,  &r->r10, &r->r11,
                                    &r->r12, &r->r13, &r->r14, &r->r15, &r->rip};
  if (number >= ARRAY_SIZE(places))
    return false;
  // Restarting a system call would move the new pc back.
  if (number == ARCH_PC && value != r->rip)
    r->orig_rax = UINT64_MAX;
  *places[number] = value;
  return true;
}

struct xsave {
  _Alignas(8) uint8_t bytes[XSAVE_BYTES];
  struct iovec all;
  uintptr_t note;
  uint32_t offset, size; // of one set
};

// Set 1 is the FXSAVE area, and each higher one the XSAVE component of that number.
static int xsave_read(uint32_t tid, uint32_t set, struct xsave *xsave) {
  xsave->all = (struct iovec){xsave->bytes, sizeof xsave->bytes};
  xsave->note = NT_X86_XSTATE;
  int result = debug_ptrace(PTRACE_GETREGSET, tid, xsave->note, (uintptr_t)&xsave->all);
  if (result < 0) {
    xsave->note = NT_PRFPREG;
    result = debug_ptrace(PTRACE_GETREGSET, tid, xsave->note, (uintptr_t)&xsave->all);
    memset(xsave->bytes + XSAVE_FEATURES_OFFSET, 0, sizeof(uint64_t));
  }
  xsave->offset = 0;
  xsave->size = XSAVE_LEGACY_BYTES;
  if (result < 0 || set == XSAVE_LEGACY_SET)
    return result;
  uint64_t features;
  unsigned unused;
  memcpy(&features, xsave->bytes + XSAVE_FEATURES_OFFSET, sizeof features);
  bool exists = set < 64 && (features >> set & 1) &&
                __get_cpuid_count(0xd, set, &xsave->size, &xsave->offset, &unused, &unused);
  return exists && xsave->offset + xsave->size <= xsave->all.iov_len ? 0 : -ENOENT;
}

int cpu_set_read(uint32_t tid, uint32_t set, void *out, size_t size) {
  struct xsave xsave;
  int result = xsave_read(tid, set, &xsave);
  if (result < 0 || xsave.size > size)
    return result < 0 ? result : -E2BIG;
  memcpy(out, xsave.bytes + xsave.offset, xsave.size);
  return (int)xsave.size;
}

int cpu_set_write(uint32_t tid, uint32_t set, const void *data, size_t size) {
  struct xsave xsave;
  int result = xsave_read(tid, set, &xsave);
  if (result < 0 || xsave.size != size)
    return result < 0 ? result : -EINVAL;
  memcpy(xsave.bytes + xsave.offset, data, size);
  // A component that the header calls unused would be reset.
  xsave.bytes[XSAVE_LEGACY_BYTES + set / 8] |=
      set == XSAVE_LEGACY_SET ? 3 : (uint8_t)(1 << set % 8);
  return debug_ptrace(PTRACE_SETREGSET, tid, xsave.note, (uintptr_t)&xsave.all);
}

bool cpu_can_trap(uint32_t tid UNUSED) {
  return true;
}

bool cpu_is_trap(cpu_code code) {
  return code == CPU_TRAP_CODE;
}

// TRAP_BRKPT is the end of a step over a system call.
enum cpu_trap cpu_trap_of(const siginfo_t *info) {
  if (info->si_code == TRAP_TRACE || info->si_code == TRAP_BRKPT)
    return CPU_TRAP_STEP;
  return info->si_code == SI_KERNEL     ? CPU_TRAP_BREAKPOINT
         : info->si_code == TRAP_HWBKPT ? CPU_TRAP_WATCH
                                        : CPU_TRAP_NONE;
}

uint64_t cpu_trap_address(const struct cpu_registers *registers) {
  return registers->general.rip - 1;
}

static uint8_t peek_byte(uint32_t tid, uint64_t address) {
  uint64_t word = 0;
  debug_ptrace(PTRACE_PEEKTEXT, tid, address & ~UINT64_C(7), (uintptr_t)&word);
  return (uint8_t)(word >> address % 8 * 8);
}

bool cpu_has_trap_at(uint32_t tid, uint64_t address) {
  uint8_t byte = peek_byte(tid, address);
  return cpu_is_trap(byte) || (byte == 3 && peek_byte(tid, address - 1) == 0xcd);
}

static bool is_restarting(const struct user_regs_struct *r) {
  return (int32_t)r->orig_rax >= 0 && -r->rax >= CALL_RESTART_FIRST && -r->rax <= CALL_RESTART_LAST;
}

struct cpu_instruction cpu_next_instruction(const struct cpu_registers *registers,
                                            struct cursor code) {
  struct instruction decoded = arch_decode(code);
  uint8_t first = cursor_u8(&code), second = cursor_u8(&code);
  if (is_restarting(&registers->general) || (first == 0x0f && second == 0x05) ||
      (first == 0xcd && second == 0x80))
    return (struct cpu_instruction){INSTRUCTION_SYSTEM_CALL};
  if (instruction_is_call(decoded))
    return (struct cpu_instruction){INSTRUCTION_CALL, decoded.length};
  bool repeats = first == 0xf2 || first == 0xf3 || (first == 0x66 && second == 0xf3);
  return (struct cpu_instruction){repeats ? INSTRUCTION_REPEATED : INSTRUCTION_PLAIN};
}

struct sequence cpu_sequence_at(uint64_t pc UNUSED, uint64_t address UNUSED,
                                struct cursor code UNUSED) {
  return (struct sequence){0};
}

bool cpu_clone_flags(uint32_t tid, const struct cpu_registers *registers, uint64_t *flags) {
  const struct user_regs_struct *r = &registers->general;
  *flags = r->rdi;
  return registers_are_native(&registers->general) &&
         (r->orig_rax == SYS_clone ||
          (r->orig_rax == SYS_clone3 &&
           debug_ptrace(PTRACE_PEEKDATA, tid, r->rdi, (uintptr_t)flags) == 0));
}

static uintptr_t debug_register(unsigned number) {
  return offsetof(struct user, u_debugreg) + number * sizeof(uint64_t);
}

int cpu_watches_write(uint32_t tid, const struct cpu_watch watches[CPU_WATCH_SLOTS]) {
  static const uint8_t length_codes[] = {[1] = 0, [2] = 1, [4] = 3, [8] = 2};
  // An address is checked against the length that its slot has at the time.
  int result = debug_ptrace(PTRACE_POKEUSER, tid, debug_register(DEBUG_CONTROL), 0);
  uint64_t control = 0;
  for (unsigned slot = 0; result == 0 && slot < CPU_WATCH_SLOTS; slot++) {
    const struct cpu_watch *watch = &watches[slot];
    if (!watch->id)
      continue;
    uint64_t mode = (uint64_t)length_codes[watch->size] << 2 | (watch->on_read ? 3 : 1);
    control |= UINT64_C(1) << 2 * slot | mode << (16 + 4 * slot);
    result = debug_ptrace(PTRACE_POKEUSER, tid, debug_register(slot), watch->address);
  }
  return result < 0 || !control
             ? result
             : debug_ptrace(PTRACE_POKEUSER, tid, debug_register(DEBUG_CONTROL), control);
}

unsigned cpu_watches_take_hits(uint32_t tid, const siginfo_t *info,
                               const struct cpu_watch watches[CPU_WATCH_SLOTS] UNUSED) {
  uint64_t status = 0;
  if (info->si_code != TRAP_HWBKPT && info->si_code != TRAP_TRACE)
    return 0;
  debug_ptrace(PTRACE_PEEKUSER, tid, debug_register(DEBUG_STATUS), (uintptr_t)&status);
  unsigned hits = status & ((1U << CPU_WATCH_SLOTS) - 1);
  if (hits)
    debug_ptrace(PTRACE_POKEUSER, tid, debug_register(DEBUG_STATUS), 0);
  return hits;
}
