// libsonde's calls for the "jit" service; docs/jit.md says what each does. Every function waits for
// its answer, and returns 0 or a negative errno that jit_error explains.
#pragma once

#include "lib/client.h"
#include "proto/jit.pb.h"

struct jit;

// Zeroed gives a session with no input, whose output goes to this process's own.
struct jit_options {
  uint32_t deadline_ms; // for each request; 0 for the agent's
  bool relays_input;    // this process's standard input becomes the code's
  // `fd` is 1 or 2. It may not call into the client. A failure ends the session.
  int (*output)(void *context, int fd, const uint8_t *data, size_t size);
  // Code has called a trampoline: sets the address at which the call goes on. It may make any of
  // the calls below. A failure, which `error` explains, fails the call that ran the code.
  int (*compile)(void *context, uint64_t trampoline, uint64_t *address, struct error *error);
  // Runs during every wait, after traffic or a signal and at least once a second.
  void (*turn)(void *context);
  void *context;
};

// Takes over the client's handler of requests.
int jit_open(struct client *client, const struct jit_options *options, struct jit **opened,
             struct error *error);
// Kills the executor if it still runs, and waits for that. Accepts NULL.
void jit_free(struct jit *jit);

const char *jit_error(const struct jit *jit);
// As it was when the session opened.
const sonde_JitInfo *jit_info(const struct jit *jit);
// Relays input and output, waiting up to `timeout_ms`, or until `other` (may be NULL) is ready.
void jit_poll(struct jit *jit, struct pollfd *other, int timeout_ms);
// Asks the agent to kill the executor, and does not wait.
void jit_cancel(struct jit *jit);
// Once true, jit_terminate_session gives the reason at once.
bool jit_has_ended(const struct jit *jit);
// Ends the session unless it has ended by itself, takes its last output, and says how it ended.
int jit_terminate_session(struct jit *jit, const sonde_JitEnd **end);

int jit_get_remote_info(struct jit *jit, sonde_JitInfo *info);
// -ENOENT for a missing symbol.
int jit_get_symbol_address(struct jit *jit, const char *name, uint64_t *address);
// The same for many, in few round trips. A missing symbol gets the address 0, and is no error.
int jit_get_symbol_addresses(struct jit *jit, const char *const *names, size_t count,
                             uint64_t *addresses);
int jit_load_library(struct jit *jit, const char *name);

int jit_create_allocator(struct jit *jit, uint64_t id);
int jit_destroy_allocator(struct jit *jit, uint64_t id);
int jit_reserve_mem(struct jit *jit, uint64_t allocator, uint64_t size, uint64_t alignment,
                    uint64_t *address);
// A size of 0 is the whole block. `protections` is a sum of sonde_JitProtection.
int jit_set_protections(struct jit *jit, uint64_t allocator, uint64_t address, uint64_t size,
                        uint32_t protections);
int jit_read_mem(struct jit *jit, uint64_t address, void *out, size_t size);
int jit_write_mem(struct jit *jit, uint64_t address, const void *data, size_t size);
int jit_write_ptr(struct jit *jit, uint64_t address, uint64_t value);

int jit_call_int_void(struct jit *jit, uint64_t address, int32_t *value);
int jit_call_void_void(struct jit *jit, uint64_t address);
// `arguments` is all of argv, and ends with NULL.
int jit_call_main(struct jit *jit, uint64_t address, const char *const *arguments, int32_t *value);

int jit_register_eh_frames(struct jit *jit, uint64_t address, uint64_t size);
int jit_deregister_eh_frames(struct jit *jit, uint64_t address, uint64_t size);

struct jit_name {
  uint64_t address, size;
  const char *name; // cut after 999 bytes
};

int jit_name_code(struct jit *jit, const struct jit_name *names, size_t count);

int jit_create_stubs_owner(struct jit *jit, uint64_t id);
int jit_destroy_stubs_owner(struct jit *jit, uint64_t id);
int jit_emit_indirect_stubs(struct jit *jit, uint64_t owner, uint32_t count, sonde_JitStubs *stubs);
int jit_emit_resolver_block(struct jit *jit);
int jit_emit_trampoline_block(struct jit *jit, sonde_JitTrampolines *trampolines);
