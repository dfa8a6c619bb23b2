// The functions of sonde/jit.h that only callers of libsonde use.
#include "lib/public.h"
#include "jit/internal.h"
#include <errno.h>

_Static_assert(SONDE_JIT_READ == (int)sonde_JitProtection_JIT_READ &&
                   SONDE_JIT_WRITE == (int)sonde_JitProtection_JIT_WRITE &&
                   SONDE_JIT_EXECUTE == (int)sonde_JitProtection_JIT_EXECUTE,
               "protections are sent as they are");

int sonde_jit_open(struct sonde_client *client, const struct sonde_jit_options *options,
                   struct sonde_jit **opened, struct sonde_error *error) {
  struct sonde_jit_options known = {0};
  struct error inner = {"set the options' size to sizeof(struct sonde_jit_options)"};
  *opened = NULL;
  if (options && !options->size)
    return public_result(-EINVAL, &inner, error);
  if (options)
    memcpy(&known, options, MIN(options->size, sizeof known));
  struct jit_options session = {.deadline_ms = known.deadline_ms,
                                .output = known.output,
                                .compile = known.compile,
                                .context = known.context};
  return public_result(jit_open(client->connection, &session, opened, &inner), &inner, error);
}

const struct sonde_jit_target *sonde_jit_get_target(struct sonde_jit *jit) {
  const sonde_JitInfo *info = &jit->info;
  jit->target =
      (struct sonde_jit_target){info->triple,          info->pointer_size, info->page_size,
                                info->trampoline_size, info->stub_size,    info->pid};
  return &jit->target;
}

int sonde_jit_finish(struct sonde_jit *jit, int *exit_code) {
  const sonde_JitEnd *end;
  int result = jit_terminate_session(jit, &end);
  bool has_exited = end->reason == sonde_JitEndReason_JIT_END_EXITED;
  *exit_code = has_exited ? (int)end->code : 0;
  if (result < 0 || has_exited ||
      (end->reason == sonde_JitEndReason_JIT_END_TERMINATED && !end->signal))
    return result;
  return ERROR(&jit->error, -EIO, "%s", end->message);
}
