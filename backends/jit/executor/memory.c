#include "backends/jit/executor/memory.h"

#include "backends/jit/executor/arch.h"
#include "backends/jit/executor/frames.h"
#include "backends/jit/executor/image.h"
#include "backends/jit/executor/names.h"
#include "backends/jit/executor/server.h"
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>

// Limit: allocators, and likewise owners of stubs. Past it: refused.
#define LIMIT_JIT_OWNERS 16000U
// Limit: reserved blocks. Past it: refused.
#define LIMIT_JIT_BLOCKS 16000U
// Limit: a block's alignment. Past it: refused.
#define LIMIT_JIT_ALIGNMENT_BYTES (64 * MIB)

_Static_assert(sonde_JitProtection_JIT_READ == PROT_READ &&
                   sonde_JitProtection_JIT_WRITE == PROT_WRITE &&
                   sonde_JitProtection_JIT_EXECUTE == PROT_EXEC,
               "schema");

static struct owners allocators = {"allocator"};
static uint64_t reserved_bytes;

// Returns 0 on failure.
static uint64_t map_aligned(uint64_t size, uint64_t alignment) {
  uint64_t slack = alignment - server_info.page_size;
  char *mapped =
      mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED)
    return 0;
  uint64_t before = align_up((uint64_t)mapped, alignment) - (uint64_t)mapped;
  if (before)
    munmap(mapped, before);
  if (slack > before)
    munmap(mapped + before + size, slack - before);
  return (uint64_t)mapped + before;
}

int block_new(const void *owner, uint64_t size, uint64_t alignment, struct block **made,
              struct error *error) {
  uint64_t page = server_info.page_size, limit = server_info.limits.memory_bytes;
  size_t count;
  memory_blocks(&count);
  if (count >= LIMIT_JIT_BLOCKS)
    return ERROR(error, -ENOSPC, "a JIT session can have at most %u blocks", LIMIT_JIT_BLOCKS);
  if (size > limit - reserved_bytes)
    return ERROR(error, -ENOSPC,
                 "%" PRIu64 " more bytes would pass the memory limit of %" PRIu64
                 " MiB (the agent's SONDE_JIT_MEMORY_MIB)",
                 size, limit / MIB);
  uint64_t mapped_size = align_up(size, page);
  struct block *block = malloc(sizeof *block + mapped_size / page);
  uint64_t start =
      block && blocks_reserve() == 0 ? map_aligned(mapped_size, MAX(alignment, page)) : 0;
  if (!start) {
    free(block);
    return ERROR(error, -ENOMEM, "the executor has no memory left for %" PRIu64 " bytes", size);
  }
  *block = (struct block){start, size, mapped_size, owner};
  memset(block->protections, PROT_READ | PROT_WRITE, mapped_size / page);
  blocks_add(block);
  reserved_bytes += mapped_size;
  *made = block;
  return 0;
}

void block_free(struct block *block) {
  frames_forget(block);
  names_forget(block);
  image_release(block);
  blocks_remove(block);
  munmap((void *)block->start, block->mapped_size);
  reserved_bytes -= block->mapped_size;
  free(block);
}

int block_protect(struct block *block, uint64_t offset, uint64_t size, int protections,
                  struct error *error) {
  char *start = (char *)block->start + offset;
  if (protections)
    protections |= PROT_READ;
  if (mprotect(start, size, protections) < 0)
    return ERROR(error, -errno, "cannot protect the pages at %p: %m", (void *)start);
  memset(block->protections + offset / server_info.page_size, protections,
         size / server_info.page_size);
  if (protections & PROT_EXEC) {
    arch_flush_code(start, size);
    image_mark_stale(block);
    image_publish();
  }
  return 0;
}

int owners_create(struct owners *owners, uint64_t id, struct error *error) {
  if (table_get(&owners->by_id, id))
    return ERROR(error, -EEXIST, "%s %" PRIu64 " already exists", owners->noun, id);
  if (owners->by_id.count >= LIMIT_JIT_OWNERS)
    return ERROR(error, -ENOSPC, "a JIT session can have at most %u %ss", LIMIT_JIT_OWNERS,
                 owners->noun);
  void *owner = malloc(1); // only its identity matters
  if (owner && table_put(&owners->by_id, id, owner) == 0)
    return 0;
  free(owner);
  return ERROR(error, -ENOMEM, "the executor has no memory left");
}

int owners_find(const struct owners *owners, uint64_t id, const void **owner, struct error *error) {
  *owner = table_get(&owners->by_id, id);
  return *owner ? 0 : ERROR(error, -ENOENT, "there is no %s %" PRIu64, owners->noun, id);
}

int owners_destroy(struct owners *owners, uint64_t id, struct error *error) {
  const void *owner;
  if (owners_find(owners, id, &owner, error) < 0)
    return -ENOENT;
  size_t count;
  struct block *const *blocks = memory_blocks(&count);
  for (size_t i = count; i--;)
    if (blocks[i]->owner == owner)
      block_free(blocks[i]);
  free(table_remove(&owners->by_id, id));
  return 0;
}

int serve_create_allocator(const void *message, union jit_reply *reply UNUSED,
                           struct error *error) {
  return owners_create(&allocators, ((const sonde_JitId *)message)->id, error);
}

int serve_destroy_allocator(const void *message, union jit_reply *reply UNUSED,
                            struct error *error) {
  return owners_destroy(&allocators, ((const sonde_JitId *)message)->id, error);
}

int serve_reserve_mem(const void *message, union jit_reply *reply, struct error *error) {
  const sonde_JitReserve *request = message;
  const void *owner;
  if (owners_find(&allocators, request->allocator, &owner, error) < 0)
    return -ENOENT;
  if (!request->size)
    return ERROR(error, -EINVAL, "a block needs a size above 0");
  if ((request->alignment & (request->alignment - 1)) ||
      request->alignment > LIMIT_JIT_ALIGNMENT_BYTES)
    return ERROR(error, -EINVAL, "the alignment %" PRIu64 " is not a power of two up to %u",
                 request->alignment, LIMIT_JIT_ALIGNMENT_BYTES);
  struct block *block;
  int result = block_new(owner, request->size, request->alignment, &block, error);
  if (result == 0)
    reply->address.address = block->start;
  return result;
}

int serve_set_protections(const void *message, union jit_reply *reply UNUSED, struct error *error) {
  const sonde_JitProtect *request = message;
  const void *owner;
  if (owners_find(&allocators, request->allocator, &owner, error) < 0)
    return -ENOENT;
  struct block *block = memory_find(request->address);
  if (!block || block->owner != owner || (!request->size && request->address != block->start))
    return ERROR(error, -ENOENT, "allocator %" PRIu64 " has no block at 0x%" PRIx64,
                 request->allocator, request->address);
  uint64_t offset = request->address - block->start, page = server_info.page_size;
  if (offset % page || request->size > block->mapped_size - offset)
    return ERROR(error, -ERANGE,
                 "a part of a block must start on a page, and end inside the block");
  if (request->protections & ~(unsigned)(PROT_READ | PROT_WRITE | PROT_EXEC))
    return ERROR(error, -EINVAL, "%u is not a sum of protections", request->protections);
  if ((request->protections & PROT_WRITE) && (request->protections & PROT_EXEC))
    return ERROR(error, -EINVAL, "memory is never writable and executable at once");
  return block_protect(block, offset, align_up(request->size ?: block->size, page),
                       (int)request->protections, error);
}

int serve_read_mem(const void *message, union jit_reply *reply UNUSED, struct error *error) {
  const sonde_JitRange *range = message;
  return memory_check(range->address, range->size, PROT_READ, error);
}

int serve_write_mem(const void *message, union jit_reply *reply UNUSED, struct error *error) {
  const sonde_JitRange *range = message;
  return memory_check(range->address, range->size, PROT_WRITE, error);
}

int serve_write_ptr(const void *message, union jit_reply *reply UNUSED, struct error *error) {
  const sonde_JitPointer *request = message;
  int result = memory_check(request->address, sizeof request->value, PROT_WRITE, error);
  if (result < 0)
    return result;
  // Another thread may be jumping through it.
  if (request->address % sizeof request->value == 0)
    __atomic_store_n((uint64_t *)request->address, request->value, __ATOMIC_RELEASE);
  else
    memcpy((void *)request->address, &request->value, sizeof request->value);
  return 0;
}
