#include "profile/stack_frames.h"

#include "base/array.h"
#include "base/hash.h"

void stack_frames_free(struct stack_frames *frames) {
  free(frames->all);
}

static const struct profile_mapping *mapping_of(const struct profile *profile,
                                                const struct profile_location *location) {
  static const struct profile_mapping unknown = {""};
  return location->mapping == PROFILE_NONE ? &unknown : profile_mapping(profile, location->mapping);
}

void stack_frames_read(struct stack_frames *frames, const struct profile *profile, uint32_t stack) {
  for (frames->count = 0; stack != PROFILE_NONE; stack = profile_stack(profile, stack).caller) {
    struct profile_location location =
        profile_location(profile, profile_stack(profile, stack).location);
    if (ARRAY_RESERVE(frames->all, frames->capacity, frames->count + location.line_count) < 0) {
      frames->failed = true;
      return;
    }
    const struct profile_mapping *mapping = mapping_of(profile, &location);
    for (size_t i = 0; i < location.line_count; i++) {
      struct profile_line line = location.lines[i];
      const struct profile_function *function = profile_function(profile, line.function);
      frames->all[frames->count++] =
          (struct stack_frame){function->name, function->file, basename(mapping->path),
                               line.function,  line.line,      mapping->code};
    }
  }
}

uint64_t *stack_sites(const struct profile *profile) {
  uint32_t count = profile_sizes(profile).stacks;
  uint64_t *sites = calloc(count + (size_t)1, sizeof *sites);
  for (uint32_t i = 0; sites && i < count; i++) {
    struct profile_stack stack = profile_stack(profile, i);
    struct profile_location location = profile_location(profile, stack.location);
    sites[i] = stack_site(sites, stack.caller);
    if (mapping_of(profile, &location)->code == PROFILE_CODE_KERNEL)
      continue;
    // A profile interns its text, so equal names are equal pointers.
    for (size_t line = location.line_count; line-- > 0;)
      sites[i] = hash_u64(
          sites[i] ^ (uintptr_t)profile_function(profile, location.lines[line].function)->name);
  }
  return sites;
}
