// Compiles a function only when it is first called. `answer` is a stub whose pointer leads to a
// trampoline. The compile writes the real code and points the stub at it, so that the second call
// goes straight there. Runs on the agent that SONDE_HOST names, or on a private one.
//
//   cc lazy.c $(pkg-config --cflags --libs sonde)
#include <errno.h>
#include <sonde/jit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  OWNER = 1
};

struct example {
  struct sonde_jit *jit;
  struct sonde_jit_stubs stubs;
};

static int compile(void *context, uint64_t trampoline, uint64_t *address,
                   struct sonde_error *error) {
  static const uint8_t x86_64[8] = {0xb8, 42, 0, 0, 0, 0xc3};  // mov $42, %eax; ret
  static const uint32_t aarch64[2] = {0x52800540, 0xd65f03c0}; // mov w0, 42; ret
  (void)trampoline;                                            // there is only one
  const struct example *example = context;
  struct sonde_jit *jit = example->jit;
  const char *triple = sonde_jit_get_target(jit)->triple;
  uint8_t code[8];
  if (strstr(triple, "x86_64") == triple) {
    memcpy(code, x86_64, sizeof code);
  } else if (strstr(triple, "aarch64") == triple) {
    memcpy(code, aarch64, sizeof code);
  } else {
    snprintf(error->message, sizeof error->message, "this example has no code for %s", triple);
    return -EOPNOTSUPP;
  }
  puts("compiling answer");
  return sonde_jit_reserve_mem(jit, OWNER, sizeof code, 16, address)
             ?: sonde_jit_write_mem(jit, *address, code, sizeof code)
             ?: sonde_jit_name_code(jit, &(struct sonde_jit_name){*address, sizeof code, "answer"}, 1)
             ?: sonde_jit_set_protections(jit, OWNER, *address, 0, SONDE_JIT_EXECUTE)
             ?: sonde_jit_write_ptr(jit, example->stubs.pointer_base, *address);
}

static int run(struct example *example) {
  struct sonde_jit *jit = example->jit;
  struct sonde_jit_trampolines trampolines;
  int result = sonde_jit_create_allocator(jit, OWNER)
             ?: sonde_jit_create_stubs_owner(jit, OWNER)
             ?: sonde_jit_emit_indirect_stubs(jit, OWNER, 1, &example->stubs)
             ?: sonde_jit_emit_resolver_block(jit)
             ?: sonde_jit_emit_trampoline_block(jit, &trampolines)
             ?: sonde_jit_write_ptr(jit, example->stubs.pointer_base, trampolines.base);
  for (int i = 0; result == 0 && i < 2; i++) {
    int32_t value;
    result = sonde_jit_call_int_void(jit, example->stubs.stub_base, &value);
    if (result == 0)
      printf("answer() = %d\n", value);
  }
  return result;
}

int main(void) {
  struct sonde_client *client;
  struct example example = {0};
  struct sonde_jit_options options = {sizeof options, .compile = compile, .context = &example};
  struct sonde_error error;
  int exit_code;
  int result = sonde_client_connect(getenv("SONDE_HOST"), getenv("SONDE_TOKEN_FILE"), &client, &error)
                   ?: sonde_jit_open(client, &options, &example.jit, &error)
                   ?: run(&example)
                   ?: sonde_jit_finish(example.jit, &exit_code);
  if (result < 0)
    fprintf(stderr, "%s\n", example.jit ? sonde_jit_error(example.jit) : error.message);
  sonde_jit_close(example.jit);
  sonde_client_close(client);
  return result < 0;
}
