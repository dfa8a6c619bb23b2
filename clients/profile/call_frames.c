#include "profile/call_frames.h"

#include "base/array.h"
#include <errno.h>
#include <string.h>

void call_frames_free(struct call_frames *frames) {
  free(frames->all);
  interner_free(&frames->keys);
}

void frame_resolver_free(struct frame_resolver *resolver) {
  free(resolver->locations);
  free(resolver->runs);
  buffer_free(&resolver->key);
}

uint32_t frame_resolver_fail(struct frame_resolver *resolver, int result) {
  resolver->result = resolver->result ?: result;
  return 0;
}

static void spell_as_folded(struct buffer *name, enum call_frame_kind kind) {
  for (size_t i = 0; i < name->size; i++)
    if (name->data[i] == ';')
      name->data[i] = ':';
  if (kind == FRAME_KERNEL)
    buffer_append_text(name, FOLDED_KERNEL_SUFFIX);
}

static uint32_t add_frame(struct frame_resolver *resolver, enum call_frame_kind kind,
                          const char *name, const char *module) {
  struct call_frames *frames = resolver->frames;
  struct buffer *key = &resolver->key;
  buffer_clear(key);
  bool is_as_native = kind == FRAME_JIT || kind == FRAME_RUNTIME || resolver->spells_as_folded;
  buffer_append_byte(key, (uint8_t)(is_as_native ? FRAME_NATIVE : kind));
  if (kind == FRAME_STATE)
    buffer_printf(key, "[%s]", name);
  else
    buffer_append_text(key, name);
  if (resolver->spells_as_folded)
    spell_as_folded(key, kind);

  resolver->steps += key->size / 16;
  if (resolver->steps > LIMIT_CALL_TREE_STEPS)
    return frame_resolver_fail(resolver, -E2BIG);
  uint32_t index = 0;
  int added = key->failed || resolver->result
                  ? -ENOMEM
                  : interner_add(&frames->keys, key->data, key->size, &index);
  if (added < 0 || (added && ARRAY_RESERVE(frames->all, frames->capacity, index + 1) < 0))
    return frame_resolver_fail(resolver, -ENOMEM);
  if (added)
    frames->all[frames->count++] =
        (struct call_frame){(const char *)interner_key(&frames->keys, index) + 1, module, kind};
  else if (resolver->side == SIDE_NEW && strcmp(frames->all[index].module, module) != 0)
    frames->all[index].module = "(several)";
  return index;
}

enum call_frame_kind call_frame_kind_of(const struct profile *profile, uint32_t mapping,
                                        const char *name) {
  static const enum call_frame_kind kinds[] = {[PROFILE_CODE_NATIVE] = FRAME_NATIVE,
                                               [PROFILE_CODE_KERNEL] = FRAME_KERNEL,
                                               [PROFILE_CODE_JIT] = FRAME_JIT,
                                               [PROFILE_CODE_RUNTIME] = FRAME_RUNTIME};
  if (name[0] == '[' &&
      (strcmp(name, PROFILE_TRUNCATED_NAME) == 0 || strcmp(name, PROFILE_RARE_NAME) == 0))
    return FRAME_TRUNCATED;
  return mapping == PROFILE_NONE ? FRAME_NATIVE : kinds[profile_mapping(profile, mapping)->code];
}

static struct frame_run name_location(struct frame_resolver *resolver, uint32_t index) {
  const struct profile *profile = resolver->profile;
  struct profile_location location = profile_location(profile, index);
  size_t first = resolver->run_size;
  if (!resolver->locations)
    resolver->locations = calloc(profile_sizes(profile).locations, sizeof *resolver->locations);
  if (!resolver->locations ||
      ARRAY_RESERVE(resolver->runs, resolver->run_capacity, first + location.line_count) < 0)
    frame_resolver_fail(resolver, -ENOMEM);
  const char *module = location.mapping == PROFILE_NONE
                           ? ""
                           : basename(profile_mapping(profile, location.mapping)->path);
  for (size_t i = location.line_count; i-- > 0 && !resolver->result;) {
    const char *name = profile_function(profile, location.lines[i].function)->name;
    resolver->runs[resolver->run_size++] =
        add_frame(resolver, call_frame_kind_of(profile, location.mapping, name),
                  *name ? name : "[unknown]", module);
  }
  if (resolver->result || !resolver->locations)
    return (struct frame_run){0};
  return resolver->locations[index] =
             (struct frame_run){(uint32_t)first, (uint32_t)location.line_count};
}

struct frame_run frame_resolver_location(struct frame_resolver *resolver, uint32_t location) {
  return LIKELY(resolver->locations && resolver->locations[location].count)
             ? resolver->locations[location]
             : name_location(resolver, location);
}

uint32_t frame_resolver_thread(struct frame_resolver *resolver, uint32_t thread) {
  const char *comm = profile_thread(resolver->profile, thread)->comm;
  return add_frame(resolver, FRAME_THREAD, comm[strspn(comm, " ")] ? comm : "[unnamed]", "");
}

uint32_t frame_resolver_state(struct frame_resolver *resolver, const char *state) {
  return *state && strcmp(state, "running") != 0 ? add_frame(resolver, FRAME_STATE, state, "")
                                                 : PROFILE_NONE;
}
