// What a test asks before it uses something that qemu-user lacks.
#pragma once

#include <criterion/criterion.h>
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline void require_agent(void) {
  if (syscall(SYS_perf_event_open, NULL, 0, 0, -1, 0) < 0 && errno == ENOSYS)
    cr_skip_test("the agent needs perf events and seccomp, which qemu-user lacks");
}
