#include "base/text.h"
#include "jit/internal.h"
#include "lib/room.h"
#include <errno.h>

enum {
  PIPELINED_LOOKUPS = 16
};

#define METHOD(name) .service = "jit", .method = sonde_JitMethod_JIT_##name
#define SENDING(type, ...)                                                                         \
  .request_type = sonde_##type##_fields, .request = &(sonde_##type) {                              \
    __VA_ARGS__                                                                                    \
  }
#define INTO(type, place) .reply_type = sonde_##type##_fields, .reply = (place)

static int ask(struct sonde_jit *jit, struct client_call call) {
  client_start(jit->client, &call);
  return jit_wait(jit, &call);
}

// Starts a call whose request is a name.
static void start_named(struct sonde_jit *jit, struct client_call *call, const char *name) {
  sonde_JitName request;
  if (strlen(name) >= sizeof request.name) {
    call->is_done = true;
    call->result = ERROR(&call->error, -EINVAL, "a name has at most %zu bytes: '%.64s...'",
                         sizeof request.name - 1, name);
    return;
  }
  TEXT_COPY(request.name, name);
  call->request_type = sonde_JitName_fields;
  call->request = &request;
  client_start(jit->client, call);
  call->request = NULL;
}

int sonde_jit_get_symbol_address(struct sonde_jit *jit, const char *name, uint64_t *address) {
  sonde_JitAddress reply = {0};
  struct client_call call = {METHOD(GET_SYMBOL_ADDRESS), INTO(JitAddress, &reply)};
  start_named(jit, &call, name);
  int result = jit_wait(jit, &call);
  *address = reply.address;
  return result;
}

int sonde_jit_get_symbol_addresses(struct sonde_jit *jit, const char *const *names, size_t count,
                                   uint64_t *addresses) {
  for (size_t first = 0; first < count; first += PIPELINED_LOOKUPS) {
    size_t batch = MIN(count - first, PIPELINED_LOOKUPS);
    struct {
      struct client_call call;
      sonde_JitAddress reply;
    } lookups[PIPELINED_LOOKUPS] = {0};
    for (size_t i = 0; i < batch; i++) {
      lookups[i].call =
          (struct client_call){METHOD(GET_SYMBOL_ADDRESS), INTO(JitAddress, &lookups[i].reply)};
      start_named(jit, &lookups[i].call, names[first + i]);
    }
    struct client_call *failed = NULL;
    for (size_t i = 0; i < batch; i++) {
      if (jit_wait(jit, &lookups[i].call) < 0 && lookups[i].call.result != -ENOENT)
        failed = &lookups[i].call;
      addresses[first + i] = lookups[i].reply.address;
    }
    if (failed)
      return jit_wait(jit, failed);
  }
  return 0;
}

int sonde_jit_load_library(struct sonde_jit *jit, const char *name) {
  struct client_call call = {METHOD(LOAD_LIBRARY)};
  start_named(jit, &call, name);
  return jit_wait(jit, &call);
}

int sonde_jit_create_allocator(struct sonde_jit *jit, uint64_t id) {
  return ask(jit, (struct client_call){METHOD(CREATE_ALLOCATOR), SENDING(JitId, id)});
}

int sonde_jit_destroy_allocator(struct sonde_jit *jit, uint64_t id) {
  return ask(jit, (struct client_call){METHOD(DESTROY_ALLOCATOR), SENDING(JitId, id)});
}

int sonde_jit_reserve_mem(struct sonde_jit *jit, uint64_t allocator, uint64_t size,
                          uint64_t alignment, uint64_t *address) {
  sonde_JitAddress reply = {0};
  int result = ask(jit, (struct client_call){METHOD(RESERVE_MEM),
                                             SENDING(JitReserve, allocator, size, alignment),
                                             INTO(JitAddress, &reply)});
  *address = reply.address;
  return result;
}

int sonde_jit_set_protections(struct sonde_jit *jit, uint64_t allocator, uint64_t address,
                              uint64_t size, uint32_t protections) {
  return ask(jit, (struct client_call){METHOD(SET_PROTECTIONS),
                                       SENDING(JitProtect, allocator, address, size, protections)});
}

int sonde_jit_read_mem(struct sonde_jit *jit, uint64_t address, void *out, size_t size) {
  struct room room = {out, size};
  int result = ask(jit, (struct client_call){METHOD(READ_MEM), SENDING(JitRange, address, size),
                                             .received = room_fill, .context = &room});
  if (result == 0 && room.left)
    return ERROR(&jit->error, -EPROTO, "the agent sent fewer bytes than were asked for");
  return result;
}

int sonde_jit_write_mem(struct sonde_jit *jit, uint64_t address, const void *data, size_t size) {
  struct client_call call = {METHOD(WRITE_MEM), SENDING(JitRange, address, size),
                             .received = room_fill, .context = &(struct room){0}};
  client_start(jit->client, &call);
  for (size_t sent = 0; sent < size && !call.is_done;) {
    size_t part = MIN(MIN(size - sent, call.upload_room), LIMIT_FRAME_BODY_BYTES);
    if (part)
      client_upload(jit->client, &call, (const uint8_t *)data + sent, part);
    else
      jit_turn(jit);
    sent += part;
  }
  return jit_wait(jit, &call);
}

int sonde_jit_write_ptr(struct sonde_jit *jit, uint64_t address, uint64_t value) {
  return ask(jit, (struct client_call){METHOD(WRITE_PTR), SENDING(JitPointer, address, value)});
}

int sonde_jit_call_int_void(struct sonde_jit *jit, uint64_t address, int32_t *value) {
  sonde_JitResult reply = {0};
  int result = ask(jit, (struct client_call){METHOD(CALL_INT_VOID), SENDING(JitCall, address),
                                             INTO(JitResult, &reply)});
  *value = reply.value;
  return result;
}

int sonde_jit_call_void_void(struct sonde_jit *jit, uint64_t address) {
  return ask(jit, (struct client_call){METHOD(CALL_VOID_VOID), SENDING(JitCall, address)});
}

int sonde_jit_call_main(struct sonde_jit *jit, uint64_t address, const char *const *arguments,
                        int32_t *value) {
  sonde_JitMainCall request = {.has_call = true, .call = {address}};
  sonde_JitMainCall_arguments_t *packed = &request.arguments;
  for (; *arguments; arguments++) {
    size_t size = strlen(*arguments) + 1;
    if (size > sizeof packed->bytes - packed->size)
      return ERROR(&jit->error, -E2BIG, "main's arguments have at most %zu bytes in all",
                   sizeof packed->bytes);
    memcpy(packed->bytes + packed->size, *arguments, size);
    packed->size += (pb_size_t)size;
  }
  sonde_JitResult reply = {0};
  int result =
      ask(jit, (struct client_call){METHOD(CALL_MAIN), .request_type = sonde_JitMainCall_fields,
                                    .request = &request, INTO(JitResult, &reply)});
  *value = reply.value;
  return result;
}

int sonde_jit_register_eh_frames(struct sonde_jit *jit, uint64_t address, uint64_t size) {
  return ask(jit,
             (struct client_call){METHOD(REGISTER_EH_FRAMES), SENDING(JitRange, address, size)});
}

int sonde_jit_deregister_eh_frames(struct sonde_jit *jit, uint64_t address, uint64_t size) {
  return ask(jit,
             (struct client_call){METHOD(DEREGISTER_EH_FRAMES), SENDING(JitRange, address, size)});
}

int sonde_jit_name_code(struct sonde_jit *jit, const struct sonde_jit_name *names, size_t count) {
  int result = 0;
  for (const struct sonde_jit_name *end = names + count; result == 0 && names < end;) {
    sonde_JitNames request;
    for (request.ranges_count = 0; names < end && request.ranges_count < ARRAY_SIZE(request.ranges);
         names++) {
      sonde_JitNamedRange *range = &request.ranges[request.ranges_count++];
      range->address = names->address;
      range->size = names->size;
      TEXT_COPY(range->name, names->name);
      text_make_printable(range->name);
    }
    result = ask(jit, (struct client_call){METHOD(NAME_CODE), .request_type = sonde_JitNames_fields,
                                           .request = &request});
  }
  return result;
}

int sonde_jit_create_stubs_owner(struct sonde_jit *jit, uint64_t id) {
  return ask(jit, (struct client_call){METHOD(CREATE_STUBS_OWNER), SENDING(JitId, id)});
}

int sonde_jit_destroy_stubs_owner(struct sonde_jit *jit, uint64_t id) {
  return ask(jit, (struct client_call){METHOD(DESTROY_STUBS_OWNER), SENDING(JitId, id)});
}

int sonde_jit_emit_indirect_stubs(struct sonde_jit *jit, uint64_t owner, uint32_t count,
                                  struct sonde_jit_stubs *stubs) {
  sonde_JitStubs reply = {0};
  int result = ask(jit, (struct client_call){METHOD(EMIT_INDIRECT_STUBS),
                                             SENDING(JitStubsRequest, owner, count),
                                             INTO(JitStubs, &reply)});
  *stubs = (struct sonde_jit_stubs){reply.stub_base, reply.pointer_base, reply.count};
  return result;
}

int sonde_jit_emit_resolver_block(struct sonde_jit *jit) {
  return ask(jit, (struct client_call){METHOD(EMIT_RESOLVER_BLOCK)});
}

int sonde_jit_emit_trampoline_block(struct sonde_jit *jit,
                                    struct sonde_jit_trampolines *trampolines) {
  sonde_JitTrampolines reply = {0};
  int result =
      ask(jit, (struct client_call){METHOD(EMIT_TRAMPOLINE_BLOCK), INTO(JitTrampolines, &reply)});
  *trampolines = (struct sonde_jit_trampolines){reply.base, reply.count};
  return result;
}
