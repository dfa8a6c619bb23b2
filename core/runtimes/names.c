#include "runtimes/names.h"

#include "base/text.h"
#include "modules/module.h"
#include <stdio.h>

// Limit: names of runtimes' functions, over all processes. Past it: one language's are dropped, and
// read and sent again.
#define LIMIT_RUNTIME_NAMES_BYTES (4 * MIB)

static struct runtime_names languages[RUNTIME_KIND_COUNT];
static size_t total_bytes;

static void count_bytes(struct runtime_names *names, size_t bytes) {
  names->bytes += bytes;
  total_bytes += bytes;
}

static void start_over(struct runtime_names *names, struct module *module) {
  module_unref(names->module);
  table_free(&names->by_key);
  total_bytes -= names->bytes;
  *names = (struct runtime_names){names->runtime, module, .references = names->references};
}

struct runtime_names *runtime_names_ref(enum runtime_kind kind, const struct runtime *runtime) {
  struct runtime_names *names = &languages[kind];
  if (!names->module && !(names->module = module_for_runtime(runtime->language)))
    return NULL;
  names->runtime = runtime;
  names->references++;
  return names;
}

void runtime_names_unref(struct runtime_names *names) {
  if (!--names->references)
    start_over(names, NULL);
}

const struct runtime_names *runtime_names_trim(void) {
  if (LIKELY(total_bytes <= LIMIT_RUNTIME_NAMES_BYTES))
    return NULL;
  struct runtime_names *largest = languages;
  for (size_t i = 0; i < ARRAY_SIZE(languages); i++)
    largest = languages[i].bytes > largest->bytes ? &languages[i] : largest;
  struct module *module = module_for_runtime(largest->runtime->language);
  if (!module)
    return NULL;
  start_over(largest, module);
  return largest;
}

// A path can be in brackets, as in `<internal:/usr/lib/require.rb>` and `(eval at /srv/shop.rb:3)`.
static void label_with_file(char out[RUNTIME_NAME_BYTES], const char *name, const char *file) {
  const char *slash = strrchr(file, '/'), *base = slash && slash[1] ? slash + 1 : file;
  int size = (int)strlen(base);
  char last = base[size - 1];
  if (base != file && ((file[0] == '<' && last == '>') || (file[0] == '(' && last == ')')))
    size--;
  snprintf(out, RUNTIME_NAME_BYTES, "%s (%.*s)", name, size, base);
}

uint32_t runtime_names_add(struct runtime_names *names, const char *name, const char *file,
                           uint32_t first_line) {
  struct __attribute__((packed)) {
    uint32_t first_line;
    char texts[2 * RUNTIME_NAME_BYTES];
  } key;
  key.first_line = first_line;
  if (names->runtime->shows_file && file[0])
    label_with_file(key.texts, name, file);
  else
    text_copy(key.texts, RUNTIME_NAME_BYTES, name);
  text_make_printable(key.texts);
  char *path = key.texts + strlen(key.texts) + 1;
  text_copy(path, RUNTIME_NAME_BYTES, file);
  text_make_printable(path);

  size_t size = (size_t)(path + strlen(path) - (char *)&key);
  uint32_t number;
  int result = interner_add(&names->module->functions, &key, size, &number);
  count_bytes(names, result == 1 ? size + RUNTIME_ITEM_OVERHEAD_BYTES : 0);
  return result < 0 ? RUNTIME_NO_FUNCTION : number;
}

void runtime_names_remember(struct runtime_names *names, uint64_t key, uint32_t function) {
  size_t count = names->by_key.count;
  if (function != RUNTIME_NO_FUNCTION)
    table_put(&names->by_key, key, (void *)((uintptr_t)function + 1));
  count_bytes(names, (names->by_key.count - count) * RUNTIME_ITEM_OVERHEAD_BYTES);
}

uint32_t runtime_names_recall(const struct runtime_names *names, uint64_t key) {
  return (uint32_t)((uintptr_t)table_get(&names->by_key, key) - 1);
}
