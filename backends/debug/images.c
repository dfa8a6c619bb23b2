#include "backends/debug/images.h"

#include "backends/debug/tracer_host.h"

static bool image_holds(const struct image *image, uint64_t address) {
  return address >= image->code_start && address < image->code_end;
}

void image_describe(const struct debuggee *debuggee, const struct image *image,
                    sonde_DebugModule *module) {
  *module = (sonde_DebugModule){.has_file = true,
                                .bias = image->bias,
                                .code_start = image->code_start,
                                .code_end = image->code_end,
                                .is_program = image_holds(image, debuggee->entry)};
  tracer_describe_module(image->module, &module->file);
}

bool images_invalidate(struct debuggee *debuggee) {
  if (debuggee->awaits_exec || !debuggee->has_run_since_scan)
    return false;
  debuggee->is_stale = true;
  debuggee_wake(debuggee);
  return true;
}

struct image *images_find(const struct debuggee *debuggee, uint32_t module_id) {
  for (EACH(struct image, image, &debuggee->images))
    if (tracer_module_id(image->module) == module_id)
      return image;
  return NULL;
}

struct image *images_at(const struct debuggee *debuggee, uint64_t address) {
  for (EACH(struct image, image, &debuggee->images))
    if (image_holds(image, address))
      return image;
  return NULL;
}

bool image_is_loader(const struct debuggee *debuggee, const struct image *image) {
  return debuggee->loader_bias ? image->bias == debuggee->loader_bias
                               : image_holds(image, debuggee->entry);
}

bool images_is_code(const struct debuggee *debuggee, uint64_t address) {
  return debuggee->code && address_space_find(debuggee->code->thread->process->space, address);
}

bool images_is_shared_code(const struct debuggee *debuggee, uint64_t address) {
  const struct code_map *code = debuggee->code;
  for (size_t i = 0; code && i < code->shared_count; i++)
    if (address >= code->shared[i].start && address < code->shared[i].end)
      return true;
  return false;
}

bool images_tracker(const struct debuggee *debuggee, struct tracker **tracker,
                    struct thread **thread) {
  if (!debuggee->code)
    return false;
  *tracker = debuggee->code->tracker;
  *thread = debuggee->code->thread;
  return true;
}
