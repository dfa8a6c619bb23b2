#include "profile/maps_reader.h"

#include "base/text.h"
#include "modules/loaded.h"

enum {
  THREADS_TRIED = 16,
  // A program's own segments, between moved code and the next that is still mapped from its file.
  ANCHOR_SEARCH_MAPPINGS = 6,
};

bool mapping_is_anonymous(const struct proc_mapping *mapping) {
  if (strcmp(mapping->path, "[vdso]") == 0)
    return false;
  // Shared anonymous memory has a file behind it, by one of these names.
  return mapping->path[0] != '/' || !mapping->inode ||
         text_starts_with(mapping->path, "/dev/zero") || text_starts_with(mapping->path, "/SYSV") ||
         text_starts_with(mapping->path, "/anon_hugepage");
}

// libhugetlbfs uses a file that it deletes.
bool mapping_may_hold_moved_code(const struct proc_mapping *mapping) {
  return mapping_is_anonymous(mapping) ||
         (!mapping->offset && text_ends_with(mapping->path, " (deleted)"));
}

static void answer_add(struct buffer *answer, const struct proc_mapping *mapping, bool is_moved) {
  buffer_append_byte(answer, is_moved);
  buffer_append(answer, mapping, sizeof *mapping);
  buffer_append(answer, mapping->path, strlen(mapping->path) + 1);
}

void maps_reader_view(struct cursor *answer, struct fs_view *view) {
  const uint8_t *bytes = cursor_take(answer, sizeof *view);
  if (bytes)
    memcpy(view, bytes, sizeof *view);
}

bool maps_reader_next(struct cursor *answer, struct proc_mapping *mapping, bool *is_moved) {
  *is_moved = cursor_u8(answer);
  const uint8_t *bytes = cursor_take(answer, sizeof *mapping);
  if (!bytes)
    return false;
  memcpy(mapping, bytes, sizeof *mapping);
  mapping->path = cursor_string(answer);
  return true;
}

// A file's first mapping begins at its start. So if the next one that follows `copy` does not, the
// file's earlier parts were where `copy` is.
static bool find_moved_code(const struct fs_view *view, struct maps rest,
                            const struct proc_mapping *copy, struct proc_mapping *original) {
  struct proc_mapping next;
  for (int i = 0; i < ANCHOR_SEARCH_MAPPINGS && maps_next(&rest, &next); i++) {
    if (next.inode == copy->inode && next.inode)
      return false;
    if (!mapping_may_hold_moved_code(&next))
      return next.offset && loaded_find_moved_code(view, copy, &next, original);
  }
  return false;
}

// A thread that has exited shows no mappings, even while the rest of its process runs on.
static int maps_open_alive(struct maps *maps, struct fs_view *view) {
  uint32_t pid = fs_view_pid(view);
  CLEANUP(proc_ids_close) struct proc_ids threads = {.fd = -1};
  for (int tried = 0;; tried++) {
    int result = maps_open(maps, view->ids[0]);
    if (maps->text.size || (result < 0 && !proc_is_gone(result)))
      return result;
    maps_close(maps);
    if (tried == THREADS_TRIED || (!tried && proc_ids_open(&threads, pid) < 0) ||
        !(view->ids[0] = proc_ids_next(&threads)))
      return -ESRCH;
    view->ids[1] = view->ids[0] == pid ? 0 : pid;
  }
}

static int maps_serve(struct helper_data *request, struct helper_data *answer) {
  struct fs_view *view = (void *)request->bytes.data;
  AUTO_MAPS struct maps maps;
  int result = maps_open_alive(&maps, view);
  if (result < 0)
    return result;
  uint64_t start_unix_ns = 0;
  proc_start_unix_ns(fs_view_pid(view), &start_unix_ns);
  buffer_append(&answer->bytes, view, sizeof *view);
  for (struct proc_mapping mapping, original; maps_next(&maps, &mapping);) {
    if (!mapping.executable)
      continue;
    mapping.process_start_unix_ns = start_unix_ns;
    answer_add(&answer->bytes, &mapping, false);
    if (mapping_may_hold_moved_code(&mapping) && find_moved_code(view, maps, &mapping, &original))
      answer_add(&answer->bytes, &original, true);
  }
  return 0;
}

int maps_reader_start(struct helper_call *call, const struct fs_view *view,
                      helper_handler *handler) {
  struct helper_request request = {maps_serve, view, sizeof *view,
                                   helper_key(HELPER_KEY_PROCESS, fs_view_pid(view))};
  return fs_view_pid(view) ? helper_call_start(call, &request, handler) : -ESRCH;
}
