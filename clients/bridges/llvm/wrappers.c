// The functions that LLVM's own executor offers a linker.
#include "base/log.h"
#include "bridges/llvm/bridge.h"
#include "bridges/llvm/cpu.h"
#include "bridges/llvm/padding.h"
#include <errno.h>
#include <inttypes.h>

// In no process's address space.
#define FIRST_MADE_UP_ADDRESS UINT64_C(0xffff500000000000)

enum {
  PROTECTION_BITS = 7, // as sonde_JitProtection
};

// How a function reports a failure.
enum result_kind {
  RETURNS_VALUE,    // it cannot
  RETURNS_EXPECTED, // true and a value, or false and a sentence
  RETURNS_ERROR,    // false, or true and a sentence
};

struct wrapper {
  const char *name;
  enum result_kind kind;
  int (*run)(struct bridge *bridge, struct cursor *in, struct buffer *out);
  size_t width; // of the integers that it writes
};

static uint64_t wrapper_address(const char *name);
static const struct wrapper *wrapper_at(uint64_t address);

static int from_jit(struct bridge *bridge, int result) {
  return result < 0 ? ERROR(&bridge->error, result, "%s", sonde_jit_error(bridge->jit)) : 0;
}

static int malformed(struct bridge *bridge) {
  return ERROR(&bridge->error, -EPROTO,
               "the linker's call is malformed; is it LLVM %u? SONDE_LLVM sets the version",
               bridge->version);
}

static int out_of_memory(struct bridge *bridge) {
  return ERROR(&bridge->error, -ENOMEM, "out of memory");
}

// A sequence of strings, each followed by `extra` other bytes, as an array that ends with NULL.
// One free releases it. In memory each string is followed by its NUL and then by those bytes.
static const char **texts_read(struct cursor *in, size_t extra, size_t *count) {
  *count = sps_count(in, 8 + extra);
  const char **texts = calloc(1, (*count + 1) * sizeof(char *) + cursor_left(in));
  char *next = texts ? (char *)(texts + *count + 1) : NULL;
  for (size_t i = 0; texts && i < *count && !in->failed; i++) {
    struct cursor text = sps_bytes(in), rest = cursor_slice(in, extra);
    if (memchr(text.at, 0, cursor_left(&text)))
      cursor_fail(in);
    texts[i] = next;
    next = (char *)mempcpy(next, text.at, cursor_left(&text)) + 1;
    next = mempcpy(next, rest.at, cursor_left(&rest));
  }
  return texts;
}

// Every library is loaded into the one global scope, so all handles are alike.
static int dylib_open(struct bridge *bridge, struct cursor *in, struct buffer *out) {
  cursor_u64(in);
  struct cursor path = sps_bytes(in);
  if (in->failed)
    return malformed(bridge);
  AUTO_FREE char *name = strndup((const char *)path.at, cursor_left(&path));
  if (!name)
    return out_of_memory(bridge);
  sps_put_u64(out, FIRST_MADE_UP_ADDRESS);
  return name[0] ? from_jit(bridge, sonde_jit_load_library(bridge->jit, name)) : 0;
}

// LLVM's executor is a C++ program, so objects expect its libraries. A target that lacks them
// still runs plain C.
static void runtime_load(struct bridge *bridge) {
  bridge->has_sought_runtime = true;
  sonde_jit_load_library(bridge->jit, "libm.so.6");
  sonde_jit_load_library(bridge->jit, "libstdc++.so.6");
}

static int symbols_find(struct bridge *bridge, const char **names, size_t count,
                        uint64_t *addresses) {
  int result = sonde_jit_get_symbol_addresses(bridge->jit, names, count, addresses);
  bool lacks_some = false;
  for (size_t i = 0; result == 0 && i < count; i++) {
    addresses[i] = addresses[i]
                       ?: strcmp(names[i], "__dso_handle") == 0 ? bridge->dso_handle
                                                                : wrapper_address(names[i]);
    lacks_some |= !addresses[i];
  }
  if (!lacks_some || bridge->has_sought_runtime)
    return from_jit(bridge, result);
  runtime_load(bridge);
  return symbols_find(bridge, names, count, addresses);
}

static int dylib_lookup(struct bridge *bridge, struct cursor *in, struct buffer *out) {
  cursor_take(in, bridge->version >= 22 ? 8 : 16); // the manager, until then, and the library
  size_t count;
  AUTO_FREE const char **names = texts_read(in, 1, &count);
  AUTO_FREE uint64_t *addresses = calloc(count + 1, sizeof *addresses);
  if (!names || !addresses)
    return out_of_memory(bridge);
  int result = in->failed ? malformed(bridge) : symbols_find(bridge, names, count, addresses);
  sps_put_u64(out, count);
  for (size_t i = 0; result == 0 && i < count; i++) {
    bool is_required = names[i][strlen(names[i]) + 1];
    if (is_required && !addresses[i])
      return ERROR(&bridge->error, -ENOENT, "no loaded library has the symbol '%s'", names[i]);
    if (bridge->version >= 22)
      buffer_append_byte(out, true); // an optional value
    sps_put_u64(out, addresses[i]);
    if (bridge->version >= 19)
      buffer_append(out, (uint8_t[]){0x10, 0}, 2); // flags: exported
  }
  return result;
}

static int memory_reserve(struct bridge *bridge, struct cursor *in, struct buffer *out) {
  cursor_u64(in);
  uint64_t size = cursor_u64(in), id = ++bridge->last_allocator, address = 0;
  if (in->failed)
    return malformed(bridge);
  int result = sonde_jit_create_allocator(bridge->jit, id)
                   ?: sonde_jit_reserve_mem(bridge->jit, id, MAX(size, 1), 0, &address);
  if (result < 0)
    return from_jit(bridge, result);
  sps_put_u64(out, address);
  bridge->unwritten_count++;
  return table_put(&bridge->allocators, address, (void *)id) < 0 ? out_of_memory(bridge) : 0;
}

struct segment {
  uint8_t protections;
  uint64_t address, size;
  struct cursor content;
};

struct finalized_segment {
  uint64_t allocator, address, size; // without the zeros that follow its content
  uint32_t protections;
};

static struct segment segment_read(struct cursor *in) {
  struct segment segment = {.protections = cursor_u8(in) & PROTECTION_BITS};
  segment.address = cursor_u64(in);
  segment.size = cursor_u64(in);
  segment.content = sps_bytes(in);
  if (cursor_left(&segment.content) > segment.size)
    cursor_fail(in);
  return segment;
}

// What the content leaves out is zero, as a new block is.
static int segment_finalize(struct bridge *bridge, uint64_t allocator, struct segment segment) {
  size_t size = cursor_left(&segment.content);
  if (!segment.size)
    return 0;
  int result = sonde_jit_write_mem(bridge->jit, segment.address, segment.content.at, size)
                   ?: sonde_jit_set_protections(bridge->jit, allocator, segment.address,
                                                segment.size, segment.protections);
  buffer_append(&bridge->segments,
                &(struct finalized_segment){allocator, segment.address, size, segment.protections},
                sizeof(struct finalized_segment));
  if (bridge->segments.failed)
    return out_of_memory(bridge);
  if (result == 0 && bridge->segment_written &&
      bridge->segment_written(bridge->context, segment.address, segment.content.at, size,
                              segment.protections & sonde_JitProtection_JIT_EXECUTE) < 0)
    return out_of_memory(bridge);
  return from_jit(bridge, result);
}

static const struct finalized_segment *segment_holding(const struct bridge *bridge,
                                                       uint64_t address, uint64_t size) {
  const struct finalized_segment *segments = (const void *)bridge->segments.data;
  for (size_t i = bridge->segments.size / sizeof *segments; i--;) {
    uint64_t offset = address - segments[i].address;
    if (offset < segments[i].size && size <= segments[i].size - offset)
      return &segments[i];
  }
  return NULL;
}

// The linker takes objects for any CPU, and only their EH frames tell which.
static int frames_check_cpu(struct bridge *bridge, const uint8_t *frames, size_t size) {
  const char *triple = jit_info(bridge->jit)->triple;
  const struct cpu *wanted = cpu_of_triple(triple), *found = cpu_of_frames(frames, size);
  if (!wanted || !found || found == wanted)
    return 0;
  bridge->has_lost_object = true;
  return ERROR(&bridge->error, -ENOEXEC,
               "an object is for %s, and the agent's machine is %s; compile it for %s", found->name,
               wanted->name, triple);
}

static int frames_mend_and_register(struct bridge *bridge, uint64_t address, uint64_t size) {
  struct sonde_jit *jit = bridge->jit;
  const struct finalized_segment *segment = segment_holding(bridge, address, size);
  AUTO_FREE uint8_t *frames = segment ? malloc(size + 1) : NULL;
  if (segment && !frames)
    return out_of_memory(bridge);
  int result = segment ? sonde_jit_read_mem(jit, address, frames, size) : 0;
  if (segment && result == 0 && frames_check_cpu(bridge, frames, size) < 0)
    return -ENOEXEC;
  if (segment && result == 0 && padding_absorb(frames, size))
    result = sonde_jit_set_protections(jit, segment->allocator, segment->address, segment->size,
                                 sonde_JitProtection_JIT_WRITE)
                 ?: sonde_jit_write_mem(jit, address, frames, size)
                 ?: sonde_jit_set_protections(jit, segment->allocator, segment->address, segment->size,
                                        segment->protections);
  return from_jit(bridge, result ?: sonde_jit_register_eh_frames(jit, address, size));
}

static int frames_register(struct bridge *bridge, struct cursor *in, struct buffer *out UNUSED) {
  uint64_t start = cursor_u64(in), end = cursor_u64(in);
  bridge->unregistered_count -= bridge->unregistered_count > 0;
  int result = in->failed || end < start ? malformed(bridge)
                                         : frames_mend_and_register(bridge, start, end - start);
  if (result < 0 && bridge->version < 22) // which ignore this function's result
    log_error("%s%s", result == -ENOEXEC ? "" : "exceptions cannot pass through this code: ",
              bridge->error.message);
  return result;
}

static int frames_deregister(struct bridge *bridge, struct cursor *in, struct buffer *out UNUSED) {
  uint64_t start = cursor_u64(in), end = cursor_u64(in);
  if (in->failed || end < start)
    return malformed(bridge);
  return from_jit(bridge, sonde_jit_deregister_eh_frames(bridge->jit, start, end - start));
}

static int debugger_tell(struct bridge *bridge UNUSED, struct cursor *in UNUSED,
                         struct buffer *out UNUSED) {
  return 0;
}

// Each comes with one that undoes it, which freeing the memory makes needless for these two.
static int action_run(struct bridge *bridge, struct cursor *in) {
  uint64_t function = cursor_u64(in);
  struct cursor arguments = sps_bytes(in);
  cursor_u64(in);
  sps_bytes(in);
  const struct wrapper *wrapper = wrapper_at(function);
  if (in->failed)
    return malformed(bridge);
  if (wrapper && (wrapper->run == frames_register || wrapper->run == debugger_tell))
    return wrapper->run(bridge, &arguments, NULL);
  return function ? ERROR(&bridge->error, -ENOSYS, "sonde does not support --orc-runtime") : 0;
}

// A CIE's id and version, and the first letter of its augmentation.
static bool seems_to_have_frames(struct cursor bytes) {
  return cursor_left(&bytes) && memmem(bytes.at, cursor_left(&bytes), "\0\0\0\0\1z", 6);
}

static int object_finalize(struct bridge *bridge, struct cursor *in, struct buffer *out) {
  cursor_u64(in);
  uint64_t count = sps_count(in, 25), base = UINT64_MAX;
  struct cursor segments = *in;
  bool has_code = false, has_frames = false;
  for (uint64_t i = 0; i < count; i++) {
    struct segment segment = segment_read(in);
    base = MIN(base, segment.address);
    if (segment.protections & sonde_JitProtection_JIT_EXECUTE)
      has_code = true;
    else
      has_frames = has_frames || seems_to_have_frames(segment.content);
  }
  bridge->unregistered_count += has_code && has_frames;
  uint64_t action_count = sps_count(in, 32);
  if (in->failed)
    return malformed(bridge);
  uint64_t allocator = (uint64_t)table_get(&bridge->allocators, base);
  if (count && !allocator)
    return ERROR(&bridge->error, -ENOENT, "nothing is reserved at 0x%" PRIx64, base);
  if (bridge->version >= 22)
    sps_put_u64(out, base);
  int result = 0;
  for (uint64_t i = 0; result == 0 && i < count; i++)
    result = segment_finalize(bridge, allocator, segment_read(&segments));
  for (uint64_t i = 0; result == 0 && i < action_count; i++)
    result = action_run(bridge, in);
  return result;
}

static int memory_finalize(struct bridge *bridge, struct cursor *in, struct buffer *out) {
  int result = object_finalize(bridge, in, out);
  bridge->unwritten_count -= bridge->unwritten_count > 0;
  bridge->has_lost_object |= result < 0;
  return result;
}

static int memory_deallocate(struct bridge *bridge, struct cursor *in, struct buffer *out UNUSED) {
  // The linker is about to hang up, and exit handlers and other threads still need their code.
  if (bridge->has_run_main)
    return 0;
  bridge->has_lost_object = true;
  cursor_u64(in);
  int result = 0;
  for (uint64_t count = sps_count(in, 8); result == 0 && count; count--) {
    uint64_t base = cursor_u64(in), allocator = (uint64_t)table_remove(&bridge->allocators, base);
    result = allocator ? from_jit(bridge, sonde_jit_destroy_allocator(bridge->jit, allocator))
                       : ERROR(&bridge->error, -ENOENT, "nothing is reserved at 0x%" PRIx64, base);
  }
  return in->failed ? malformed(bridge) : result;
}

// A width of 0 stands for buffers.
static int memory_write(struct bridge *bridge, struct cursor *in, size_t width) {
  int result = 0;
  for (uint64_t count = sps_count(in, 9); result == 0 && count; count--) {
    uint64_t address = cursor_u64(in);
    struct cursor bytes = width ? cursor_slice(in, width) : sps_bytes(in);
    if (!in->failed)
      result = sonde_jit_write_mem(bridge->jit, address, bytes.at, cursor_left(&bytes));
  }
  return in->failed ? malformed(bridge) : from_jit(bridge, result);
}

static int buffers_write(struct bridge *bridge, struct cursor *in, struct buffer *out UNUSED) {
  return memory_write(bridge, in, 0);
}

static int run_as_main(struct bridge *bridge, struct cursor *in, struct buffer *out) {
  uint64_t address = cursor_u64(in);
  size_t count;
  AUTO_FREE const char **arguments = texts_read(in, 0, &count);
  if (!arguments || in->failed)
    return arguments ? malformed(bridge) : out_of_memory(bridge);
  // It would run into memory that is gone. The linker says why, before it hangs up.
  if (bridge->has_lost_object) {
    sps_put_u64(out, EXIT_FAILURE);
    return 0;
  }
  if (bridge->stops_at_main) {
    bridge->main_address = address;
    return 0;
  }
  bridge->has_run_main = true;
  int32_t value = 0;
  int result = sonde_jit_call_main(bridge->jit, address, arguments, &value);
  sps_put_u64(out, (uint64_t)value);
  return from_jit(bridge, result);
}

static int run_as_void_function(struct bridge *bridge, struct cursor *in, struct buffer *out) {
  uint64_t address = cursor_u64(in);
  int32_t value = 0;
  int result = in->failed ? malformed(bridge)
                          : from_jit(bridge, sonde_jit_call_int_void(bridge->jit, address, &value));
  buffer_append(out, &value, sizeof value);
  return result;
}

// The linker insists on these names. Those with nothing to run are objects, or ORC runtime's.
static const struct wrapper wrappers[] = {
    {"__llvm_orc_SimpleRemoteEPC_dispatch_ctx"},
    {"__llvm_orc_SimpleRemoteEPC_dispatch_fn"},
    {EPC_DYLIB_MANAGER "Instance"},
    {EPC_DYLIB_MANAGER "open_wrapper", RETURNS_EXPECTED, dylib_open},
    {EPC_DYLIB_MANAGER "lookup_wrapper", RETURNS_EXPECTED, dylib_lookup},
    {EPC_MEMORY_MANAGER "Instance"},
    {EPC_MEMORY_MANAGER "reserve_wrapper", RETURNS_EXPECTED, memory_reserve},
    {EPC_MEMORY_MANAGER "finalize_wrapper", RETURNS_ERROR, memory_finalize},
    {EPC_MEMORY_MANAGER "deallocate_wrapper", RETURNS_ERROR, memory_deallocate},
    {EPC_BOOTSTRAP "mem_write_uint8s_wrapper", .width = 1},
    {EPC_BOOTSTRAP "mem_write_uint16s_wrapper", .width = 2},
    {EPC_BOOTSTRAP "mem_write_uint32s_wrapper", .width = 4},
    {EPC_BOOTSTRAP "mem_write_uint64s_wrapper", .width = 8},
    {EPC_BOOTSTRAP "mem_write_buffers_wrapper", RETURNS_VALUE, buffers_write},
    {EPC_BOOTSTRAP "run_as_main_wrapper", RETURNS_VALUE, run_as_main},
    {EPC_BOOTSTRAP "run_as_void_function_wrapper", RETURNS_VALUE, run_as_void_function},
    {EPC_BOOTSTRAP "run_as_int_function_wrapper"},
    {"llvm_orc_registerEHFrameSectionWrapper", RETURNS_ERROR, frames_register},
    {"llvm_orc_deregisterEHFrameSectionWrapper", RETURNS_ERROR, frames_deregister},
    {"llvm_orc_registerJITLoaderGDBWrapper", RETURNS_ERROR, debugger_tell},
    {"llvm_orc_registerJITLoaderGDBAllocAction", RETURNS_ERROR, debugger_tell},
    // From LLVM 22.
    {EPC_DYLIB_MANAGER "resolve_wrapper", RETURNS_EXPECTED, dylib_lookup},
    {EPC_MEMORY_MANAGER "initialize_wrapper", RETURNS_EXPECTED, memory_finalize},
    {EPC_MEMORY_MANAGER "release_wrapper", RETURNS_ERROR, memory_deallocate},
    {EPC_BOOTSTRAP "mem_write_pointers_wrapper", .width = 8},
    {EPC_BOOTSTRAP "mem_read_uint8s_wrapper"},
    {EPC_BOOTSTRAP "mem_read_uint16s_wrapper"},
    {EPC_BOOTSTRAP "mem_read_uint32s_wrapper"},
    {EPC_BOOTSTRAP "mem_read_uint64s_wrapper"},
    {EPC_BOOTSTRAP "mem_read_buffers_wrapper"},
    {EPC_BOOTSTRAP "mem_read_strings_wrapper"},
    {"llvm_orc_registerEHFrameAllocAction", RETURNS_ERROR, frames_register},
    {"llvm_orc_deregisterEHFrameAllocAction", RETURNS_ERROR, frames_deregister},
};

static uint64_t wrapper_address(const char *name) {
  for (size_t i = 0; i < ARRAY_SIZE(wrappers); i++)
    if (strcmp(wrappers[i].name, name) == 0)
      return FIRST_MADE_UP_ADDRESS + i;
  return 0;
}

static const struct wrapper *wrapper_at(uint64_t address) {
  uint64_t index = address - FIRST_MADE_UP_ADDRESS;
  return index < ARRAY_SIZE(wrappers) ? &wrappers[index] : NULL;
}

bool bridge_is_early(const struct bridge *bridge, uint64_t function) {
  const struct wrapper *wrapper = wrapper_at(function);
  // LLVM 22 reserves room for the debugger's copy of each object, and may never fill it.
  return wrapper && wrapper->run == run_as_main && !bridge->has_lost_object &&
         bridge->version < 22 && (bridge->unwritten_count || bridge->unregistered_count);
}

void bridge_put_setup(const struct bridge *bridge, struct buffer *out) {
  sps_put_text(out, jit_info(bridge->jit)->triple);
  sps_put_u64(out, jit_info(bridge->jit)->page_size);
  if (bridge->version >= 19)
    sps_put_u64(out, 0); // bootstrap values
  sps_put_u64(out, ARRAY_SIZE(wrappers));
  for (size_t i = 0; i < ARRAY_SIZE(wrappers); i++) {
    sps_put_text(out, wrappers[i].name);
    sps_put_u64(out, FIRST_MADE_UP_ADDRESS + i);
  }
}

int bridge_call(struct bridge *bridge, uint64_t function, struct cursor arguments,
                struct buffer *out) {
  const struct wrapper *wrapper = wrapper_at(function);
  if (wrapper && wrapper->width)
    return memory_write(bridge, &arguments, wrapper->width);
  if (!wrapper || !wrapper->run)
    return ERROR(&bridge->error, -ENOSYS, "the linker called %s, which sonde does not support",
                 wrapper ? wrapper->name : "into the ORC runtime");
  if (wrapper->kind != RETURNS_VALUE)
    buffer_append_byte(out, wrapper->kind == RETURNS_EXPECTED);
  int result = wrapper->run(bridge, &arguments, out);
  if (result == 0 || wrapper->kind == RETURNS_VALUE)
    return result;
  buffer_clear(out);
  buffer_append_byte(out, wrapper->kind == RETURNS_ERROR);
  sps_put_text(out, bridge->error.message);
  return 0;
}
