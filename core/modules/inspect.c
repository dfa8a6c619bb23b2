#include "modules/inspect.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/text.h"
#include "elf/elf_file.h"
#include "modules/loaded.h"
#include "modules/rescue.h"
#include <limits.h>
#include <stdio.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

// Limit: from the start of a library inside an archive to its code. Past it: it is taken for the
// output of a JIT compiler.
#define LIMIT_MEMBER_SEARCH_BYTES (64 * MIB)

// Its snapshots share a device number as well as their inode numbers.
#define BCACHEFS_MAGIC 0xca451a4eU

static struct inspect_request *request_of(struct helper_data *request) {
  struct inspect_request *asked = (void *)request->bytes.data;
  asked->mapping.path = (const char *)(asked + 1);
  return asked;
}

static int answer_add_file(struct helper_data *answer, int fd) {
  int held = locate_for_loop(fd);
  return held < 0 ? held : helper_fds_add(&answer->fds, held);
}

static int answer_finish(struct helper_data *answer, const struct inspection *found, int result) {
  buffer_append(&answer->bytes, found, sizeof *found);
  return result;
}

// A file with no name is a memfd, which its owner fills as it pleases, or can no longer be opened.
// A time in the future is from another machine's clock.
bool inspect_is_in_doubt(const struct inspect_request *request, const struct file_identity *file) {
  uint64_t time_ns = request->mapping.time_ns ? file->changed_ns : file->modified_ns;
  return file->links && request->since_unix_ns && time_ns > request->since_unix_ns &&
         time_ns <= clock_read_ns(CLOCK_REALTIME);
}

static bool has_unique_numbers(int fd, const struct file_identity *file,
                               const struct proc_mapping *mapping) {
  // Before Linux 6.8, a mapping of an overlay's file shows the numbers of the layer's disk.
  struct statfs system;
  return (file->device == mapping->device || major(mapping->device)) && fstatfs(fd, &system) == 0 &&
         (uint32_t)system.f_type != BCACHEFS_MAGIC;
}

int inspect_mapping(struct helper_data *request, struct helper_data *answer) {
  const struct inspect_request *asked = request_of(request);
  AUTO_CLOSE int pin_fd = helper_fds_take(&request->fds, 0);
  AUTO_CLOSE int fd = locate_mapped_file(&asked->view, &asked->mapping, pin_fd);
  struct inspection found = {0};
  int result = fd < 0 ? fd : identity_read(fd, &found.file);
  if (result < 0)
    return result;
  found.is_unique = has_unique_numbers(fd, &found.file, &asked->mapping);
  found.has_file = !identity_is_untouched(&asked->known, &found.file);
  if (found.has_file)
    identity_take_digest(fd, &found.file);
  else
    found.file.digest = asked->known.digest;
  found.is_rewritten = inspect_is_in_doubt(asked, &found.file) &&
                       !loaded_matches_file(&asked->view, &asked->mapping, fd, &found.file,
                                            asked->since_unix_ns, asked->mapping.time_ns);
  return answer_finish(answer, &found, found.has_file ? answer_add_file(answer, fd) : 0);
}

// With no build id to compare, the client checks the debug link's checksum.
static int debug_file_try(int root_fd, const char *path, const struct elf_file *elf,
                          const struct file_identity *identity) {
  AUTO_CLOSE int fd = locate_file(root_fd, path, true);
  AUTO_ELF_FILE struct elf_file *debug = NULL;
  struct file_identity found;
  if (fd < 0 || identity_read(fd, &found) < 0 ||
      (found.device == identity->device && found.inode == identity->inode) ||
      elf_file_open(fd, &debug) < 0 || debug->build_id_size != elf->build_id_size ||
      memcmp(debug->build_id, elf->build_id, elf->build_id_size) != 0)
    return -ENOENT;
  return fd_take(&fd);
}

// The same places as gdb.
int inspect_open_debug_file(const struct fs_view *view, const char *path, int fd,
                            const struct file_identity *identity) {
  struct part_source part = part_source_make(fd, identity->base);
  AUTO_ELF_FILE struct elf_file *elf = NULL;
  if (elf_file_open_source(&part.source, &elf) < 0)
    return -ENOENT;
  AUTO_CLOSE int root_fd = locate_root(view);
  char place[PATH_MAX + NAME_MAX + 32], name[NAME_MAX + 1];
  int found = -ENOENT;
  if (elf->build_id_size >= 2) {
    text_from_bytes_hex(name, elf->build_id, elf->build_id_size);
    snprintf(place, sizeof place, "/usr/lib/debug/.build-id/%.2s/%s.debug", name, name + 2);
    found = debug_file_try(root_fd, place, elf, identity);
  }
  const char *slash = strrchr(path, '/');
  if (found >= 0 || !slash || !elf_file_debug_link(elf, name, sizeof name))
    return found;
  static const char *const places[][2] = {{"", ""}, {"", "/.debug"}, {"/usr/lib/debug", ""}};
  for (size_t i = 0; found < 0 && i < ARRAY_SIZE(places); i++) {
    snprintf(place, sizeof place, "%s%.*s%s/%s", places[i][0], (int)(slash - path), path,
             places[i][1], name);
    found = debug_file_try(root_fd, place, elf, identity);
  }
  return found;
}

static int identify(int fd, struct file_identity *identity) {
  int result = identity_read(fd, identity);
  identity_take_digest(fd, identity);
  return result;
}

// A JIT compiler keeps writing to its cache, but one who copies over a library first empties it.
static bool may_change(int fd, const struct file_identity *before) {
  char magic[SELFMAG];
  return !before->links || (!before->digest && file_read_at(fd, magic, sizeof magic, 0) == 0 &&
                            memcmp(magic, ELFMAG, SELFMAG) != 0);
}

// By now the loader has mapped all of the file, which it may not have at the first record.
int inspect_for_frame(struct helper_data *request, struct helper_data *answer) {
  const struct inspect_request *asked = request_of(request);
  struct inspection found = {asked->known, .has_file = !request->fds.count};
  AUTO_CLOSE int fd = found.has_file ? rescue_file(&asked->view, &asked->mapping)
                                     : locate_reopen(request->fds.all[0]);
  if (fd < 0)
    return fd;
  int result = found.has_file ? identify(fd, &found.file) : identity_verify(fd, &found.file);
  if (result == -ESTALE && !found.file.base && may_change(fd, &found.file))
    result = identify(fd, &found.file);
  if (result < 0 || (found.has_file && (result = answer_add_file(answer, fd)) < 0))
    return result;
  AUTO_CLOSE int debug_fd =
      inspect_open_debug_file(&asked->view, asked->mapping.path, fd, &found.file);
  found.has_debug_file = debug_fd >= 0 && identify(debug_fd, &found.debug_file) == 0 &&
                         answer_add_file(answer, debug_fd) == 0;
  return answer_finish(answer, &found, 0);
}

static bool member_holds(int fd, uint64_t base, const struct proc_mapping *mapping) {
  struct part_source part = part_source_make(fd, base);
  AUTO_ELF_FILE struct elf_file *elf = NULL;
  uint64_t bias;
  return elf_file_open_source(&part.source, &elf) == 0 &&
         elf_file_bias(elf, mapping->start, mapping->end - mapping->start, mapping->offset - base,
                       &bias);
}

// To be mapped at all, a member has to be stored as it is, at the start of a page. So the format of
// the archive does not matter.
int inspect_member(struct helper_data *request, struct helper_data *answer) {
  const struct inspect_request *asked = request_of(request);
  AUTO_CLOSE int fd = locate_reopen(request->fds.all[0]);
  struct inspection found = {asked->known, .has_file = true};
  int result = fd < 0 ? fd : identity_verify(fd, &found.file);
  if (result < 0)
    return result;
  uint64_t offset = asked->mapping.offset, page_bytes = (uint64_t)getpagesize();
  for (uint64_t base = offset;
       base >= page_bytes && base < found.file.size && offset - base <= LIMIT_MEMBER_SEARCH_BYTES;
       base -= page_bytes)
    if (member_holds(fd, base, &asked->mapping)) {
      found.file.base = base;
      found.file.size -= base;
      identity_take_digest(fd, &found.file);
      return answer_finish(answer, &found, answer_add_file(answer, fd));
    }
  return -ENOEXEC;
}

// Anyone can write in /tmp, and an earlier process with the same pid may have left a map there.
int inspect_perf_map(struct helper_data *request, struct helper_data *answer) {
  const struct inspect_request *asked = request_of(request);
  struct inspection found = {.process_start_unix_ns = asked->since_unix_ns};
  AUTO_CLOSE int folder_fd = helper_fds_take(&request->fds, 0);
  bool is_first = folder_fd < 0;
  if (is_first) {
    proc_start_unix_ns(fs_view_pid(&asked->view), &found.process_start_unix_ns);
    AUTO_CLOSE int root_fd = locate_root(&asked->view);
    folder_fd = locate_folder(root_fd, "/tmp");
  }
  if (folder_fd < 0)
    return folder_fd;
  AUTO_CLOSE int fd = locate_file(folder_fd, strrchr(asked->mapping.path, '/'), false);
  const struct file_identity *map = &found.file;
  if (fd < 0 || identity_read(fd, &found.file) < 0 || map->links != 1 ||
      (map->owner_uid != asked->owner_uid && map->owner_uid != 0) ||
      map->modified_ns + 2 * NS_PER_S < found.process_start_unix_ns)
    found.file = asked->known;
  else if (map->device != asked->known.device || map->inode != asked->known.inode)
    found.has_file = answer_add_file(answer, fd) == 0;
  return answer_finish(answer, &found,
                       is_first ? helper_fds_add(&answer->fds, fd_take(&folder_fd)) : 0);
}
