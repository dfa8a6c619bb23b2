// Compiles a function only when it is first called. `answer` is a stub whose pointer leads to a
// trampoline. The compile writes the real code and points the stub at it, so that the second call
// goes straight there. Runs on the agent that SONDE_HOST names, or on a private one.
#include "jit/jit.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>

enum {
  OWNER = 1
};

struct example {
  struct jit *jit;
  sonde_JitStubs stubs;
};

static int compile(void *context, uint64_t trampoline UNUSED, uint64_t *address,
                   struct error *error) {
  static const uint8_t x86_64[8] = {0xb8, 42, 0, 0, 0, 0xc3};  // mov $42, %eax; ret
  static const uint32_t aarch64[2] = {0x52800540, 0xd65f03c0}; // mov w0, 42; ret
  const struct example *example = context;
  struct jit *jit = example->jit;
  const char *triple = jit_info(jit)->triple;
  uint8_t code[8];
  if (strstr(triple, "x86_64") == triple)
    memcpy(code, x86_64, sizeof code);
  else if (strstr(triple, "aarch64") == triple)
    memcpy(code, aarch64, sizeof code);
  else
    return ERROR(error, -EOPNOTSUPP, "this example has no code for %s", triple);
  puts("compiling answer");
  return jit_reserve_mem(jit, OWNER, sizeof code, 16, address)
             ?: jit_write_mem(jit, *address, code, sizeof code)
             ?: jit_name_code(jit, &(struct jit_name){*address, sizeof code, "answer"}, 1)
             ?: jit_set_protections(jit, OWNER, *address, 0, sonde_JitProtection_JIT_EXECUTE)
             ?: jit_write_ptr(jit, example->stubs.pointer_base, *address);
}

static int run(struct example *example) {
  struct jit *jit = example->jit;
  sonde_JitTrampolines trampolines;
  int result = jit_create_allocator(jit, OWNER)
             ?: jit_create_stubs_owner(jit, OWNER)
             ?: jit_emit_indirect_stubs(jit, OWNER, 1, &example->stubs)
             ?: jit_emit_resolver_block(jit)
             ?: jit_emit_trampoline_block(jit, &trampolines)
             ?: jit_write_ptr(jit, example->stubs.pointer_base, trampolines.base);
  for (int i = 0; result == 0 && i < 2; i++) {
    int32_t value;
    result = jit_call_int_void(jit, example->stubs.stub_base, &value);
    if (result == 0)
      printf("answer() = %d\n", value);
  }
  return result;
}

static const char *variable(const char *name) {
  const char *value = getenv(name);
  return value && value[0] ? value : NULL;
}

int main(void) {
  struct client *client = NULL;
  struct example example = {0};
  struct jit_options options = {.compile = compile, .context = &example};
  struct error error;
  int result = client_connect(variable("SONDE_HOST"), variable("SONDE_TOKEN_FILE"), &client, &error)
                   ?: jit_open(client, &options, &example.jit, &error)
                   ?: run(&example);
  if (result < 0)
    fprintf(stderr, "%s\n", example.jit ? jit_error(example.jit) : error.message);
  jit_free(example.jit);
  client_close(client);
  return result < 0;
}
