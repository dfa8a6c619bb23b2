#include "profile/call_frames.h"

#include "base/array.h"
#include <errno.h>
#include <string.h>

void call_frames_free(struct call_frames *frames) {
  free(frames->all);
  interner_free(&frames->keys);
}

void frame_namer_free(struct frame_namer *namer) {
  free(namer->locations);
  free(namer->runs);
  buffer_free(&namer->key);
}

uint32_t frame_namer_fail(struct frame_namer *namer, int result) {
  namer->result = namer->result ?: result;
  return 0;
}

static void spell_as_folded(struct buffer *name, enum call_frame_kind kind) {
  for (size_t i = 0; i < name->size; i++)
    if (name->data[i] == ';')
      name->data[i] = ':';
  if (kind == FRAME_KERNEL)
    buffer_append_text(name, FOLDED_KERNEL_SUFFIX);
}

static uint32_t add_frame(struct frame_namer *namer, enum call_frame_kind kind, const char *name,
                          const char *module) {
  struct call_frames *frames = namer->frames;
  struct buffer *key = &namer->key;
  buffer_clear(key);
  bool is_as_native = kind == FRAME_JIT || kind == FRAME_RUNTIME || namer->spells_as_folded;
  buffer_append_byte(key, (uint8_t)(is_as_native ? FRAME_NATIVE : kind));
  if (kind == FRAME_STATE)
    buffer_printf(key, "[%s]", name);
  else
    buffer_append_text(key, name);
  if (namer->spells_as_folded)
    spell_as_folded(key, kind);

  namer->steps += key->size / 16;
  if (namer->steps > LIMIT_CALL_TREE_STEPS)
    return frame_namer_fail(namer, -E2BIG);
  uint32_t index = 0;
  int added = key->failed || namer->result
                  ? -ENOMEM
                  : interner_add(&frames->keys, key->data, key->size, &index);
  if (added < 0 || (added && ARRAY_RESERVE(frames->all, frames->capacity, index + 1) < 0))
    return frame_namer_fail(namer, -ENOMEM);
  if (added)
    frames->all[frames->count++] =
        (struct call_frame){(const char *)interner_key(&frames->keys, index) + 1, module, kind};
  else if (namer->side == SIDE_NEW && strcmp(frames->all[index].module, module) != 0)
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

static struct frame_run name_location(struct frame_namer *namer, uint32_t index) {
  const struct profile *profile = namer->profile;
  struct profile_location location = profile_location(profile, index);
  size_t first = namer->run_size;
  if (!namer->locations)
    namer->locations = calloc(profile_sizes(profile).locations, sizeof *namer->locations);
  if (!namer->locations ||
      ARRAY_RESERVE(namer->runs, namer->run_capacity, first + location.line_count) < 0)
    frame_namer_fail(namer, -ENOMEM);
  const char *module = location.mapping == PROFILE_NONE
                           ? ""
                           : basename(profile_mapping(profile, location.mapping)->path);
  for (size_t i = location.line_count; i-- > 0 && !namer->result;) {
    const char *name = profile_function(profile, location.lines[i].function)->name;
    namer->runs[namer->run_size++] =
        add_frame(namer, call_frame_kind_of(profile, location.mapping, name),
                  *name ? name : "[unknown]", module);
  }
  if (namer->result || !namer->locations)
    return (struct frame_run){0};
  return namer->locations[index] =
             (struct frame_run){(uint32_t)first, (uint32_t)location.line_count};
}

struct frame_run frame_namer_location(struct frame_namer *namer, uint32_t location) {
  return LIKELY(namer->locations && namer->locations[location].count)
             ? namer->locations[location]
             : name_location(namer, location);
}

uint32_t frame_namer_thread(struct frame_namer *namer, uint32_t thread) {
  const char *comm = profile_thread(namer->profile, thread)->comm;
  return add_frame(namer, FRAME_THREAD, comm[strspn(comm, " ")] ? comm : "[unnamed]", "");
}

uint32_t frame_namer_state(struct frame_namer *namer, const char *state) {
  return *state && strcmp(state, "running") != 0 ? add_frame(namer, FRAME_STATE, state, "")
                                                 : PROFILE_NONE;
}
