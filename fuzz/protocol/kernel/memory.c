// The heap and mappings, with an owner for each block.
#include "fuzz/protocol/kernel/kernel.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum {
  MACHINE_BYTES = 512 * MIB
};

struct block {
  void *address, *allocation;
  size_t size;
  const struct task *owner;
};

static struct bytes blocks;
static size_t bytes_in_use;

__attribute__((weak)) void __asan_describe_address(void *address);

void *zeroed(size_t size) {
  void *memory = calloc(1, size);
  REQUIRE(memory, "the harness ran out of memory");
  return memory;
}

void bytes_resize(struct bytes *bytes, size_t size) {
  if (size >= bytes->capacity) {
    bytes->capacity = 2 * size + 64;
    uint8_t *data = realloc(bytes->data, bytes->capacity);
    REQUIRE(data, "the harness ran out of memory");
    bytes->data = data;
  }
  if (size > bytes->size)
    memset(bytes->data + bytes->size, 0, size - bytes->size);
  bytes->data[size] = 0;
  bytes->size = size;
}

void bytes_append(struct bytes *bytes, const void *data, size_t size) {
  bytes_resize(bytes, bytes->size + size);
  if (size)
    memcpy(bytes->data + bytes->size - size, data, size);
}

void bytes_printf(struct bytes *bytes, const char *format, ...) {
  char text[KIB];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  bytes_append(bytes, text, strlen(text));
}

void bytes_free(struct bytes *bytes) {
  free(bytes->data);
  *bytes = (struct bytes){0};
}

static struct block *blocks_begin(void) {
  return (struct block *)(void *)blocks.data;
}

static size_t block_count(void) {
  return blocks.size / sizeof(struct block);
}

static bool allocation_fails(size_t size) {
  errno = size > MACHINE_BYTES - bytes_in_use ? ENOMEM : errno;
  bool fails = size > MACHINE_BYTES - bytes_in_use || fault_strikes(&kernel.allocation_fault);
  kernel.may_leave_traces |= fails && kernel.current != kernel.agent;
  return fails;
}

static void *block_add(void *address, void *allocation, size_t size) {
  bytes_append(&blocks, &(struct block){address, allocation, size, kernel.current},
               sizeof(struct block));
  bytes_in_use += size;
  return address;
}

static struct block *block_find(void *address) {
  for (size_t i = block_count(); i--;)
    if (blocks_begin()[i].address == address)
      return &blocks_begin()[i];
  if (__asan_describe_address)
    __asan_describe_address(address);
  finding("memory was freed twice, or was never allocated");
}

static void block_free(struct block *block) {
  free(block->allocation);
  bytes_in_use -= block->size;
  *block = blocks_begin()[block_count() - 1];
  blocks.size -= sizeof *block;
}

void memory_release(const struct task *owner) {
  for (size_t i = block_count(); i--;)
    if (blocks_begin()[i].owner == owner)
      block_free(&blocks_begin()[i]);
}

void memory_require_none(void) {
  if (block_count() && __asan_describe_address)
    __asan_describe_address(blocks_begin()->address);
  REQUIRE(!block_count(), "%zu blocks of memory are left, %zu bytes in all", block_count(),
          bytes_in_use);
}

STAND_IN(void *, malloc, size_t size) {
  void *memory = allocation_fails(size) ? NULL : malloc(size);
  return memory ? block_add(memory, memory, size) : NULL;
}

STAND_IN(void *, calloc, size_t count, size_t each) {
  size_t size;
  if (__builtin_mul_overflow(count, each, &size))
    size = SIZE_MAX;
  void *memory = allocation_fails(size) ? NULL : zeroed(size);
  return memory ? block_add(memory, memory, size) : NULL;
}

STAND_IN(void, free, void *memory) {
  if (memory)
    block_free(block_find(memory));
}

STAND_IN(void *, realloc, void *old, size_t size) {
  void *memory = fake_malloc(size);
  if (memory && old) {
    struct block *block = block_find(old);
    memcpy(memory, old, MIN(size, block->size));
    block_free(block);
  }
  return memory;
}

STAND_IN(void *, reallocarray, void *old, size_t count, size_t each) {
  size_t size;
  return fake_realloc(old, __builtin_mul_overflow(count, each, &size) ? SIZE_MAX : size);
}

STAND_IN(char *, strndup, const char *text, size_t most) {
  size_t length = strnlen(text, most);
  char *copy = fake_calloc(1, length + 1);
  return copy ? memcpy(copy, text, length) : NULL;
}

STAND_IN(char *, strdup, const char *text) {
  return fake_strndup(text, strlen(text));
}

STAND_IN(void *, mmap64, void *hint UNUSED, size_t size, int protection UNUSED, int flags, int fd,
         off64_t offset) {
  struct file *file = flags & MAP_ANONYMOUS ? NULL : fd_file(fd);
  if ((!file && !(flags & MAP_ANONYMOUS)) || (!size && refuse(EINVAL)) || allocation_fails(size))
    return MAP_FAILED;
  uint8_t *allocation = zeroed(size + PAGE_BYTES);
  uint8_t *memory = allocation + -(uintptr_t)allocation % PAGE_BYTES;
  if (file && file->event)
    event_map(file->event, memory, size);
  else if (file && file->node && (size_t)offset < file->node->content.size)
    memcpy(memory, file->node->content.data + offset,
           MIN(size, file->node->content.size - (size_t)offset));
  return block_add(memory, allocation, size);
}

STAND_IN(int, munmap, void *memory, size_t size) {
  struct block *block = block_find(memory);
  REQUIRE(block->size == size, "%zu bytes were mapped and %zu unmapped", block->size, size);
  events_unmap(memory);
  block_free(block);
  return 0;
}
