// Criterion runs each test in a process of its own, so each may confine itself.
#include "base/file.h"
#include "process/confine.h"
#include <criterion/criterion.h>
#include <errno.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

// The kernel's view of a program that was executed after `confine`.
static const char *status_after_exec(int (*confine)(void)) {
  if (geteuid() != 0)
    cr_skip_test("needs root");
  static struct buffer text;
  int ends[2];
  cr_assert_eq(pipe(ends), 0);
  pid_t pid = fork();
  if (pid == 0) {
    if (dup2(ends[1], STDOUT_FILENO) >= 0 && confine() == 0)
      execlp("cat", "cat", "/proc/self/status", NULL);
    _exit(1);
  }
  close(ends[1]);
  int status;
  cr_assert_eq(file_read_all(ends[0], &text, MIB), 0);
  cr_assert_eq(waitpid(pid, &status, 0), pid);
  cr_assert_eq(status, 0);
  return buffer_text(&text);
}

#define ASSERT_HAS(text, part) cr_assert_not_null(strstr(text, part), "no '%s' in %s", part, text)

static int keep_two(void) {
  return confine_capabilities(CONFINE_CAPABILITY(CAP_KILL) | CONFINE_CAPABILITY(CAP_PERFMON));
}

static int become_nobody_with_one(void) {
  return confine_user(CONFINE_NOBODY, CONFINE_NOBODY, CONFINE_CAPABILITY(CAP_PERFMON));
}

static int ask_for_more_than_is_left(void) {
  int result = confine_capabilities(CONFINE_CAPABILITY(CAP_KILL));
  return result < 0 ? result : keep_two();
}

Test(confine, root_does_not_get_its_capabilities_back_by_an_exec) {
  const char *status = status_after_exec(keep_two);
  ASSERT_HAS(status, "CapPrm:\t0000004000000020\n");
  ASSERT_HAS(status, "CapBnd:\t0000004000000020\n");
  ASSERT_HAS(status, "NoNewPrivs:\t1\n");
}

Test(confine, another_user_keeps_the_chosen_capability_across_an_exec) {
  const char *status = status_after_exec(become_nobody_with_one);
  ASSERT_HAS(status, "Uid:\t65534\t65534\t65534\t65534\n");
  ASSERT_HAS(status, "Gid:\t65534\t65534\t65534\t65534\n");
  ASSERT_HAS(status, "CapEff:\t0000004000000000\n");
}

Test(confine, a_capability_that_is_gone_is_left_out) {
  const char *status = status_after_exec(ask_for_more_than_is_left);
  ASSERT_HAS(status, "CapPrm:\t0000000000000020\n");
}

Test(confine, a_limit_is_lowered_and_never_raised) {
  cr_assert_eq(confine_limit(RLIMIT_NOFILE, 100), 0);
  cr_assert_eq(confine_limit(RLIMIT_NOFILE, 200), 0);
  struct rlimit limit;
  cr_assert_eq(getrlimit(RLIMIT_NOFILE, &limit), 0);
  cr_assert(limit.rlim_cur == 100 && limit.rlim_max == 100);
}

Test(confine, listed_calls_are_refused_and_lists_add_up) {
  if (prctl(PR_GET_SECCOMP) < 0)
    cr_skip_test("qemu-user has no seccomp");
  const struct confine_calls *lists[] = {&confine_network_calls, &confine_io_uring_calls};
  for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
    cr_assert_eq(confine_refuse(lists[i]), 0);
  for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
    for (size_t j = 0; j < lists[i]->count; j++)
      cr_assert(syscall(lists[i]->numbers[j], -1, 0, 0, 0, 0, 0) == -1 && errno == EPERM);
  cr_assert_eq(syscall(SYS_getpid), getpid());
}

Test(confine, too_long_a_list_is_an_error) {
  static const int numbers[CONFINE_MAX_CALLS + 1];
  cr_assert_eq(confine_refuse(&(struct confine_calls)CONFINE_CALLS(numbers)), -E2BIG);
}

#ifdef __x86_64__
Test(confine, foreign_abis_are_refused) {
  cr_assert_eq(confine_refuse(&confine_network_calls), 0);
  cr_assert(syscall(SYS_getpid | 0x40000000) == -1 && errno == ENOSYS);
  int result = 20; // i386's getpid
  __asm__ volatile("int $0x80" : "+a"(result) : : "r8", "r9", "r10", "r11", "memory");
  cr_assert_eq(result, -ENOSYS);
}
#endif
