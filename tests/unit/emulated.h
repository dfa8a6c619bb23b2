// What a test asks before it uses something that qemu-user lacks.
#pragma once

#include <criterion/criterion.h>
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline void require_agent(void) {
  if (syscall(SYS_io_uring_setup, 0, NULL) < 0 && errno == ENOSYS)
    cr_skip_test("the agent needs io_uring, which qemu-user lacks");
}
