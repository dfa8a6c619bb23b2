// What the debugger needs to know about the CPU. One file per architecture implements it.
#pragma once

#include "backends/debug/sequence.h"
#include "base/cursor.h"
#include "process/system_call.h"
#include "unwind/arch.h"
#include <signal.h>
#include <sys/user.h>

// cpu_code is as much code as a trap replaces, and is aligned to its size.
#if defined(__x86_64__)
typedef uint8_t cpu_code;
#define CPU_TRAP_CODE 0xccU
enum {
  CPU_WATCH_SLOTS = 4,
  CPU_WATCH_IS_EARLY = false,
  CPU_HAS_SEQUENCES = false,
  CPU_INSTRUCTION_BYTES = 15,
};
#elif defined(__aarch64__)
typedef uint32_t cpu_code;
#define CPU_TRAP_CODE 0xd4200000U
enum {
  CPU_WATCH_SLOTS = 4,
  CPU_WATCH_IS_EARLY = true, // it traps before the access
  CPU_HAS_SEQUENCES = true,
  CPU_INSTRUCTION_BYTES = 4,
};
#endif

struct cpu_registers {
  struct user_regs_struct general;
};

static inline uint64_t cpu_pc(const struct cpu_registers *registers) {
  return registers_pc(&registers->general);
}

static inline uint64_t cpu_sp(const struct cpu_registers *registers) {
  return registers_sp(&registers->general);
}

// By DWARF number, ARCH_PC being the pc. False if there is no such register.
bool cpu_register_set(struct cpu_registers *registers, uint32_t number, uint64_t value);

// The sets other than the general one, which is 0. Reading returns the set's size.
int cpu_set_read(uint32_t tid, uint32_t set, void *out, size_t size);
int cpu_set_write(uint32_t tid, uint32_t set, const void *data, size_t size);

// Whether the thread's process runs the kind of code that our trap is.
bool cpu_can_trap(uint32_t tid);
bool cpu_is_trap(cpu_code code);

enum cpu_trap {
  CPU_TRAP_NONE,
  CPU_TRAP_BREAKPOINT,
  CPU_TRAP_STEP,
  CPU_TRAP_WATCH,
};

// What raised a SIGTRAP.
enum cpu_trap cpu_trap_of(const siginfo_t *info);
// Where the breakpoint instruction is that has just trapped.
uint64_t cpu_trap_address(const struct cpu_registers *registers);
// Whether the code there is a trap of the program's own.
bool cpu_has_trap_at(uint32_t tid, uint64_t address);

struct cpu_instruction {
  enum {
    INSTRUCTION_PLAIN,
    INSTRUCTION_CALL,
    INSTRUCTION_SYSTEM_CALL,
    INSTRUCTION_REPEATED, // a single step may leave the pc where it was
  } kind;
  uint8_t length; // of a call; of a system call only if the pc is at it even once it has begun
};

// What the thread will do next, given the code at its pc.
struct cpu_instruction cpu_next_instruction(const struct cpu_registers *registers,
                                            struct cursor code);

// `code` is what lies at `address`, and has the instructions around `pc`.
struct sequence cpu_sequence_at(uint64_t pc, uint64_t address, struct cursor code);

// The CLONE_ flags of the call that is making a child. False if they cannot be told.
bool cpu_clone_flags(uint32_t tid, const struct cpu_registers *registers, uint64_t *flags);

// Zeroed is unused.
struct cpu_watch {
  uint64_t address;
  uint32_t id;
  uint8_t size;
  bool on_read;
  bool stops_early; // its hit is reported where the CPU traps, even if that is before the access
};

int cpu_watches_write(uint32_t tid, const struct cpu_watch watches[CPU_WATCH_SLOTS]);
// A bit for each slot that has fired in this trap. An early trap names one, and comes again for any
// other once that one is cleared.
unsigned cpu_watches_take_hits(uint32_t tid, const siginfo_t *info,
                               const struct cpu_watch watches[CPU_WATCH_SLOTS]);
