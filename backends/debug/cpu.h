// What the debugger needs to know about the CPU. One file per architecture implements it.
#pragma once

#include "base/cursor.h"
#include "unwind/arch.h"
#include <sys/user.h>

#if defined(__x86_64__)
enum {
  CPU_TRAP_BYTE = 0xcc,
  CPU_WATCH_SLOTS = 4,
  CPU_INSTRUCTION_BYTES = 15,
};
#else
#error "sonde cannot debug on this architecture"
#endif

struct cpu_registers {
  struct user_regs_struct general;
};

int cpu_registers_read(uint32_t tid, struct cpu_registers *registers);
int cpu_registers_write(uint32_t tid, const struct cpu_registers *registers);
uint64_t cpu_pc(const struct cpu_registers *registers);
uint64_t cpu_sp(const struct cpu_registers *registers);
bool cpu_is_native(const struct cpu_registers *registers);
// By DWARF number, ARCH_RETURN_ADDRESS being the pc. False if there is no such register.
bool cpu_register_set(struct cpu_registers *registers, uint32_t number, uint64_t value);

// The sets other than the general one, which is 0. Reading returns the set's size.
int cpu_set_read(uint32_t tid, uint32_t set, void *out, size_t size);
int cpu_set_write(uint32_t tid, uint32_t set, const void *data, size_t size);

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
  uint8_t length; // of a call
};

// What the thread will do next, given the code at its pc.
struct cpu_instruction cpu_next_instruction(const struct cpu_registers *registers,
                                            struct cursor code);

// Some waits fail with EINTR after any stop. For those with no timeout, changes the registers so
// that the wait goes on, and returns true.
bool cpu_resume_wait(struct cpu_registers *registers);

// The CLONE_ flags of the call that is making a child. False if they cannot be told.
bool cpu_clone_flags(uint32_t tid, const struct cpu_registers *registers, uint64_t *flags);

// Zeroed is unused.
struct cpu_watch {
  uint64_t address;
  uint32_t id;
  uint8_t size;
  bool on_read;
};

int cpu_watches_write(uint32_t tid, const struct cpu_watch watches[CPU_WATCH_SLOTS]);
// A bit for each slot that has fired since the last call.
unsigned cpu_watches_take_hits(uint32_t tid);
