#include "daemon/capabilities.h"

#include "base/log.h"
#include "daemon/needs.h"
#include "process/confine.h"
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/xattr.h>

// Replacing a stale socket, giving the new one to a group, and ports below 1024.
static const uint64_t to_listen = CONFINE_CAPABILITY(CAP_DAC_OVERRIDE) |
                                  CONFINE_CAPABILITY(CAP_FOWNER) | CONFINE_CAPABILITY(CAP_CHOWN) |
                                  CONFINE_CAPABILITY(CAP_NET_BIND_SERVICE);

static struct capability_sets original;
static uint64_t kept = NEEDS_EVERYTHING;

// Each set becomes what it originally had of its mask. The kernel narrows the ambient set to match.
static int sets_narrow(struct capability_sets masks) {
  return capability_sets_write((struct capability_sets){original.effective & masks.effective,
                                                        original.permitted & masks.permitted,
                                                        original.inheritable & masks.inheritable});
}

// Where the bounding set has to stay, no_new_privs alone keeps an exec from using it: without
// CAP_SETPCAP, and for a program with file capabilities, which cannot be executed without them all.
static int bounding_set_narrow(void) {
  if (!(original.effective & CONFINE_CAPABILITY(CAP_SETPCAP)) ||
      getxattr("/proc/self/exe", "security.capability", NULL, 0) > 0)
    return 0;
  for (unsigned long number = 0; prctl(PR_CAPBSET_READ, number, 0UL, 0UL, 0UL) >= 0; number++)
    if (!(kept & CONFINE_CAPABILITY(number)) && prctl(PR_CAPBSET_DROP, number, 0UL, 0UL, 0UL) < 0)
      return -errno;
  return 0;
}

static int drop(const struct agent_options *options) {
  int result = capability_sets_read(&original);
  if (result < 0 || !original.permitted || (kept = needs_of_backends(options)) == NEEDS_EVERYTHING)
    return result;
  // For a moment only, to see the folders as the agent will.
  if ((result = sets_narrow((struct capability_sets){kept, UINT64_MAX, UINT64_MAX})) < 0)
    return result;
  if (needs_to_override_modes(options))
    kept |= CONFINE_CAPABILITY(CAP_DAC_OVERRIDE);
  if ((result = sets_narrow((struct capability_sets){UINT64_MAX, UINT64_MAX, UINT64_MAX})) < 0 ||
      (result = bounding_set_narrow()) < 0 || (result = confine_no_new_privileges()) < 0)
    return result;
  return sets_narrow((struct capability_sets){kept | to_listen, kept | to_listen, kept});
}

static int outcome(int result, struct error *error) {
  return result < 0
             ? ERROR(error, result, "cannot drop capabilities: %s; allow capget, capset and prctl",
                     strerror(-result))
             : 0;
}

int capabilities_drop(const struct agent_options *options, struct error *error) {
  return outcome(drop(options), error);
}

int capabilities_finish_dropping(struct error *error) {
  if (kept == NEEDS_EVERYTHING)
    return 0;
  log_debug("keeping the capabilities %#" PRIx64, kept & original.permitted);
  return outcome(sets_narrow((struct capability_sets){kept, kept, kept}), error);
}
