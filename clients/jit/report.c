#include "jit/report.h"

#include "base/log.h"
#include "symbols/demangle.h"
#include <inttypes.h>

static void stack_print(const sonde_JitEnd *end) {
  for (size_t i = 0; i < end->frames_count; i++) {
    AUTO_BUFFER struct buffer name = {0};
    demangle_symbol(&name, end->frames[i].name[0] ? end->frames[i].name : "[jit]", false);
    log_error("  #%-2zu 0x%012" PRIx64 " %s", i, end->frames[i].address, buffer_text(&name));
  }
  if (end->frames_count && !end->stack_is_whole)
    log_error("  [truncated]");
}

int jit_finish(struct sonde_jit *jit, int status) {
  const sonde_JitEnd *end;
  if (jit_terminate_session(jit, &end) < 0) {
    log_error("%s", sonde_jit_error(jit));
    return EXIT_FAILURE;
  }
  if (end->reason == sonde_JitEndReason_JIT_END_EXITED)
    return (int)end->code;
  if (end->reason == sonde_JitEndReason_JIT_END_TERMINATED && !end->signal)
    return status;
  log_error("%s", end->message);
  stack_print(end);
  return end->reason == sonde_JitEndReason_JIT_END_CRASHED ? 128 + (int)(end->signal & 0x7f)
                                                           : EXIT_FAILURE;
}
