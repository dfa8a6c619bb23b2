// Getting and setting registers, stack slots and memory.
#include "backends/debug/requests.h"

#include "backends/debug/debug_system.h"
#include "backends/debug/frames.h"
#include "unwind/row.h"
#include <errno.h>
#include <inttypes.h>

// Where a request's local is, once its thread and frame have been looked at.
struct place {
  struct invocation *thread;
  uint64_t address;
  struct frame_registers frame;
};

static int place_find(struct debuggee *debuggee, const sonde_DebugLocal *request,
                      struct place *place, struct error *error) {
  place->address = request->address;
  if ((unsigned)request->kind > _sonde_DebugLocalKind_MAX)
    return ERROR(error, -EINVAL, "%d is not a kind of local", request->kind);
  if (request->kind == sonde_DebugLocalKind_DEBUG_MEMORY ||
      request->kind == sonde_DebugLocalKind_DEBUG_AUXILIARY_VECTOR)
    return 0;
  int result = invocation_find_stopped(debuggee, request->tid, &place->thread, error);
  if (result == 0 && request->kind == sonde_DebugLocalKind_DEBUG_SLOT) {
    // A frame's canonical address is its caller's stack pointer.
    result =
        frames_registers(place->thread, MIN(request->frame, INT32_MAX) + 1, &place->frame, error);
    if (result == 0)
      place->address = place->frame.values.value[ARCH_SP] + (uint64_t)request->offset;
  } else if (result == 0 && request->kind == sonde_DebugLocalKind_DEBUG_REGISTER) {
    if (request->number >= ARCH_REGISTER_COUNT)
      return ERROR(error, -EINVAL, "%u is not a general register", request->number);
    result = frames_registers(place->thread, request->frame, &place->frame, error);
    if (result == 0 && !(place->frame.values.known & register_bit(request->number)))
      return ERROR(error, -ENOENT, "register %u was not saved in frame %u", request->number,
                   request->frame);
  }
  return result;
}

static ssize_t copy_out(sonde_DebugValue_value_t *out, const void *bytes, size_t size) {
  memcpy(out->bytes, bytes, size);
  return (ssize_t)size;
}

static ssize_t place_read(struct debuggee *debuggee, const sonde_DebugLocal *request,
                          struct place *place, sonde_DebugValue_value_t *out) {
  siginfo_t info;
  switch (request->kind) {
  case sonde_DebugLocalKind_DEBUG_REGISTER:
    return copy_out(out, &place->frame.values.value[request->number], sizeof(uint64_t));
  case sonde_DebugLocalKind_DEBUG_REGISTER_SET:
    if (request->number)
      return cpu_set_read(request->tid, request->number, out->bytes, sizeof out->bytes);
    return copy_out(out, invocation_registers(place->thread), sizeof(struct cpu_registers));
  case sonde_DebugLocalKind_DEBUG_AUXILIARY_VECTOR:
    return debug_read_auxiliary_vector(debuggee_live_tid(debuggee), out->bytes, sizeof out->bytes);
  case sonde_DebugLocalKind_DEBUG_SIGNAL_INFO:
    if (debug_ptrace(PTRACE_GETSIGINFO, request->tid, 0, (uintptr_t)&info) < 0)
      return -ESRCH;
    return copy_out(out, &info, sizeof info);
  default: {
    size_t got = sites_read(&debuggee->sites, place->address, out->bytes, request->size);
    return got || !request->size ? (ssize_t)got : -EFAULT;
  }
  }
}

static int access_failed(int result, const char *verb, const struct place *place,
                         struct error *error) {
  if (result == -EFAULT)
    return ERROR(error, -ENOENT, "cannot %s memory at 0x%" PRIx64, verb, place->address);
  if (result == -ENOENT)
    return ERROR(error, result, "the CPU has no such set of registers");
  return ERROR(error, result, "cannot %s that value: %s", verb, strerror(-result));
}

int locals_get(struct task *task, struct error *error) {
  const sonde_DebugLocal *request = (const void *)task->request;
  sonde_DebugValue reply;
  if (request->size > sizeof reply.value.bytes)
    return ERROR(error, -EINVAL, "at most %zu bytes can be read at once", sizeof reply.value.bytes);
  struct place place;
  int result = place_find(task->debuggee, request, &place, error);
  if (result < 0)
    return result;
  ssize_t size = place_read(task->debuggee, request, &place, &reply.value);
  if (size < 0)
    return access_failed((int)size, "read", &place, error);
  reply.value.size = (pb_size_t)size;
  reply.address = place.address;
  debug_host->reply(task->call, &reply);
  return 0;
}

static int memory_write(struct debuggee *debuggee, struct place *place, uint8_t *bytes,
                        size_t size) {
  size_t put = sites_write(&debuggee->sites, place->address, bytes, size);
  place->address += put;
  return put == size ? 0 : -EFAULT;
}

// The kernel may refuse or adjust what it is given, so the copy is read again.
static int general_write(struct invocation *thread) {
  thread->has_registers = false;
  return registers_write(thread->tid, &thread->registers.general);
}

static int place_write(struct debuggee *debuggee, sonde_DebugLocal *request, struct place *place) {
  uint8_t *bytes = request->value.bytes;
  size_t size = request->value.size;
  switch (request->kind) {
  case sonde_DebugLocalKind_DEBUG_MEMORY:
  case sonde_DebugLocalKind_DEBUG_SLOT:
    return memory_write(debuggee, place, bytes, size);
  case sonde_DebugLocalKind_DEBUG_REGISTER: {
    uint64_t *value = &place->frame.values.value[request->number];
    place->address = place->frame.homes[request->number];
    if (!size || size > sizeof *value)
      return -EINVAL;
    if (place->address != HOME_CPU)
      return place->address ? memory_write(debuggee, place, bytes, size) : -EOPNOTSUPP;
    memcpy(value, bytes, size);
    cpu_register_set(invocation_registers(place->thread), request->number, *value);
    return general_write(place->thread);
  }
  case sonde_DebugLocalKind_DEBUG_REGISTER_SET:
    if (request->number)
      return cpu_set_write(request->tid, request->number, bytes, size);
    if (size != sizeof(struct cpu_registers))
      return -EINVAL;
    memcpy(&place->thread->registers, bytes, size);
    return general_write(place->thread);
  case sonde_DebugLocalKind_DEBUG_SIGNAL_INFO:
    return size == sizeof(siginfo_t)
               ? debug_ptrace(PTRACE_SETSIGINFO, request->tid, 0, (uintptr_t)bytes)
               : -EINVAL;
  default:
    return -EOPNOTSUPP;
  }
}

int locals_set(struct task *task, struct error *error) {
  sonde_DebugLocal *request = (void *)task->request;
  struct place place;
  int result = place_find(task->debuggee, request, &place, error);
  if (result < 0)
    return result;
  result = place_write(task->debuggee, request, &place);
  if (result < 0)
    return access_failed(result, "write", &place, error);
  debug_host->reply(task->call, NULL);
  return 0;
}
