// A linker's messages to the bridge. The session behind it is a stand-in that reads all it is
// given.
#include "base/hash.h"
#include "bridges/llvm/bridge.h"
#include "fuzz/jit/parts.h"
#include <errno.h>

static int outcome(const void *data, size_t size) {
  return hash_bytes(data, size) % 16 == 1 ? -EIO : 0;
}

const char *sonde_jit_error(const struct sonde_jit *jit UNUSED) {
  return "failed";
}

const sonde_JitInfo *jit_info(const struct sonde_jit *jit UNUSED) {
  static const sonde_JitInfo info = {"x86_64-unknown-linux-gnu"};
  return &info;
}

int sonde_jit_load_library(struct sonde_jit *jit UNUSED, const char *name) {
  return outcome(name, strlen(name));
}

int sonde_jit_get_symbol_addresses(struct sonde_jit *jit UNUSED, const char *const *names,
                                   size_t count, uint64_t *addresses) {
  for (size_t i = 0; i < count; i++)
    addresses[i] = strlen(names[i]) % 2;
  return outcome(&count, sizeof count);
}

int sonde_jit_reserve_mem(struct sonde_jit *jit UNUSED, uint64_t allocator, uint64_t size,
                          uint64_t alignment UNUSED, uint64_t *address) {
  *address = allocator << 12;
  return outcome(&size, sizeof size);
}

int sonde_jit_write_mem(struct sonde_jit *jit UNUSED, uint64_t address UNUSED, const void *data,
                        size_t size) {
  return outcome(data, size);
}

int sonde_jit_read_mem(struct sonde_jit *jit UNUSED, uint64_t address, void *out, size_t size) {
  memset(out, 0, size);
  return outcome(&address, sizeof address);
}

int sonde_jit_call_main(struct sonde_jit *jit UNUSED, uint64_t address,
                        const char *const *arguments, int32_t *value) {
  for (; *arguments; arguments++)
    *value = outcome(*arguments, strlen(*arguments));
  return outcome(&address, sizeof address);
}

#define STAND_IN(name, ...)                                                                        \
  int name(struct sonde_jit *jit UNUSED, __VA_ARGS__) {                                            \
    return 0;                                                                                      \
  }
STAND_IN(sonde_jit_create_allocator, uint64_t id UNUSED)
STAND_IN(sonde_jit_destroy_allocator, uint64_t id UNUSED)
STAND_IN(sonde_jit_set_protections, uint64_t allocator UNUSED, uint64_t address UNUSED,
         uint64_t size UNUSED, uint32_t protections UNUSED)
STAND_IN(sonde_jit_register_eh_frames, uint64_t address UNUSED, uint64_t size UNUSED)
STAND_IN(sonde_jit_deregister_eh_frames, uint64_t address UNUSED, uint64_t size UNUSED)
STAND_IN(sonde_jit_call_int_void, uint64_t address UNUSED, int32_t *value UNUSED)

void run_linker(const uint8_t *data, size_t size) {
  struct bridge bridge = {.version = size % 2 ? 14 : 19};
  AUTO_BUFFER struct buffer input = {0};
  buffer_append(&input, data, size);
  struct epc_message message;
  for (ssize_t used; (used = epc_message_parse(&input, &message)) > 0;
       buffer_consume(&input, (size_t)used)) {
    AUTO_BUFFER struct buffer reply = {0};
    bridge_call(&bridge, message.tag, message.body, &reply);
  }
  table_free(&bridge.allocators);
  buffer_free(&bridge.segments);
}
