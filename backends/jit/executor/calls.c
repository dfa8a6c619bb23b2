#include "backends/jit/executor/calls.h"

#include "backends/jit/executor/arch.h"
#include "backends/jit/executor/crash.h"
#include "backends/jit/executor/memory.h"
#include "backends/jit/executor/server.h"
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

struct call {
  struct call *outer;
  uint64_t address;
  enum {
    RETURNS_NOTHING,
    RETURNS_INT,
    IS_MAIN
  } kind;
  int argument_count, value, result;
  char **arguments;
  struct error *error;
  jmp_buf way_out;
};

static _Thread_local struct call *innermost;

void calls_abandon(int result, const struct error *error) {
  if (!innermost)
    crash_abort("in a thread of its own, where %s", error->message);
  innermost->result = result;
  *innermost->error = *error;
  longjmp(innermost->way_out, 1);
}

static __attribute__((noinline)) void run_jit_code(struct call *call) {
  errno = 0;
  if (setjmp(call->way_out))
    return;
  if (call->kind == RETURNS_NOTHING)
    ((void (*)(void))call->address)();
  else if (call->kind == RETURNS_INT)
    call->value = ((int (*)(void))call->address)();
  else
    call->value = ((int (*)(int, char **, char **))call->address)(call->argument_count,
                                                                  call->arguments, environ);
}

bool calls_start_in(uint64_t function) {
  return function == (uint64_t)run_jit_code;
}

static int call_run(struct call *call, union jit_reply *reply) {
  if (!call->address)
    return ERROR(call->error, -EINVAL, "a call needs an address");
  // Any other address may be a library's.
  int result =
      memory_find(call->address) ? memory_check(call->address, 1, PROT_EXEC, call->error) : 0;
  if (result < 0)
    return result;
  call->outer = innermost;
  innermost = call;
  server_pause();
  run_jit_code(call);
  fflush(stdout);
  server_resume();
  innermost = call->outer;
  reply->result.value = call->value;
  return call->result;
}

int serve_call_int_void(const void *message, union jit_reply *reply, struct error *error) {
  const sonde_JitCall *request = message;
  return call_run(&(struct call){.address = request->address, .kind = RETURNS_INT, .error = error},
                  reply);
}

int serve_call_void_void(const void *message, union jit_reply *reply, struct error *error) {
  const sonde_JitCall *request = message;
  return call_run(&(struct call){.address = request->address, .error = error}, reply);
}

int serve_call_main(const void *message, union jit_reply *reply, struct error *error) {
  const sonde_JitMainCall *request = message;
  size_t size = request->arguments.size, count = 0;
  if (size && request->arguments.bytes[size - 1])
    return ERROR(error, -EINVAL, "each argument needs a NUL after it");
  for (size_t i = 0; i < size; i++)
    count += !request->arguments.bytes[i];
  // Never freed: exit handlers and other threads may use argv after main has returned.
  char **arguments = calloc(1, (count + 1) * sizeof(char *) + size);
  if (!arguments)
    return ERROR(error, -ENOMEM, "the executor has no memory left for the arguments");
  char *text = memcpy(arguments + count + 1, request->arguments.bytes, size);
  for (size_t i = 0; i < count; text += strlen(text) + 1)
    arguments[i++] = text;
  return call_run(&(struct call){.address = request->call.address,
                                 .kind = IS_MAIN,
                                 .argument_count = (int)count,
                                 .arguments = arguments,
                                 .error = error},
                  reply);
}

// The C library keeps these in its static part.
static uint64_t static_symbol(const char *name) {
  if (strcmp(name, "atexit") == 0)
    return (uint64_t)atexit;
  if (strcmp(name, "at_quick_exit") == 0)
    return (uint64_t)at_quick_exit;
  return strcmp(name, "pthread_atfork") == 0 ? (uint64_t)pthread_atfork : arch_static_symbol(name);
}

int serve_get_symbol_address(const void *message, union jit_reply *reply, struct error *error) {
  const char *name = ((const sonde_JitName *)message)->name;
  reply->address.address = static_symbol(name) ?: (uint64_t)dlsym(RTLD_DEFAULT, name);
  if (!reply->address.address)
    return ERROR(error, -ENOENT, "no loaded library has the symbol '%s'", name);
  return 0;
}

int serve_load_library(const void *message, union jit_reply *reply UNUSED, struct error *error) {
  const char *name = ((const sonde_JitName *)message)->name;
  if (!name[0])
    return ERROR(error, -EINVAL, "a library needs a name");
  if (!dlopen(name, RTLD_NOW | RTLD_GLOBAL))
    return ERROR(error, -EIO, "the executor, as user %u, cannot load %s", server_info.uid,
                 dlerror());
  return 0;
}
