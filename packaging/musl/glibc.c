#include "packaging/musl/glibc.h"

#include "base/file.h"
#include "process/procfs.h"
#include "proto/request_limits.h"
#include <signal.h>
#include <string.h>

const char *sigabbrev_np(int sig) {
#define NAME(name) [SIG##name] = #name
  static const char *const names[] = {
      NAME(HUP),  NAME(INT),    NAME(QUIT), NAME(ILL),  NAME(TRAP),   NAME(ABRT), NAME(BUS),
      NAME(FPE),  NAME(KILL),   NAME(USR1), NAME(SEGV), NAME(USR2),   NAME(PIPE), NAME(ALRM),
      NAME(TERM), NAME(STKFLT), NAME(CHLD), NAME(CONT), NAME(STOP),   NAME(TSTP), NAME(TTIN),
      NAME(TTOU), NAME(URG),    NAME(XCPU), NAME(XFSZ), NAME(VTALRM), NAME(PROF), NAME(WINCH),
      NAME(POLL), NAME(PWR),    NAME(SYS)};
  return (size_t)sig < ARRAY_SIZE(names) ? names[sig] : NULL;
}

const char *sigdescr_np(int sig) {
  return sigabbrev_np(sig) ? strsignal(sig) : NULL;
}

const char *strerrordesc_np(int err) {
  return strerror(err);
}

long musl_sysconf(int name) __asm__("__real_sysconf");
long machine_sysconf(int name) __asm__("__wrap_sysconf");

// musl counts only the CPUs that this process may run on, but buffers are made for all of them.
long machine_sysconf(int name) {
  char text[LIMIT_CPUS * sizeof "9999"];
  struct cpu_list list;
  if ((name != _SC_NPROCESSORS_CONF && name != _SC_NPROCESSORS_ONLN) ||
      file_read_text(text, sizeof text, "/sys/devices/system/cpu/%s",
                     name == _SC_NPROCESSORS_CONF ? "possible" : "online") <= 0 ||
      cpu_list_parse(text, &list) < 0)
    return musl_sysconf(name);
  long count = 0;
  for (unsigned cpu = 0; cpu < LIMIT_CPUS; cpu++)
    count += cpu_list_has(&list, cpu);
  return count;
}
