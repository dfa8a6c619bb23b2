#include "backends/debug/cpu.h"

#include "backends/debug/aarch64_code.h"
#include "backends/debug/debug_system.h"
#include <elf.h>
#include <errno.h>
#include <sys/syscall.h>
#include <sys/uio.h>

enum {
  CALL_REGISTER = 8,
  LARGEST_SET_BYTES = sizeof(struct user_fpsimd_struct),

  // A watchpoint's control word. It covers chosen bytes of one aligned doubleword.
  WATCH_ENABLED = 1,
  WATCH_USER = 2 << 1,
  WATCH_LOADS = 1 << 3,
  WATCH_STORES = 2 << 3,
  WATCH_BYTES_SHIFT = 5,
  WATCH_ALIGNMENT = 8,
};

// Returns how many bytes were moved.
static int set_transfer(int request, uint32_t tid, uintptr_t note, const void *data, size_t size) {
  struct iovec vector = {(void *)data, size};
  int result = debug_ptrace(request, tid, note, (uintptr_t)&vector);
  return result < 0 ? result : (int)vector.iov_len;
}

bool cpu_register_set(struct cpu_registers *registers, uint32_t number, uint64_t value) {
  struct user_regs_struct *r = &registers->general;
  if (number > ARCH_PC)
    return false;
  *(number == ARCH_PC ? &r->pc : number == ARCH_SP ? &r->sp : &r->regs[number]) = value;
  return true;
}

static const uintptr_t set_notes[] = {[1] = NT_PRFPREG, [2] = NT_ARM_TLS, [3] = NT_ARM_PAC_MASK};

int cpu_set_read(uint32_t tid, uint32_t set, void *out, size_t size) {
  uint8_t bytes[LARGEST_SET_BYTES];
  if (set >= ARRAY_SIZE(set_notes))
    return -ENOENT;
  int got = set_transfer(PTRACE_GETREGSET, tid, set_notes[set], bytes, sizeof bytes);
  if (got < 0 || (size_t)got > size)
    return got == -EINVAL ? -ENOENT : got < 0 ? got : -E2BIG;
  memcpy(out, bytes, (size_t)got);
  return got;
}

int cpu_set_write(uint32_t tid, uint32_t set, const void *data, size_t size) {
  uint8_t before[LARGEST_SET_BYTES];
  int result = cpu_set_read(tid, set, before, sizeof before);
  if (result < 0 || (size_t)result != size)
    return result < 0 ? result : -EINVAL;
  // Any write clears what the scalable vectors have beyond these registers.
  if (memcmp(before, data, size) != 0)
    result = set_transfer(PTRACE_SETREGSET, tid, set_notes[set], data, size);
  return MIN(result, 0);
}

// A 32-bit process has 32-bit pairs in its auxiliary vector, so a value shows in the first key.
bool cpu_can_trap(uint32_t tid) {
  uint64_t key = 0;
  debug_read_auxiliary_vector(tid, &key, sizeof key);
  return key <= UINT32_MAX;
}

bool cpu_is_trap(cpu_code code) {
  return aarch64_is_trap(code);
}

enum cpu_trap cpu_trap_of(const siginfo_t *info) {
  // The end of a step over a system call is a signal from no one.
  if (info->si_code == TRAP_TRACE || (info->si_code == SI_USER && !info->si_pid))
    return CPU_TRAP_STEP;
  return info->si_code == TRAP_BRKPT    ? CPU_TRAP_BREAKPOINT
         : info->si_code == TRAP_HWBKPT ? CPU_TRAP_WATCH
                                        : CPU_TRAP_NONE;
}

uint64_t cpu_trap_address(const struct cpu_registers *registers) {
  return registers->general.pc;
}

static uint32_t peek_instruction(uint32_t tid, uint64_t address) {
  uint64_t word = 0;
  debug_ptrace(PTRACE_PEEKTEXT, tid, address & ~UINT64_C(7), (uintptr_t)&word);
  return (uint32_t)(word >> (address & 4) * 8);
}

// A 32-bit thread has no pc that we know, and none of our traps.
bool cpu_has_trap_at(uint32_t tid, uint64_t address) {
  return !address || aarch64_is_trap(peek_instruction(tid, address));
}

struct cpu_instruction cpu_next_instruction(const struct cpu_registers *registers UNUSED,
                                            struct cursor code) {
  uint32_t instruction = cursor_u32(&code);
  return (struct cpu_instruction){aarch64_is_system_call(instruction) ? INSTRUCTION_SYSTEM_CALL
                                  : aarch64_is_call(instruction)      ? INSTRUCTION_CALL
                                                                      : INSTRUCTION_PLAIN,
                                  sizeof instruction};
}

struct sequence cpu_sequence_at(uint64_t pc, uint64_t address, struct cursor code) {
  return aarch64_sequence_at(pc, address, code);
}

bool cpu_clone_flags(uint32_t tid, const struct cpu_registers *registers, uint64_t *flags) {
  const struct user_regs_struct *r = &registers->general;
  *flags = r->regs[0];
  return r->regs[CALL_REGISTER] == SYS_clone ||
         (r->regs[CALL_REGISTER] == SYS_clone3 &&
          debug_ptrace(PTRACE_PEEKDATA, tid, r->regs[0], (uintptr_t)flags) == 0);
}

// The start of the kernel's user_hwdebug_state.
struct watch_registers {
  uint32_t info, unused;
  struct {
    uint64_t address;
    uint32_t control, unused;
  } slots[CPU_WATCH_SLOTS];
};

// The kernel reserves a register for each slot that is written, and a CPU may have only two.
int cpu_watches_write(uint32_t tid, const struct cpu_watch watches[CPU_WATCH_SLOTS]) {
  struct watch_registers before = {0}, after = {0};
  int result = set_transfer(PTRACE_GETREGSET, tid, NT_ARM_HW_WATCH, &before, sizeof before);
  size_t count = 0;
  for (size_t slot = 0; slot < CPU_WATCH_SLOTS; slot++) {
    const struct cpu_watch *watch = &watches[slot];
    if (watch->id || (before.slots[slot].control & WATCH_ENABLED))
      count = slot + 1;
    if (!watch->id)
      continue;
    uint32_t bytes = ((1U << watch->size) - 1) << watch->address % WATCH_ALIGNMENT;
    after.slots[slot].address = watch->address & -(uint64_t)WATCH_ALIGNMENT;
    after.slots[slot].control = bytes << WATCH_BYTES_SHIFT | (watch->on_read ? WATCH_LOADS : 0) |
                                WATCH_STORES | WATCH_USER | WATCH_ENABLED;
  }
  if (result >= 0 && count)
    result = set_transfer(PTRACE_SETREGSET, tid, NT_ARM_HW_WATCH, &after,
                          offsetof(struct watch_registers, slots) + count * sizeof *after.slots);
  return MIN(result, 0);
}

// The address is that of the access, which may begin below what is watched; seldom is it above.
// Of two that are as near, one that watches loads has fired whatever the access is.
static uint64_t watch_distance(const struct cpu_watch *watch, uint64_t address) {
  uint64_t bytes = address < watch->address                 ? watch->address - address
                   : address < watch->address + watch->size ? 0
                                                            : (address - watch->address) * 64;
  return 2 * bytes + !watch->on_read;
}

unsigned cpu_watches_take_hits(uint32_t tid UNUSED, const siginfo_t *info,
                               const struct cpu_watch watches[CPU_WATCH_SLOTS]) {
  unsigned hit = 0;
  uint64_t nearest = UINT64_MAX;
  for (unsigned slot = 0; info->si_code == TRAP_HWBKPT && slot < CPU_WATCH_SLOTS; slot++) {
    uint64_t distance = watch_distance(&watches[slot], (uintptr_t)info->si_addr);
    if (watches[slot].id && distance < nearest) {
      nearest = distance;
      hit = 1U << slot;
    }
  }
  return hit;
}
