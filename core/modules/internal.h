// What the files that make modules share.
#pragma once

#include "modules/inspect.h"
#include "modules/module.h"

struct inquiry {
  int pin_fd;
  struct file_identity pinned;
  struct module *known; // the last module with the same numbers
  size_t size;          // of the request, with its path
  struct inspect_request request;
  char path[];
};

struct inquiry *inquiry_new(const struct fs_view *view, const struct proc_mapping *mapping);
void inquiry_free(struct inquiry *inquiry);

// Whether a call's result says nothing about the file, so that it is worth repeating.
bool module_should_ask_again(struct module *module, int result);

struct module *module_new(sonde_ModuleKind kind, const char *path);
void module_set_missing(struct module *module, int error);
// From now on it only leads to `same`.
void module_forward(struct module *module, struct module *same);

// Modules are found by the numbers in their mappings, and by those of their opened files. Failing
// to add one only costs another look.
void module_index_by_mapping(struct module *module);
void module_index_by_file(struct module *module);
void module_unindex(const struct module *module);
struct module *module_find_by_mapping(const struct proc_mapping *mapping);
struct module *module_find_by_file(const struct file_identity *identity);
