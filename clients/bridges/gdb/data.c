// The packets for registers and memory.
#include "bridges/gdb/state.h"

#include <errno.h>

void gdb_forget_data(struct bridge *bridge) {
  for (size_t i = 0; i < CACHED_SETS; i++)
    bridge->sets[i].tid = 0;
  for (size_t i = 0; i < CACHE_PAGES; i++)
    bridge->pages[i].is_valid = false;
}

static struct local set_local(const struct bridge *bridge, uint8_t set) {
  return (struct local){sonde_DebugLocalKind_DEBUG_REGISTER_SET, bridge->tid, .number = set};
}

static int set_load(struct bridge *bridge, uint8_t set) {
  if (bridge->sets[set].tid == bridge->tid)
    return 0;
  ssize_t got = debugger_get(bridge->debugger, set_local(bridge, set), bridge->sets[set].bytes,
                             REGISTER_SET_BYTES);
  bridge->sets[set].tid = got < 0 ? 0 : bridge->tid;
  bridge->sets[set].size = (size_t)MAX(got, 0);
  return (int)MIN(got, 0);
}

static int set_store(struct bridge *bridge, uint8_t set) {
  bridge->sets[set].tid = 0;
  return debugger_set(bridge->debugger, set_local(bridge, set), bridge->sets[set].bytes,
                      bridge->sets[set].size);
}

int gdb_put_register(struct bridge *bridge, size_t number) {
  const struct cpu_register *wanted = &bridge->registers.all[number];
  uint8_t value[UINT8_MAX];
  int result = set_load(bridge, wanted->set);
  if (result == 0) {
    register_load(wanted, bridge->sets[wanted->set].bytes, value);
    packet_put_hex(&bridge->reply, value, wanted->size);
  }
  // A thread that is blocked in the kernel has no registers to show.
  for (size_t i = 0; result == -EBUSY && i < wanted->size; i++)
    buffer_append_text(&bridge->reply, "xx");
  return result == -EBUSY ? 0 : result;
}

// gdb asks for the others one by one, when it needs them.
int gdb_read_registers(struct bridge *bridge, struct cursor *body UNUSED) {
  int result = 0;
  for (size_t i = 0; result == 0 && i < bridge->registers.leading_count; i++)
    result = gdb_put_register(bridge, i);
  return result;
}

int gdb_read_register(struct bridge *bridge, struct cursor *body) {
  uint64_t number = packet_number(body);
  return number < bridge->registers.count ? gdb_put_register(bridge, (size_t)number) : -EINVAL;
}

// The registers are all in one set.
static int registers_write(struct bridge *bridge, size_t first, size_t count, struct cursor *body) {
  const struct cpu_register *registers = &bridge->registers.all[first];
  AUTO_BUFFER struct buffer bytes = {0};
  packet_hex(body, &bytes);
  size_t size = 0;
  for (size_t i = 0; i < count; i++)
    size += registers[i].size;
  int result = body->failed || bytes.size != size ? -EINVAL : set_load(bridge, registers->set);
  if (result < 0)
    return result;
  for (size_t i = 0, at = 0; i < count; at += registers[i++].size)
    register_store(&registers[i], bridge->sets[registers->set].bytes, bytes.data + at);
  return set_store(bridge, registers->set);
}

int gdb_write_registers(struct bridge *bridge, struct cursor *body) {
  return registers_write(bridge, 0, bridge->registers.leading_count, body);
}

int gdb_write_register(struct bridge *bridge, struct cursor *body) {
  uint64_t number = packet_number(body);
  packet_expect(body, "=");
  return number < bridge->registers.count ? registers_write(bridge, (size_t)number, 1, body)
                                          : -EINVAL;
}

// Returns how many bytes could be read.
static size_t cache_read(struct bridge *bridge, uint64_t address, uint8_t *out, size_t size) {
  size_t done = 0;
  while (done < size) {
    size_t offset = (address + done) % CACHE_PAGE_BYTES;
    uint64_t start = address + done - offset;
    __typeof__(&bridge->pages[0]) page = &bridge->pages[start / CACHE_PAGE_BYTES % CACHE_PAGES];
    if (!page->is_valid || page->address != start) {
      page->address = start;
      page->is_valid = debugger_read(bridge->debugger, start, page->bytes, CACHE_PAGE_BYTES) == 0;
    }
    if (!page->is_valid)
      break;
    size_t part = MIN(size - done, CACHE_PAGE_BYTES - offset);
    memcpy(out + done, page->bytes + offset, part);
    done += part;
  }
  return done;
}

int gdb_read(struct bridge *bridge, uint64_t address, void *out, size_t size) {
  return cache_read(bridge, address, out, size) == size ? 0 : -EFAULT;
}

int gdb_read_memory(struct bridge *bridge, struct cursor *body) {
  uint8_t bytes[LIMIT_GDB_PACKET_BYTES / 2];
  uint64_t address = packet_number(body);
  packet_expect(body, ",");
  uint64_t size = packet_number(body);
  size_t got = cache_read(bridge, address, bytes, (size_t)MIN(size, sizeof bytes));
  packet_put_hex(&bridge->reply, bytes, got);
  return got ? 0 : -EFAULT;
}

static int memory_write(struct bridge *bridge, struct cursor *body,
                        void (*decode)(struct cursor *body, struct buffer *out)) {
  AUTO_BUFFER struct buffer bytes = {0};
  uint64_t address = packet_number(body);
  packet_expect(body, ",");
  uint64_t size = packet_number(body);
  packet_expect(body, ":");
  decode(body, &bytes);
  if (body->failed || bytes.size != size)
    return -EINVAL;
  gdb_forget_data(bridge);
  return debugger_set(bridge->debugger, (struct local){.address = address}, bytes.data, bytes.size);
}

int gdb_write_memory(struct bridge *bridge, struct cursor *body) {
  return memory_write(bridge, body, packet_hex);
}

int gdb_write_binary(struct bridge *bridge, struct cursor *body) {
  return memory_write(bridge, body, packet_binary);
}
