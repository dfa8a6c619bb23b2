#include "stacks/stack_copy.h"

#include <errno.h>
#include <sys/uio.h>

// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes to it
int stack_copy(uint32_t tid, uint8_t *bytes, struct raw_sample *sample) {
  uintptr_t sp = arch_stack_pointer(&sample->user.registers);
  struct iovec ours = {bytes, LIMIT_STACK_COPY_BYTES}, theirs = {(void *)sp, ours.iov_len};
  ssize_t copied = process_vm_readv((pid_t)tid, &ours, 1, &theirs, 1, 0);
  sample->user.stack = bytes;
  sample->user.stack_size = (size_t)MAX(copied, 0);
  sample->stack_is_full = sample->user.stack_size == LIMIT_STACK_COPY_BYTES;
  return copied < 0 && errno != EFAULT ? -errno : 0;
}
