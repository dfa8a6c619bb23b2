#include "backends/probe/latency/load.h"

#include "backends/probe/latency/shared.h"
#include "backends/probe/loader.h"

#include "latency.skeleton.inc"

int latency_load(struct helper_data *request, struct helper_data *answer) {
  struct latency *skeleton = latency__open();
  if (!skeleton)
    return -ENOMEM;
  memcpy((void *)&skeleton->rodata->settings, probe_load_request(request)->settings,
         sizeof skeleton->rodata->settings);
  skeleton->maps.counts.max_entries = (uint32_t)skeleton->rodata->settings.function_count;
  int result = PROBE_LOAD(latency, skeleton, request, answer);
  if (result == 0)
    probe_hand_over(answer, &skeleton->maps.counts.map_fd);
  latency__destroy(skeleton);
  return result;
}
