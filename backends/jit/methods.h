// The requests that an executor serves, for both ends of the channel to build their tables from.
#pragma once

#include "proto/jit.pb.h"

#define JIT_TAKES(type) .request_type = sonde_##type##_fields, .request_size = sizeof(sonde_##type)
#define JIT_GIVES(type) .reply_type = (sonde_##type##_fields)

// X(name, id, function, initializers...)
#define JIT_METHODS(X)                                                                             \
  X(GetRemoteInfo, GET_REMOTE_INFO, get_remote_info, JIT_GIVES(JitInfo))                           \
  X(TerminateSession, TERMINATE_SESSION, terminate_session, )                                      \
  X(GetSymbolAddress, GET_SYMBOL_ADDRESS, get_symbol_address, JIT_TAKES(JitName),                  \
    JIT_GIVES(JitAddress))                                                                         \
  X(LoadLibrary, LOAD_LIBRARY, load_library, JIT_TAKES(JitName))                                   \
  X(CreateAllocator, CREATE_ALLOCATOR, create_allocator, JIT_TAKES(JitId))                         \
  X(DestroyAllocator, DESTROY_ALLOCATOR, destroy_allocator, JIT_TAKES(JitId))                      \
  X(ReserveMem, RESERVE_MEM, reserve_mem, JIT_TAKES(JitReserve), JIT_GIVES(JitAddress))            \
  X(SetProtections, SET_PROTECTIONS, set_protections, JIT_TAKES(JitProtect))                       \
  X(ReadMem, READ_MEM, read_mem, JIT_TAKES(JitRange), .flags = SONDE_METHOD_STREAM)                \
  X(WriteMem, WRITE_MEM, write_mem, JIT_TAKES(JitRange), .flags = SONDE_METHOD_STREAM)             \
  X(WritePtr, WRITE_PTR, write_ptr, JIT_TAKES(JitPointer))                                         \
  X(CallIntVoid, CALL_INT_VOID, call_int_void, JIT_TAKES(JitCall), JIT_GIVES(JitResult))           \
  X(CallVoidVoid, CALL_VOID_VOID, call_void_void, JIT_TAKES(JitCall))                              \
  X(CallMain, CALL_MAIN, call_main, JIT_TAKES(JitMainCall), JIT_GIVES(JitResult))                  \
  X(RegisterEHFrames, REGISTER_EH_FRAMES, register_eh_frames, JIT_TAKES(JitRange))                 \
  X(DeregisterEHFrames, DEREGISTER_EH_FRAMES, deregister_eh_frames, JIT_TAKES(JitRange))           \
  X(CreateStubsOwner, CREATE_STUBS_OWNER, create_stubs_owner, JIT_TAKES(JitId))                    \
  X(DestroyStubsOwner, DESTROY_STUBS_OWNER, destroy_stubs_owner, JIT_TAKES(JitId))                 \
  X(EmitIndirectStubs, EMIT_INDIRECT_STUBS, emit_indirect_stubs, JIT_TAKES(JitStubsRequest),       \
    JIT_GIVES(JitStubs))                                                                           \
  X(EmitResolverBlock, EMIT_RESOLVER_BLOCK, emit_resolver_block, )                                 \
  X(EmitTrampolineBlock, EMIT_TRAMPOLINE_BLOCK, emit_trampoline_block, JIT_GIVES(JitTrampolines))  \
  X(NameCode, NAME_CODE, name_code, JIT_TAKES(JitNames))

union jit_reply {
  sonde_JitInfo info;
  sonde_JitAddress address;
  sonde_JitResult result;
  sonde_JitStubs stubs;
  sonde_JitTrampolines trampolines;
};
