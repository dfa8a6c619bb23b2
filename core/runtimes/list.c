#include "runtimes/list.h"

#include "runtimes/answer.h"
#include "runtimes/descriptors.h"
#include "runtimes/file.h"
#include "runtimes/memory.h"

static const struct runtime *const runtimes[RUNTIME_KIND_COUNT] = {
    [RUNTIME_PYTHON] = &python_runtime, [RUNTIME_HOTSPOT] = &hotspot_runtime,
    [RUNTIME_V8] = &v8_runtime,         [RUNTIME_RUBY] = &ruby_runtime,
    [RUNTIME_PHP] = &php_runtime,
};

const struct runtime *runtime_of_kind(enum runtime_kind kind) {
  return kind < RUNTIME_KIND_COUNT ? runtimes[kind] : NULL;
}

bool runtime_may_be_in(const char *path) {
  const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
  // A Python extension is named like `zlib.cpython-312-x86_64-linux-gnu.so`.
  if (!slash || strstr(name, ".cpython-"))
    return false;
  for (size_t i = 0; i < ARRAY_SIZE(runtimes); i++)
    if (runtimes[i] && strstr(name, runtimes[i]->library))
      return true;
  return !strstr(name, ".so");
}

static bool find_symbols(const struct runtime_file *file, const struct runtime *runtime,
                         struct runtime_symbol *symbols) {
  size_t count = 0;
  while (runtime->symbols[count])
    count++;
  runtime_file_symbols(file, runtime->symbols, 1, false, symbols);
  bool is_exported = symbols[0].address;
  if (is_exported || (runtime->section && elf_file_section(file->elf, runtime->section)))
    runtime_file_symbols(file, runtime->symbols, count, !is_exported, symbols);
  return symbols[0].address;
}

void runtime_recognize(const struct elf_file *elf, const struct runtime_mapping *mapping,
                       struct runtime_build *build) {
  struct runtime_file file = {elf, .name = mapping->name};
  *build = (struct runtime_build){0};
  if (!elf_file_bias(elf, mapping->start, mapping->size, mapping->offset, &file.bias))
    return;
  for (enum runtime_kind kind = 0; kind < RUNTIME_KIND_COUNT; kind++) {
    *build = (struct runtime_build){.bias = file.bias,
                                    .code_start = mapping->start,
                                    .code_end = mapping->start + mapping->size};
    if (runtimes[kind] && find_symbols(&file, runtimes[kind], build->symbols)) {
      build->kind = kind;
      runtimes[kind]->recognize(&file, build);
      runtime_memory_open(mapping->tid);
      if (build->is_known)
        runtime_attach(runtimes[kind], build);
      build->plan.kind = build->is_known ? build->plan.kind : RUNTIME_NONE;
      return;
    }
  }
}
