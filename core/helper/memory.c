#include "helper/memory.h"

#include <errno.h>
#include <sys/uio.h>

struct memory_request {
  uint64_t tid;
  struct memory_range ranges[MEMORY_MAX_RANGES];
};

ssize_t memory_read_blocking(uint32_t tid, uint64_t address, void *out, size_t size) {
  struct iovec ours = {out, size}, theirs = {(void *)(uintptr_t)address, size};
  ssize_t got = process_vm_readv((pid_t)tid, &ours, 1, &theirs, 1, 0);
  return got >= 0 ? got : errno == EFAULT ? 0 : -errno;
}

static int memory_serve(struct helper_data *request, struct helper_data *answer) {
  struct cursor asked = cursor_make(request->bytes.data, request->bytes.size);
  uint32_t tid = (uint32_t)cursor_u64(&asked);
  while (cursor_left(&asked)) {
    uint64_t address = cursor_u64(&asked), size = cursor_u64(&asked);
    uint8_t *room = buffer_reserve(&answer->bytes, sizeof(uint32_t) + size);
    ssize_t got =
        room ? memory_read_blocking(tid, address, room + sizeof(uint32_t), size) : -ENOMEM;
    if (got < 0)
      return (int)got;
    memcpy(room, &(uint32_t){(uint32_t)got}, sizeof(uint32_t));
    answer->bytes.size += sizeof(uint32_t) + (size_t)got;
  }
  return 0;
}

int memory_read_start(struct helper_call *call, uint32_t pid, uint32_t tid,
                      const struct memory_range *ranges, size_t count, helper_handler *handler) {
  if (count > MEMORY_MAX_RANGES)
    return -E2BIG;
  struct memory_request asked;
  asked.tid = tid;
  uint64_t room = LIMIT_MEMORY_BATCH_BYTES;
  for (size_t i = 0; i < count; i++) {
    if (ranges[i].size > room)
      return -E2BIG;
    room -= ranges[i].size;
    asked.ranges[i] = ranges[i];
  }
  struct helper_request request = {memory_serve, &asked, sizeof asked.tid + count * sizeof *ranges,
                                   helper_key(HELPER_KEY_PROCESS, pid)};
  return helper_call_start(call, &request, handler);
}

struct cursor memory_answer_next(struct cursor *answer) {
  uint32_t size = cursor_u32(answer);
  const uint8_t *bytes = cursor_take(answer, size);
  return cursor_make(bytes, bytes ? size : 0);
}
