// Finds the files of a module, and proves that each belongs to it. Cheap places come first.
#pragma once

#include "symbols/elf_image.h"

// Zeroed is empty.
struct module_files {
  char *path;                                    // without " (deleted)"
  char build_id[ELF_BUILD_ID_MAX_BYTES * 2 + 1]; // or ""
  char **debug_dirs;                             // ends with NULL
  struct remote_file remote_debug_file;
  bool path_may_hang;
  struct blob debug_link;
  int failure; // why there is no `binary`

  // Each may be NULL. The last two are set by the functions below.
  struct elf_image *binary;
  struct elf_image *debug;  // the separate debug file
  struct elf_image *shared; // where dwz put what several debug files have in common
};

// Finds the binary. Returns 0, even if there is none, or -ENOMEM.
int module_files_open(struct module_files *files, const struct module_source *source,
                      const char *const *debug_dirs);
void module_files_free(struct module_files *files);

void module_files_find_debug(struct module_files *files);
// `user` is the image that has the DWARF.
void module_files_find_shared(struct module_files *files, struct elf_image *user);

// Each tries one place for split DWARF, counted from 0, and returns false if there is no such
// place.
// `*image` may still be NULL, or belong to another build. `folder`, the compiler's, may be NULL.
bool module_files_open_package(const struct module_files *files, size_t place,
                               struct elf_image **image);
bool module_files_open_split(const struct module_files *files, const char *folder, const char *name,
                             size_t place, struct elf_image **image);

// The ELF file inside .gnu_debugdata, which the caller frees; or NULL.
struct elf_image *module_files_unpack_mini_debug(struct module_files *files);
