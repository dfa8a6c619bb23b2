// libsonde: loading and running code in a confined process on the agent's machine.
//
// The functions are the methods of the "jit" service, which sonde's manual describes. Each waits
// for its answer, and returns 0 or a negative errno that sonde_jit_error explains. Every uint64_t
// address is the executor's.
#ifndef SONDE_JIT_H
#define SONDE_JIT_H

#include <sonde/client.h>

#ifdef __cplusplus
extern "C" {
#endif

struct sonde_jit;

// `fd` is 1 or 2. It may not use the client or the session. A negative errno ends the session.
typedef int sonde_jit_output_handler(void *context, int fd, const uint8_t *data, size_t size);
// Code has called a trampoline: sets the address at which the call goes on. It may make any of the
// requests below. A negative errno, which `error` explains, fails the call that ran the code.
typedef int sonde_jit_compiler(void *context, uint64_t trampoline, uint64_t *address,
                               struct sonde_error *error);

// It grows only at its end. Zero what you do not set.
struct sonde_jit_options {
  uint32_t size;                    // sizeof(struct sonde_jit_options)
  uint32_t deadline_ms;             // for each request; 0 for the agent's
  sonde_jit_output_handler *output; // NULL for this process's standard output and error
  sonde_jit_compiler *compile;
  void *context;
};

// A connection has one session at a time, and must outlive it. `options` may be NULL. The code's
// standard input is empty.
int sonde_jit_open(struct sonde_client *client, const struct sonde_jit_options *options,
                   struct sonde_jit **opened, struct sonde_error *error);
// Runs the code's exit handlers, and takes its last output. `exit_code` gets what the code gave
// to exit, or 0. Fails if a crash or a limit has ended the session.
int sonde_jit_finish(struct sonde_jit *jit, int *exit_code);
// Kills the executor if it still runs, and frees the session. Accepts NULL.
void sonde_jit_close(struct sonde_jit *jit);

// Of the last failure. It is valid until the next request.
const char *sonde_jit_error(const struct sonde_jit *jit);

// It grows only at its end.
struct sonde_jit_target {
  const char *triple;
  uint32_t pointer_size, page_size, trampoline_size, stub_size;
  uint32_t pid; // of the executor, as a capture's target
};

// Valid until the session is closed.
const struct sonde_jit_target *sonde_jit_get_target(struct sonde_jit *jit);

// -ENOENT for a missing symbol.
int sonde_jit_get_symbol_address(struct sonde_jit *jit, const char *name, uint64_t *address);
// The same for many, in few round trips. A missing symbol gets the address 0, and is no error.
int sonde_jit_get_symbol_addresses(struct sonde_jit *jit, const char *const *names, size_t count,
                                   uint64_t *addresses);
int sonde_jit_load_library(struct sonde_jit *jit, const char *name);

enum sonde_jit_protection {
  SONDE_JIT_READ = 1,
  SONDE_JIT_WRITE = 2,
  SONDE_JIT_EXECUTE = 4,
};

int sonde_jit_create_allocator(struct sonde_jit *jit, uint64_t id);
int sonde_jit_destroy_allocator(struct sonde_jit *jit, uint64_t id);
int sonde_jit_reserve_mem(struct sonde_jit *jit, uint64_t allocator, uint64_t size,
                          uint64_t alignment, uint64_t *address);
// A size of 0 is the whole block. `protections` is a sum of enum sonde_jit_protection.
int sonde_jit_set_protections(struct sonde_jit *jit, uint64_t allocator, uint64_t address,
                              uint64_t size, uint32_t protections);
int sonde_jit_read_mem(struct sonde_jit *jit, uint64_t address, void *out, size_t size);
int sonde_jit_write_mem(struct sonde_jit *jit, uint64_t address, const void *data, size_t size);
int sonde_jit_write_ptr(struct sonde_jit *jit, uint64_t address, uint64_t value);

int sonde_jit_call_int_void(struct sonde_jit *jit, uint64_t address, int32_t *value);
int sonde_jit_call_void_void(struct sonde_jit *jit, uint64_t address);
// `arguments` is all of argv, and ends with NULL.
int sonde_jit_call_main(struct sonde_jit *jit, uint64_t address, const char *const *arguments,
                        int32_t *value);

int sonde_jit_register_eh_frames(struct sonde_jit *jit, uint64_t address, uint64_t size);
int sonde_jit_deregister_eh_frames(struct sonde_jit *jit, uint64_t address, uint64_t size);

struct sonde_jit_name {
  uint64_t address, size;
  const char *name; // cut after 999 bytes
};

int sonde_jit_name_code(struct sonde_jit *jit, const struct sonde_jit_name *names, size_t count);

struct sonde_jit_stubs {
  uint64_t stub_base, pointer_base;
  uint32_t count;
};

struct sonde_jit_trampolines {
  uint64_t base;
  uint32_t count;
};

int sonde_jit_create_stubs_owner(struct sonde_jit *jit, uint64_t id);
int sonde_jit_destroy_stubs_owner(struct sonde_jit *jit, uint64_t id);
int sonde_jit_emit_indirect_stubs(struct sonde_jit *jit, uint64_t owner, uint32_t count,
                                  struct sonde_jit_stubs *stubs);
int sonde_jit_emit_resolver_block(struct sonde_jit *jit);
int sonde_jit_emit_trampoline_block(struct sonde_jit *jit,
                                    struct sonde_jit_trampolines *trampolines);

#ifdef __cplusplus
}
#endif

#endif
