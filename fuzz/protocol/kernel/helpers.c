// Runs the agent's real helper programs, each on a stack of its own and with its own copy of the
// agent's global variables. seal.py gathers those into one section.
#include "fuzz/protocol/kernel/kernel.h"

#include "helper/helper.h"
#include <string.h>
#include <sys/wait.h>

enum {
  FIBERS = 10,
  STACK_BYTES = MIB,
  SAVED_REGISTERS = 6,
};

struct fiber {
  bool is_used, has_exited;
  int exit_code;
  void *stack_pointer;
  bool (*is_ready)(const void *context);
  const void *context;
  uint8_t *globals;
  _Alignas(16) uint8_t stack[STACK_BYTES];
};

struct helper {
  const char *name;
  helper_main *run;
  size_t request_size;
};

extern uint8_t __start_agent_state[], __stop_agent_state[];

__attribute__((weak)) void __sanitizer_start_switch_fiber(void **fake_stack, const void *bottom,
                                                          size_t size);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void *fake_stack, const void **bottom,
                                                           size_t *size);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void *start, size_t size);

static struct helper helpers[16];
static size_t helper_count;
static struct fiber fibers[FIBERS];
static uint8_t *first_globals, *agent_globals;
static struct {
  void *stack_pointer;
  const void *bottom;
  size_t size;
} scheduler;

// swapcontext would make a system call, and sanitizers do not follow it well.
void stack_switch(void **from, void *to);
__asm__(".pushsection .text\n"
        ".globl stack_switch\n"
        "stack_switch:\n"
        "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "  mov %rsp, (%rdi)\n"
        "  mov %rsi, %rsp\n"
        "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "  ret\n"
        ".popsection");

static size_t globals_size(void) {
  return (size_t)(__stop_agent_state - __start_agent_state);
}

// Not memcpy, which would object to the red zones between the variables.
static void globals_copy(void *to, const void *from) {
  size_t size = globals_size();
  __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
}

void agent_state_reset(void) {
  if (!first_globals) {
    first_globals = zeroed(globals_size());
    agent_globals = zeroed(globals_size());
    for (size_t i = 0; i < FIBERS; i++)
      fibers[i].globals = zeroed(globals_size());
    globals_copy(first_globals, __start_agent_state);
  }
  globals_copy(__start_agent_state, first_globals);
}

// Each helper's constructor calls this.
SPY(void, helper_enter, const char *name, helper_main *run, size_t request_size,
    char **argv UNUSED) {
  REQUIRE(helper_count < ARRAY_SIZE(helpers), "there are too many kinds of helper");
  helpers[helper_count++] = (struct helper){name, run, request_size};
}

static void fiber_leave(struct fiber *fiber) {
  void *fake_stack = NULL;
  if (__sanitizer_start_switch_fiber)
    __sanitizer_start_switch_fiber(fiber->has_exited ? NULL : &fake_stack, scheduler.bottom,
                                   scheduler.size);
  stack_switch(&fiber->stack_pointer, scheduler.stack_pointer);
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(fake_stack, &scheduler.bottom, &scheduler.size);
}

static void fiber_main(void) {
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(NULL, &scheduler.bottom, &scheduler.size);
  char program[] = "/proc/self/exe", *argv[] = {program, kernel.current->name, NULL};
  for (size_t i = 0; i < helper_count; i++)
    __real_helper_enter(helpers[i].name, helpers[i].run, helpers[i].request_size, argv);
  finding("there is no helper named %s", argv[1]);
}

static struct fiber *fiber_new(void) {
  for (struct fiber *fiber = fibers; fiber < fibers + FIBERS; fiber++) {
    if (fiber->is_used)
      continue;
    if (__asan_unpoison_memory_region)
      __asan_unpoison_memory_region(fiber->stack, sizeof fiber->stack);
    uintptr_t frame[SAVED_REGISTERS + 2] = {[SAVED_REGISTERS] = (uintptr_t)fiber_main};
    fiber->stack_pointer = memcpy(fiber->stack + STACK_BYTES - sizeof frame, frame, sizeof frame);
    fiber->is_used = true;
    fiber->has_exited = false;
    fiber->is_ready = NULL;
    globals_copy(fiber->globals, first_globals);
    return fiber;
  }
  return NULL;
}

void helper_run(struct task *process) {
  if (!process->fiber)
    process->fiber = fiber_new();
  struct fiber *fiber = process->fiber;
  if (!fiber) {
    process_end(process, SIGKILL);
    return;
  }
  if (fiber->is_ready && !fiber->is_ready(fiber->context))
    return;
  globals_copy(agent_globals, __start_agent_state);
  globals_copy(__start_agent_state, fiber->globals);
  kernel.current = process;
  void *fake_stack = NULL;
  if (__sanitizer_start_switch_fiber)
    __sanitizer_start_switch_fiber(&fake_stack, fiber->stack, sizeof fiber->stack);
  stack_switch(&scheduler.stack_pointer, fiber->stack_pointer);
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(fake_stack, NULL, NULL);
  kernel.current = kernel.agent;
  globals_copy(fiber->globals, __start_agent_state);
  globals_copy(__start_agent_state, agent_globals);
  if (fiber->has_exited)
    process_end(process, W_EXITCODE(fiber->exit_code, 0));
}

void helper_wait(bool (*is_ready)(const void *context), const void *context) {
  struct fiber *fiber = kernel.current->fiber;
  fiber->is_ready = is_ready;
  fiber->context = context;
  fiber_leave(fiber);
}

void helper_release(struct task *process) {
  if (!process->fiber)
    return;
  memory_release(process);
  process->fiber->is_used = false;
  process->fiber = NULL;
}

STAND_IN(void, _exit, int code) {
  struct fiber *fiber = kernel.current->fiber;
  REQUIRE(fiber, "the agent exited");
  fiber->has_exited = true;
  fiber->exit_code = code;
  fiber_leave(fiber);
  abort();
}
