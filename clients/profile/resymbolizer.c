#include "profile/resymbolizer.h"

#include "base/array.h"
#include "base/log.h"
#include "profile/copier.h"
#include "profile/ranking.h"
#include "profile/symbolizer.h"
#include "symbols/elf_image.h"
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <sys/stat.h>

// Limit: files under `--debug-dir` that are opened to learn their build ids, besides those in
// `.build-id`. Past it: the rest are not considered.
#define LIMIT_DEBUG_DIR_FILES 100000U

enum {
  MODULES_SHOWN = 3
};

void resymbolizer_free(struct resymbolizer *resymbolizer) {
  for (size_t i = 0; i < resymbolizer->file_ids.count; i++)
    free(resymbolizer->files[i].path);
  for (size_t i = 0; i < resymbolizer->module_ids.count; i++)
    source_free(resymbolizer->modules[i].source);
  interner_free(&resymbolizer->file_ids);
  interner_free(&resymbolizer->module_ids);
  free(resymbolizer->files);
  free(resymbolizer->modules);
  overloads_free(&resymbolizer->overloads);
}

// Of several files with one build id, the largest is the one that has not been stripped.
static void consider_file(struct resymbolizer *resymbolizer, const char *path) {
  struct elf_image *image;
  if (elf_image_open(file_bytes_from_path(path), &image) < 0)
    return;
  uint32_t index = 0;
  int added = ARRAY_RESERVE(resymbolizer->files, resymbolizer->file_capacity,
                            resymbolizer->file_ids.count + 1)
                  ?: interner_add(&resymbolizer->file_ids, image->build_id, strlen(image->build_id),
                                  &index);
  uint64_t size = file_bytes_size(image->file);
  elf_image_free(image);
  if (added < 0 || (!added && resymbolizer->files[index].size >= size))
    return;
  if (!added)
    free(resymbolizer->files[index].path);
  resymbolizer->files[index] = (struct debug_file){strdup(path), size};
}

// The program is gone, and with it the link to its debug file, which may have any name.
static void search_folders(struct resymbolizer *resymbolizer) {
  char *const *folders = (char *const *)resymbolizer->options->debug_dirs;
  resymbolizer->has_searched = true;
  FTS *walk = folders ? fts_open(folders, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL) : NULL;
  size_t opened = 0;
  for (FTSENT *entry; walk && opened < LIMIT_DEBUG_DIR_FILES && (entry = fts_read(walk));)
    if (entry->fts_info == FTS_D && strcmp(entry->fts_name, ".build-id") == 0) {
      fts_set(walk, entry, FTS_SKIP);
    } else if (entry->fts_info == FTS_F || entry->fts_info == FTS_SL) {
      consider_file(resymbolizer, entry->fts_path);
      opened++;
    }
  if (walk)
    fts_close(walk);
}

static struct saved_module *module_for(struct resymbolizer *resymbolizer,
                                       const struct profile_mapping *mapping) {
  uint32_t index = 0, file;
  size_t id_size = strlen(mapping->build_id);
  int added = ARRAY_RESERVE(resymbolizer->modules, resymbolizer->module_capacity,
                            resymbolizer->module_ids.count + 1)
                  ?: interner_add(&resymbolizer->module_ids, mapping->build_id, id_size, &index);
  if (added <= 0)
    return added < 0 ? NULL : &resymbolizer->modules[index];
  if (!resymbolizer->has_searched)
    search_folders(resymbolizer);
  const char *path = interner_find(&resymbolizer->file_ids, mapping->build_id, id_size, &file)
                         ? resymbolizer->files[file].path
                         : NULL;
  AUTO_CLOSE int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  resymbolizer->modules[index] = (struct saved_module){
      source_open_saved(mapping->path, mapping->build_id, fd, resymbolizer->options)};
  return &resymbolizer->modules[index];
}

uint32_t resymbolizer_add_location(struct resymbolizer *resymbolizer, struct profile *profile,
                                   const struct profile_location *location) {
  const struct profile_mapping *mapping =
      location->mapping == PROFILE_NONE ? NULL : profile_mapping(profile, location->mapping);
  const struct profile_function *function =
      profile_function(profile, location->lines[location->line_count - 1].function);
  // Where a mapping has a start, as in other tools' profiles, addresses are not the file's own.
  struct saved_module *module = resymbolizer->options && mapping && *mapping->build_id &&
                                        mapping->code == PROFILE_CODE_NATIVE && !mapping->start &&
                                        !mapping->offset && !*function->file
                                    ? module_for(resymbolizer, mapping)
                                    : NULL;
  bool was_unnamed = name_is_offset(function->name);
  resymbolizer->lacks_build_ids |= was_unnamed && !module;
  if (!module)
    return profile_add_location(profile, location);
  struct frame_name names[SOURCE_NAMES_MAX];
  size_t count = source_name(module->source, location->address, 0, names);
  for (size_t i = 0; i < count; i++)
    if (overloads_note(&resymbolizer->overloads, &names[i]))
      overloads_apply(&resymbolizer->overloads, &names[i]);
  const struct frame_name *found = &names[count - 1];
  module->has_unnamed_frames |= was_unnamed && found->is_unnamed;
  return !found->is_unnamed && (was_unnamed || *found->file)
             ? symbolizer_add_location(profile, location->mapping, location->address, names, count)
             : profile_add_location(profile, location);
}

void resymbolizer_explain(const struct resymbolizer *resymbolizer) {
  if (!resymbolizer->options || !resymbolizer->options->debug_dirs)
    return;
  if (resymbolizer->lacks_build_ids)
    log_info("--debug-dir cannot name frames that were saved without an address and a build id; "
             "sonde keeps those in .sonde, .html and pprof files");
  for (uint32_t i = 0, shown = 0; i < resymbolizer->module_ids.count && shown < MODULES_SHOWN;
       i++) {
    const struct saved_module *module = &resymbolizer->modules[i];
    if (module->has_unnamed_frames && module->source) {
      log_info("found no debug file for %s, whose build id is %s", module->source->text,
               (const char *)interner_key(&resymbolizer->module_ids, i));
      shown++;
    }
  }
}

static uint32_t add_location(void *resymbolizer, struct profile *profile,
                             const struct profile_location *location) {
  return resymbolizer_add_location(resymbolizer, profile, location);
}

int profile_resymbolize(struct profile **profile, const struct symbol_options *options,
                        struct error *error) {
  CLEANUP(resymbolizer_free) struct resymbolizer resymbolizer = {options};
  profile_free(profile_copy_through(*profile, add_location, &resymbolizer)); // finds the overloads
  struct profile *named = profile_copy_through(*profile, add_location, &resymbolizer);
  if (!named)
    return ERROR(error, -ENOMEM, "out of memory");
  profile_free(*profile);
  *profile = named;
  resymbolizer_explain(&resymbolizer);
  return 0;
}
