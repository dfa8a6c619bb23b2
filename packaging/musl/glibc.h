// What the agent uses of glibc, and musl lacks. The packaged static agent is built with musl, as
// glibc's share of a static program is over 800 KiB. The compiler reads this before each source.
#pragma once

#include <dirent.h>
#include <errno.h>
#include <linux/mount.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/types.h>
#include <unistd.h>

#ifndef __GLIBC__

typedef int __rlimit_resource_t;

#define W_STOPCODE(signal) ((signal) << 8 | 0x7f)

#define TEMP_FAILURE_RETRY(call)                                                                   \
  ({                                                                                               \
    long retried_;                                                                                 \
    do                                                                                             \
      retried_ = (call);                                                                           \
    while (retried_ == -1 && errno == EINTR);                                                      \
    retried_;                                                                                      \
  })

// musl declares these with other types.
#undef getdents64
#define getdents64(fd, bytes, size) syscall(SYS_getdents64, fd, bytes, (size_t)(size))
#define ioctl(fd, request, ...) ioctl(fd, (int)(request), ##__VA_ARGS__)

// musl's is 128.
#undef SOMAXCONN
#define SOMAXCONN 4096

// musl's macro evaluates its arguments twice.
static inline dev_t device_make(unsigned major, unsigned minor) {
  return makedev(major, minor);
}
#undef makedev
#define makedev device_make

static inline int close_range(unsigned first, unsigned last, int flags) {
  return (int)syscall(SYS_close_range, first, last, flags);
}

static inline int tgkill(pid_t pid, pid_t tid, int signal) {
  return (int)syscall(SYS_tgkill, pid, tid, signal);
}

static inline int fsopen(const char *name, unsigned flags) {
  return (int)syscall(SYS_fsopen, name, flags);
}

static inline int fsconfig(int fd, unsigned command, const char *key, const void *value, int aux) {
  return (int)syscall(SYS_fsconfig, fd, command, key, value, aux);
}

static inline int fsmount(int fd, unsigned flags, unsigned attributes) {
  return (int)syscall(SYS_fsmount, fd, flags, attributes);
}

// musl's allocator gives pages back as they become free.
static inline int malloc_trim(size_t pad) {
  (void)pad;
  return 0;
}

const char *sigabbrev_np(int sig);
const char *sigdescr_np(int sig);
const char *strerrordesc_np(int err);

#endif
