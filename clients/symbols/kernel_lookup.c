#include "symbols/kernel_lookup.h"

#include "base/bpf_skeleton.h"
#include "base/table.h"
#include "base/text.h"
#include "symbols/kernel_question.h"

#include "kernel_lookup.skeleton.inc"

// Limit: kernel addresses whose names are remembered. Past it: code that is unloaded loses its
// name.
#define LIMIT_KERNEL_REMEMBERED_NAMES (64 * KIB)

struct kernel_lookup {
  struct naming *skeleton;
  struct kernel_question question;
  struct table names; // by address, as a module or a BPF program may be gone when asked for again
};

struct kernel_lookup *kernel_lookup_new(void) {
  struct kernel_lookup *lookup = calloc(1, sizeof *lookup);
  if (lookup && (lookup->skeleton = naming__open())) {
    memcpy((void *)lookup->skeleton->rodata->format, "%ps", sizeof "%ps");
    if (naming__load(lookup->skeleton) == 0)
      return lookup;
  }
  kernel_lookup_free(lookup);
  return NULL;
}

void kernel_lookup_free(struct kernel_lookup *lookup) {
  if (!lookup)
    return;
  naming__destroy(lookup->skeleton);
  TABLE_FOR_EACH (entry, &lookup->names)
    free(entry->value);
  table_free(&lookup->names);
  free(lookup);
}

// The kernel gives "NAME", "NAME [MODULE]", or the address if it has no name.
static const char *ask_kernel(struct kernel_lookup *lookup, uint64_t address) {
  struct kernel_question *question = &lookup->question;
  question->address = address;
  if (skeleton_run(lookup->skeleton->progs.sonde_name.prog_fd, question, sizeof *question) < 0)
    return NULL;
  question->name[strcspn(question->name, " ")] = 0;
  return question->name[0] && !text_starts_with(question->name, "0x") ? question->name : NULL;
}

const char *kernel_lookup_name(struct kernel_lookup *lookup, uint64_t address) {
  const char *known = table_get(&lookup->names, address), *name = ask_kernel(lookup, address);
  if (name && !known && lookup->names.count < LIMIT_KERNEL_REMEMBERED_NAMES) {
    char *copy = strdup(name);
    if (copy && table_put(&lookup->names, address, copy) < 0)
      free(copy);
  }
  return name ? name : known;
}
