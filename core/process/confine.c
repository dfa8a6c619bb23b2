#include "process/confine.h"

#include <errno.h>
#include <grp.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#if defined(__x86_64__)
#define NATIVE_ABI AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define NATIVE_ABI AUDIT_ARCH_AARCH64
#else
#error "name this CPU's system call ABI"
#endif

// x32 shares x86-64's ABI name, and differs by this bit of the number. No native call is as high.
#define FIRST_FOREIGN_CALL 0x40000000U

static const int network_numbers[] = {SYS_socket, SYS_socketpair, SYS_connect, SYS_bind,
                                      SYS_listen, SYS_accept,     SYS_accept4};
static const int io_uring_numbers[] = {SYS_io_uring_setup, SYS_io_uring_enter,
                                       SYS_io_uring_register};
const struct confine_calls confine_network_calls = CONFINE_CALLS(network_numbers);
const struct confine_calls confine_io_uring_calls = CONFINE_CALLS(io_uring_numbers);

int capability_sets_read(struct capability_sets *sets) {
  struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
  struct __user_cap_data_struct halves[2] = {0};
  if (syscall(SYS_capget, &header, halves) < 0)
    return -errno;
  *sets = (struct capability_sets){halves[0].effective | (uint64_t)halves[1].effective << 32,
                                   halves[0].permitted | (uint64_t)halves[1].permitted << 32,
                                   halves[0].inheritable | (uint64_t)halves[1].inheritable << 32};
  return 0;
}

int capability_sets_write(struct capability_sets sets) {
  struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
  struct __user_cap_data_struct halves[2];
  for (unsigned i = 0; i < 2; i++)
    halves[i] = (struct __user_cap_data_struct){(uint32_t)(sets.effective >> 32 * i),
                                                (uint32_t)(sets.permitted >> 32 * i),
                                                (uint32_t)(sets.inheritable >> 32 * i)};
  return syscall(SYS_capset, &header, halves) < 0 ? -errno : 0;
}

int confine_limit(int resource, rlim_t most) {
  struct rlimit limit;
  if (getrlimit((__rlimit_resource_t)resource, &limit) < 0)
    return -errno;
  limit = (struct rlimit){MIN(limit.rlim_cur, most), MIN(limit.rlim_max, most)};
  return setrlimit((__rlimit_resource_t)resource, &limit) < 0 ? -errno : 0;
}

int confine_no_new_privileges(void) {
  return prctl(PR_SET_NO_NEW_PRIVS, 1UL, 0UL, 0UL, 0UL) < 0 ? -errno : 0;
}

// Without CAP_SETPCAP the bounding set stays, and no_new_privs alone keeps an exec from using it.
static int bounding_set_keep(uint64_t keep) {
  for (unsigned long number = 0; number < 64; number++)
    if (!(keep & CONFINE_CAPABILITY(number)) && prctl(PR_CAPBSET_DROP, number, 0UL, 0UL, 0UL) < 0)
      return errno == EINVAL || errno == EPERM ? 0 : -errno;
  return 0;
}

static int process_sets_keep(uint64_t keep) {
  struct capability_sets sets = {0};
  int result = capability_sets_read(&sets);
  if (result < 0)
    return result;
  keep &= sets.permitted;
  for (unsigned long number = 0; number < 64; number++)
    if ((keep & CONFINE_CAPABILITY(number)) && prctl(PR_CAPBSET_READ, number, 0UL, 0UL, 0UL) != 1)
      keep &= ~CONFINE_CAPABILITY(number);
  if ((result = capability_sets_write((struct capability_sets){keep, keep, keep})) < 0)
    return result;
  // For any user but root, only the ambient set survives an exec.
  for (unsigned long number = 0; number < 64; number++)
    if ((keep & CONFINE_CAPABILITY(number)) &&
        prctl(PR_CAP_AMBIENT, (unsigned long)PR_CAP_AMBIENT_RAISE, number, 0UL, 0UL) < 0)
      return -errno;
  return confine_no_new_privileges();
}

int confine_capabilities(uint64_t keep) {
  int result = bounding_set_keep(keep);
  return result < 0 ? result : process_sets_keep(keep);
}

int confine_user(uid_t user, gid_t group, uint64_t keep) {
  int result = bounding_set_keep(keep);
  if (result < 0)
    return result;
  if (setgroups(0, NULL) < 0 || setresgid(group, group, group) < 0 ||
      (keep && prctl(PR_SET_KEEPCAPS, 1UL, 0UL, 0UL, 0UL) < 0) || setresuid(user, user, user) < 0)
    return -errno;
  return process_sets_keep(keep);
}

#define LOAD(field)                                                                                \
  (struct sock_filter) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP(test, value, if_true, if_false)                                                       \
  (struct sock_filter) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, if_true, if_false)
#define ANSWER(action) (struct sock_filter) BPF_STMT(BPF_RET | BPF_K, action)

int confine_refuse(const struct confine_calls *calls) {
  if (calls->count > CONFINE_MAX_CALLS)
    return -E2BIG;
  struct sock_filter program[CONFINE_MAX_CALLS + 7], *next = program;
  *next++ = LOAD(arch);
  *next++ = SKIP(BPF_JEQ, NATIVE_ABI, 0, 2);
  *next++ = LOAD(nr);
  *next++ = SKIP(BPF_JGE, FIRST_FOREIGN_CALL, 0, 1);
  *next++ = ANSWER(SECCOMP_RET_ERRNO | ENOSYS);
  for (size_t i = 0; i < calls->count; i++)
    *next++ = SKIP(BPF_JEQ, (uint32_t)calls->numbers[i], (uint8_t)(calls->count - i), 0);
  *next++ = ANSWER(SECCOMP_RET_ALLOW);
  *next++ = ANSWER(SECCOMP_RET_ERRNO | EPERM);

  int result = confine_no_new_privileges();
  struct sock_fprog filter = {(unsigned short)(next - program), program};
  if (result == 0 && prctl(PR_SET_SECCOMP, (unsigned long)SECCOMP_MODE_FILTER, &filter) < 0)
    result = -errno;
  return result;
}
