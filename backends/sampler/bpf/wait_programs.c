#include "backends/sampler/bpf/wait_programs.h"

#include "backends/sampler/perf_system.h"
#include "base/file.h"
#include "base/text.h"
#include "ebpf/system.h"
#include <errno.h>
#include <sched.h>
#include <string.h>

// By the first 16 bytes of a name at most. Each kind has several, as any one may be inlined.
static const struct {
  const char *prefix;
  uint8_t kind;
} rules_by_name[FRAME_RULES] = {
    {"bpf_", FRAME_TRACING},
    {"__bpf_", FRAME_TRACING},
    {"__traceiter_", FRAME_TRACING},
    {"trace_", FRAME_TRACING},
    {"0x", FRAME_TRACING}, // a program whose name the kernel does not give
    {"hrtimer_wakeup", FRAME_TIMER},
    {"__hrtimer_run_qu", FRAME_TIMER},
    {"hrtimer_interrup", FRAME_TIMER},
    {"call_timer_fn", FRAME_TIMER},
    {"run_timer_softir", FRAME_TIMER},
    {"asm_sysvec_", FRAME_INTERRUPT},
    {"__sysvec_", FRAME_INTERRUPT},
    {"asm_common_inter", FRAME_INTERRUPT},
    {"__irq_exit_rcu", FRAME_INTERRUPT},
    {"irq_exit", FRAME_INTERRUPT},
    {"handle_irq_event", FRAME_INTERRUPT},
    {"el1h_64_irq", FRAME_INTERRUPT},
    {"el0t_64_irq", FRAME_INTERRUPT},
    {"__do_softirq", FRAME_SOFT_INTERRUPT},
    {"handle_softirqs", FRAME_SOFT_INTERRUPT},
    {"do_softirq", FRAME_SOFT_INTERRUPT},
    {"process_backlog", FRAME_LOCAL_PACKET},
};

void wait_programs_fill_rules(struct frame_rules *rules) {
  TEXT_COPY(rules->format, "%ps");
  for (size_t i = 0; i < FRAME_RULES; i++) {
    size_t size = strnlen(rules_by_name[i].prefix, sizeof rules->all->prefix);
    memcpy(rules->all[i].prefix, rules_by_name[i].prefix, size);
    memset(rules->all[i].mask, 0xff, size);
    rules->all[i].kind = rules_by_name[i].kind;
  }
}

bool wait_programs_have_tracepoint(void) {
  return bpf_system_has_tracepoint("sched_exit_tp");
}

int wait_programs_attach_kprobe(int program_fd) {
  static const char *const names[] = {"finish_task_switch.isra.0", "finish_task_switch"};
  char type[16];
  if (file_read_text(type, sizeof type, "/sys/bus/event_source/devices/kprobe/type") <= 0)
    return -EOPNOTSUPP;
  int result = -ENOENT;
  for (size_t i = 0; result < 0 && i < ARRAY_SIZE(names); i++) {
    struct perf_event_attr attributes = {(uint32_t)strtoul(type, NULL, 10),
                                         .kprobe_func = (uintptr_t)names[i]};
    AUTO_CLOSE int fd = perf_system_open(&attributes, -1, MAX(sched_getcpu(), 0), 0);
    if ((result = fd < 0 ? fd : bpf_system_attach(fd, program_fd)) == 0)
      result = fd_take(&fd);
  }
  return result;
}
