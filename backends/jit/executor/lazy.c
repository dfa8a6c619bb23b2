// Stubs, trampolines and the resolver: the parts that lazy compilation is built from.
#include "backends/jit/executor/arch.h"
#include "backends/jit/executor/calls.h"
#include "backends/jit/executor/frames.h"
#include "backends/jit/executor/memory.h"
#include "backends/jit/executor/names.h"
#include "backends/jit/executor/server.h"
#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>

// Limit: stubs in one request. Past it: refused.
#define LIMIT_JIT_STUBS (1U << 20)

// The EH frames of code that never has a frame of its own. They end each block's code pages.
struct leaf_frames {
  uint32_t cie_length, cie_id;
  uint8_t version, augmentation, rules[14];
  uint32_t fde_length, cie_distance;
  uint64_t start, size;
  uint64_t terminator;
};

static struct owners stubs_owners = {"stubs owner"};
static uint64_t resolver;

// Describes and names the code, and makes it executable. Frees the block if it cannot.
static int code_finish(struct block *block, uint64_t pages_size, const char *name,
                       struct error *error) {
  uint64_t size = pages_size - sizeof(struct leaf_frames);
  struct leaf_frames *frames = (struct leaf_frames *)(block->start + size);
  *frames = (struct leaf_frames){.cie_length = offsetof(struct leaf_frames, fde_length) - 4,
                                 .version = 1,
                                 .fde_length = offsetof(struct leaf_frames, terminator) -
                                               offsetof(struct leaf_frames, cie_distance),
                                 .cie_distance = offsetof(struct leaf_frames, cie_distance),
                                 .start = block->start,
                                 .size = size};
  memcpy(frames->rules, arch_entry_rules, sizeof arch_entry_rules);
  int result = frames_register((uint64_t)frames, sizeof *frames, error);
  if (result == 0 && names_add(block, block->start, size, name) < 0)
    result = ERROR(error, -ENOMEM, "the executor has no memory left for names");
  if (result == 0)
    result = block_protect(block, 0, pages_size, PROT_EXEC, error);
  if (result < 0)
    block_free(block);
  return result;
}

int serve_create_stubs_owner(const void *message, union jit_reply *reply UNUSED,
                             struct error *error) {
  return owners_create(&stubs_owners, ((const sonde_JitId *)message)->id, error);
}

int serve_destroy_stubs_owner(const void *message, union jit_reply *reply UNUSED,
                              struct error *error) {
  return owners_destroy(&stubs_owners, ((const sonde_JitId *)message)->id, error);
}

int serve_emit_indirect_stubs(const void *message, union jit_reply *reply, struct error *error) {
  const sonde_JitStubsRequest *request = message;
  const void *owner;
  if (owners_find(&stubs_owners, request->owner, &owner, error) < 0)
    return -ENOENT;
  if (!request->count || request->count > LIMIT_JIT_STUBS)
    return ERROR(error, -EINVAL, "ask for 1 to %u stubs at a time", LIMIT_JIT_STUBS);
  uint64_t code_size = align_up(request->count * arch_stub_bytes + sizeof(struct leaf_frames),
                                server_info.page_size);
  uint64_t count = (code_size - sizeof(struct leaf_frames)) / arch_stub_bytes;
  struct block *block;
  int result = block_new(owner, code_size + count * sizeof(uint64_t), 0, &block, error);
  if (result < 0)
    return result;
  reply->stubs = (sonde_JitStubs){block->start, block->start + code_size, (uint32_t)count};
  for (uint64_t i = 0; i < count; i++)
    arch_write_stub((uint8_t *)block->start + i * arch_stub_bytes,
                    (const uint64_t *)reply->stubs.pointer_base + i);
  return code_finish(block, code_size, "[jit stub]", error);
}

static uint64_t resolve(uint64_t trampoline) {
  int caller_errno = errno;
  uint64_t address;
  struct error error;
  int result = server_compile(trampoline, &address, &error);
  if (result < 0) {
    error_format(&error, "the compile for the trampoline at 0x%" PRIx64 " failed: %s", trampoline,
                 error.message);
    calls_abandon(result, &error);
  }
  errno = caller_errno;
  return address;
}

int serve_emit_resolver_block(const void *message UNUSED, union jit_reply *reply UNUSED,
                              struct error *error) {
  if (resolver)
    return 0;
  struct block *block;
  int result = block_new(NULL, server_info.page_size, 0, &block, error);
  if (result < 0)
    return result;
  arch_write_jump((uint8_t *)block->start, arch_resolver(resolve));
  result = code_finish(block, block->size, "[jit resolver]", error);
  if (result == 0)
    resolver = block->start;
  return result;
}

int serve_emit_trampoline_block(const void *message UNUSED, union jit_reply *reply,
                                struct error *error) {
  if (!resolver)
    return ERROR(error, -EINVAL, "trampolines need a resolver; call EmitResolverBlock first");
  struct block *block;
  int result = block_new(NULL, server_info.page_size, 0, &block, error);
  if (result < 0)
    return result;
  uint64_t count =
      (block->size - sizeof(struct leaf_frames) - ARCH_JUMP_MAX_BYTES) / arch_trampoline_bytes;
  uint8_t *code = (uint8_t *)block->start, *jump = code + count * arch_trampoline_bytes;
  for (uint64_t i = 0; i < count; i++)
    arch_write_trampoline(code + i * arch_trampoline_bytes, jump);
  arch_write_jump(jump, resolver);
  reply->trampolines = (sonde_JitTrampolines){block->start, (uint32_t)count};
  return code_finish(block, block->size, "[jit trampoline]", error);
}
