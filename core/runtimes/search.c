#include "runtimes/search.h"

#include "runtimes/answer.h"
#include "runtimes/file.h"
#include "runtimes/list.h"
#include "runtimes/memory.h"
#include <errno.h>

bool runtime_may_be_in(const char *path) {
  const char *name = strrchr(path, '/');
  // A Python extension is named like `zlib.cpython-312-x86_64-linux-gnu.so`.
  if (!name || strstr(name, ".cpython-"))
    return false;
  for (enum runtime_kind kind = RUNTIME_NONE + 1; kind < RUNTIME_KIND_COUNT; kind++)
    if (strstr(name, runtime_of_kind(kind)->library))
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

static void recognize(const struct runtime_file *file, uint32_t tid, struct runtime_build *build) {
  for (enum runtime_kind kind = RUNTIME_NONE + 1; kind < RUNTIME_KIND_COUNT; kind++) {
    const struct runtime *runtime = runtime_of_kind(kind);
    memset(build->symbols, 0, sizeof build->symbols);
    if (!find_symbols(file, runtime, build->symbols))
      continue;
    build->kind = kind;
    runtime->recognize(file, build);
    runtime_memory_open(tid);
    if (build->is_known)
      runtime_attach(runtime, build);
    build->plan.kind = build->is_known ? build->plan.kind : RUNTIME_NONE;
    return;
  }
}

int runtime_search_mapping(const struct fs_view *view, const struct proc_mapping *mapping,
                           struct runtime_build *build) {
  *build = (struct runtime_build){0};
  AUTO_CLOSE int fd = locate_mapped_file(view, mapping, -1);
  AUTO_ELF_FILE struct elf_file *elf = NULL;
  int result = fd < 0 ? fd : elf_file_open(fd, &elf);
  if (result < 0)
    return result == -ENOEXEC || result == -ENOTSUP ? 0 : result;
  struct runtime_file file = {elf, .name = strrchr(mapping->path, '/') + 1};
  uint64_t start, end;
  if (!elf_file_bias(elf, mapping->start, mapping->end - mapping->start, mapping->offset,
                     &file.bias) ||
      !elf_file_code_range(elf, &start, &end))
    return -ENOEXEC;
  // V8 maps a part of its code a second time, away from its variables.
  if (mapping->start > file.bias + start)
    return -ENOEXEC;
  *build = (struct runtime_build){
      .bias = file.bias, .code_start = file.bias + start, .code_end = file.bias + end};
  recognize(&file, view->ids[0], build);
  return 0;
}

int runtime_search_process(const struct fs_view *view, struct runtime_build *build) {
  *build = (struct runtime_build){0};
  AUTO_MAPS struct maps maps = {0};
  int result = maps_open(&maps, view->ids[0]);
  if (result < 0 || !maps.text.size)
    return result < 0 ? result : -ESRCH;
  for (struct proc_mapping mapping; !build->kind && maps_next(&maps, &mapping);) {
    if (!mapping.executable || !mapping.inode || !runtime_may_be_in(mapping.path))
      continue;
    int outcome = runtime_search_mapping(view, &mapping, build);
    result = outcome < 0 && outcome != -ENOEXEC ? outcome : result;
  }
  return build->kind ? 0 : result;
}
