#include "backends/probe/latency/load.h"

#include "backends/probe/latency/shared.h"
#include "backends/probe/loader.h"

#include "latency.skeleton.inc"

static int load(const struct latency_settings *settings, struct helper_data *request,
                struct helper_data *answer) {
  struct latency *skeleton = latency__open();
  if (!skeleton)
    return -ENOMEM;
  memcpy((void *)&skeleton->rodata->settings, settings, sizeof *settings);
  skeleton->maps.counts.max_entries = (uint32_t)settings->function_count;
  int result = PROBE_LOAD(latency, skeleton, request, answer);
  if (result == 0)
    probe_hand_over(answer, &skeleton->maps.counts.map_fd);
  latency__destroy(skeleton);
  return result;
}

// From Linux 6.18 a program may set registers, and the kernel then leaves the instruction alone.
int latency_load(struct helper_data *request, struct helper_data *answer) {
  struct latency_settings settings;
  memcpy(&settings, probe_load_request(request)->settings, sizeof settings);
  settings.emulates_returns =
      !ARCH_HAS_LINK_REGISTER && probe_load_request(request)->attach_type == UPROBE_BY_LINK;
  if (settings.emulates_returns && load(&settings, request, answer) == 0)
    return LATENCY_EMULATES_RETURNS;
  settings.emulates_returns = false;
  return load(&settings, request, answer);
}
