// libsonde's calls, against a real agent.
#include "jit/jit.h"
#include "tests/unit/emulated.h"
#include <criterion/criterion.h>
#include <errno.h>

static struct client *client;
static struct sonde_jit *jit;
static struct error error;

static void connect_to_agent(void) {
  require_agent();
  cr_assert_eq(client_connect("exec:" SONDED " --stdio", NULL, &client, &error), 0, "%s",
               error.message);
}

static void disconnect(void) {
  sonde_jit_close(jit);
  client_close(client);
}

TestSuite(session, .init = connect_to_agent, .fini = disconnect, .timeout = 60);

static void open_session(struct jit_options options) {
  cr_assert_eq(jit_open(client, &options, &jit, &error), 0, "%s", error.message);
}

Test(session, another_opens_as_soon_as_one_is_freed) {
  for (int i = 0; i < 10; i++) {
    sonde_jit_close(jit);
    open_session((struct jit_options){0});
    cr_assert_eq(kill((pid_t)jit_info(jit)->pid, 0), 0);
  }
}

static int full_disk(void *context UNUSED, int fd UNUSED, const uint8_t *data UNUSED,
                     size_t size UNUSED) {
  return -ENOSPC;
}

Test(session, output_that_cannot_be_written_ends_only_the_session) {
  open_session((struct jit_options){.output = full_disk});
  uint64_t prints_allocator_state;
  cr_assert_eq(sonde_jit_get_symbol_address(jit, "malloc_stats", &prints_allocator_state), 0);
  sonde_jit_call_void_void(jit, prints_allocator_state);
  const sonde_JitEnd *end;
  cr_assert_eq(jit_terminate_session(jit, &end), -ENOSPC);
  cr_assert_str_eq(sonde_jit_error(jit), "cannot write the code's output: No space left on device");
  sonde_jit_close(jit);
  open_session((struct jit_options){0});
}

Test(session, destroying_a_stubs_owner_frees_its_pointers) {
  open_session((struct jit_options){0});
  struct sonde_jit_stubs stubs;
  cr_assert_eq(
      sonde_jit_create_stubs_owner(jit, 1) ?: sonde_jit_emit_indirect_stubs(jit, 1, 1, &stubs), 0);
  cr_assert_eq(sonde_jit_write_ptr(jit, stubs.pointer_base, 1), 0);
  cr_assert_eq(sonde_jit_destroy_stubs_owner(jit, 1), 0);
  cr_assert_eq(sonde_jit_write_ptr(jit, stubs.pointer_base, 1), -EINVAL);
}
