// The process is damaged, and the unwinder is not safe in a signal handler. So each frame is sent
// as it is found, a second fault is fatal, and the agent kills a report that hangs.
#include "backends/jit/executor/crash.h"

#include "backends/jit/executor/arch.h"
#include "backends/jit/executor/names.h"
#include "backends/jit/executor/server.h"
#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unwind.h>

struct report {
  bool is_past_handler;
  size_t frames;
};

static bool (*is_outermost)(uint64_t function);
static char words[256];

static void frame_send(struct report *report, uint64_t address) {
  char name[pb_membersize(sonde_JitFrame, name)] = "";
  const struct block *block = memory_find(address);
  Dl_info found;
  if (block)
    snprintf(name, sizeof name, "%s", names_find(block, address) ?: "");
  else if (!dladdr((const void *)address, &found))
    name[0] = 0;
  else if (found.dli_sname)
    snprintf(name, sizeof name, "%s", found.dli_sname);
  else
    snprintf(name, sizeof name, "%s+0x%" PRIx64, basename(found.dli_fname),
             address - (uint64_t)found.dli_fbase);
  server_send((struct channel_header){CHANNEL_FRAME, .address = address}, name, strlen(name));
  report->frames++;
}

static _Unwind_Reason_Code frame_found(struct _Unwind_Context *frame, void *context) {
  struct report *report = context;
  int was_interrupted;
  uint64_t address = _Unwind_GetIPInfo(frame, &was_interrupted);
  report->is_past_handler |= was_interrupted;
  if (!report->is_past_handler)
    return _URC_NO_REASON;
  if (!address || is_outermost(_Unwind_GetRegionStart(frame))) {
    server_send((struct channel_header){CHANNEL_ROOT}, NULL, 0);
    return _URC_END_OF_STACK;
  }
  if (report->frames == pb_arraysize(sonde_JitEnd, frames))
    return _URC_END_OF_STACK;
  frame_send(report, address - !was_interrupted);
  return _URC_NO_REASON;
}

static void crash_handle(int number, siginfo_t *details, void *context) {
  static bool is_reporting;
  bool had_no_memory = errno == ENOMEM;
  while (__atomic_test_and_set(&is_reporting, __ATOMIC_ACQUIRE))
    pause();
  bool is_fault = details->si_code > 0 && details->si_code != SI_KERNEL &&
                  (number == SIGSEGV || number == SIGBUS);
  if (is_fault)
    snprintf(words, sizeof words, "at address 0x%" PRIx64, (uint64_t)details->si_addr);
  size_t size = strlen(words);
  if (had_no_memory)
    snprintf(words + size, sizeof words - size,
             "%safter an allocation failed; its memory limit is %" PRIu64 " MiB", size ? ", " : "",
             server_info.limits.memory_bytes / MIB);
  server_send((struct channel_header){CHANNEL_DYING, .size = (uint32_t)number}, words,
              strlen(words));

  struct report report = {0};
  if (is_fault && arch_undo_wild_call(context, (uint64_t)details->si_addr))
    frame_send(&report, (uint64_t)details->si_addr);
  _Unwind_Backtrace(frame_found, &report);
  signal(number, SIG_DFL);
  sigset_t own;
  sigemptyset(&own);
  sigaddset(&own, number);
  pthread_sigmask(SIG_UNBLOCK, &own, NULL);
  raise(number);
}

void crash_catch(bool (*ends_stack)(uint64_t function)) {
  is_outermost = ends_stack;
  static const int numbers[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS, SIGXCPU};
  static char stack[128 * KIB]; // for when the main thread's has overflowed
  sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
  struct sigaction action = {.sa_sigaction = crash_handle, .sa_flags = SA_SIGINFO | SA_ONSTACK};
  sigfillset(&action.sa_mask);
  for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
    sigaction(numbers[i], &action, NULL);
}

void crash_abort(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(words, sizeof words, format, arguments);
  va_end(arguments);
  errno = 0;
  abort();
}
