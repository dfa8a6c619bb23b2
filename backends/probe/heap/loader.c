#include "backends/probe/heap/loader.h"

#include "backends/probe/loader.h"

#include "heap.skeleton.inc"

int heap_load(struct helper_data *request, struct helper_data *answer) {
  struct heap *skeleton = heap__open();
  if (!skeleton)
    return -ENOMEM;
  int result = PROBE_LOAD(heap, skeleton, request, answer);
  if (result == 0)
    probe_hand_over(answer, &skeleton->maps.interval.map_fd);
  heap__destroy(skeleton);
  return result;
}
