#include "modules/module_file.h"

#include "base/hash.h"
#include "loop/timer.h"
#include "modules/locate.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

// Limit: pieces of files that helpers have fetched. Past it: the least recently used is dropped.
#define LIMIT_FETCHED_BYTES (2 * MIB)

enum {
  FETCH_BYTES = 32 * KIB,
  KEEP_MS = 2000, // after the last fetch
  MOST_RESIDENT_PAGES = 80,
};

struct piece {
  struct list link;
  const struct module_file *file;
  uint64_t offset, span; // as asked for; the file may have ended sooner
  struct buffer bytes;
};

struct read_request {
  struct file_identity identity;
  uint64_t offset, size;
  bool is_growing;
};

static struct list pieces = LIST_INITIALIZER(pieces); // the most recently used first
static size_t piece_bytes;
static struct loop_timer expiry;
static int last_wait;

static void piece_free(struct piece *piece) {
  list_remove(&piece->link);
  piece_bytes -= piece->span;
  buffer_free(&piece->bytes);
  free(piece);
  if (list_is_empty(&pieces))
    loop_timer_stop(&expiry);
}

static void pieces_expire(struct loop_timer *timer UNUSED) {
  LIST_FOR_EACH (link, &pieces)
    piece_free(CONTAINER_OF(link, struct piece, link));
}

// -EAGAIN if no piece has them.
static ssize_t pieces_read(const struct module_file *file, void *out, size_t size,
                           uint64_t offset) {
  LIST_FOR_EACH (link, &pieces) {
    const struct piece *piece = CONTAINER_OF(link, struct piece, link);
    if (piece->file != file || offset < piece->offset ||
        offset + size > piece->offset + piece->span)
      continue;
    struct list *first = pieces.next;
    if (link != first) {
      list_remove(link);
      list_append(first, link);
    }
    size_t start = (size_t)MIN(offset - piece->offset, piece->bytes.size);
    size = MIN(size, piece->bytes.size - start);
    memcpy(out, piece->bytes.data + start, size);
    return (ssize_t)size;
  }
  return -EAGAIN;
}

static void fetched(struct helper_call *call, int result, struct helper_data *answer) {
  struct module_file *file = CONTAINER_OF(call, struct module_file, fetch);
  struct piece *piece = result < 0 ? NULL : malloc(sizeof *piece);
  if (!piece) {
    file->fetch_error = result < 0 ? result : -ENOMEM;
    return;
  }
  module_file_read_finish(file, answer);
  *piece = (struct piece){{0}, file, file->fetch_offset, file->fetch_size, answer->bytes};
  answer->bytes = (struct buffer){0};
  while (piece_bytes && piece_bytes + piece->span > LIMIT_FETCHED_BYTES)
    piece_free(CONTAINER_OF(pieces.previous, struct piece, link));
  piece_bytes += piece->span;
  list_append(pieces.next, &piece->link);
  loop_timer_set_in_ms(&expiry, KEEP_MS, pieces_expire);
}

// The kernel says that every page is resident to one who neither owns the file nor may write to it.
// The read then waits for a local disk at worst.
static bool is_resident(struct module_file *file, size_t size, uint64_t position) {
  if (!file->pages) {
    void *pages =
        mmap(NULL, file->identity.base + file->identity.size, PROT_NONE, MAP_PRIVATE, file->fd, 0);
    if (pages == MAP_FAILED) {
      file->access = FILE_READ_BY_HELPER;
      return false;
    }
    file->pages = pages;
  }
  size_t page_bytes = (size_t)getpagesize(), first = position / page_bytes;
  size_t count = (position + size - 1) / page_bytes + 1 - first;
  unsigned char states[MOST_RESIDENT_PAGES];
  if (count > ARRAY_SIZE(states) ||
      mincore((char *)file->pages + first * page_bytes, count * page_bytes, states) < 0)
    return false;
  while (count && states[count - 1] & 1)
    count--;
  return !count;
}

bool module_file_read_now(struct module_file *file, void *out, size_t size, uint64_t offset) {
  if (!size || offset > file->identity.size || size > file->identity.size - offset)
    return !size;
  uint64_t position = file->identity.base + offset;
  if (file->access == FILE_READ_NOWAIT) {
    long got = syscall(SYS_preadv2, file->fd, &(struct iovec){out, size}, 1L, position, 0L,
                       (long)RWF_NOWAIT);
    if (got >= 0 || errno == EAGAIN)
      return got == (long)size;
    file->access = FILE_READ_IF_RESIDENT;
  }
  return file->access == FILE_READ_IF_RESIDENT && !file->is_growing &&
         is_resident(file, size, position) &&
         pread(file->fd, out, size, (off_t)position) == (ssize_t)size;
}

static ssize_t source_read(struct elf_source *source, void *out, size_t size, uint64_t offset) {
  struct module_file *file = CONTAINER_OF(source, struct module_file, source);
  if (offset >= file->identity.size)
    return 0;
  size = (size_t)MIN(size, file->identity.size - offset);
  if (module_file_read_now(file, out, size, offset))
    return (ssize_t)size;
  ssize_t got = pieces_read(file, out, size, offset);
  if (got != -EAGAIN)
    return got;
  int result = file->fetch_error;
  if (!result && !helper_call_is_pending(&file->fetch)) {
    file->fetch_offset = offset / FETCH_BYTES * FETCH_BYTES;
    file->fetch_size =
        (offset + size + FETCH_BYTES - 1) / FETCH_BYTES * FETCH_BYTES - file->fetch_offset;
    result =
        module_file_read_start(file, &file->fetch, file->fetch_size, file->fetch_offset, fetched);
    if (result == 0 && !helper_call_is_pending(&file->fetch) && !(result = file->fetch_error))
      return pieces_read(file, out, size, offset);
  }
  file->fetch_error = 0;
  // These say nothing about the file, so nothing may be concluded from them.
  if (result == 0 || result == -ETIMEDOUT || result == -ENOBUFS || result == -EPIPE) {
    last_wait = result == 0 ? -EINPROGRESS : -ETIMEDOUT;
    return -EAGAIN;
  }
  return result;
}

int module_file_last_wait(void) {
  return last_wait;
}

void module_file_adopt(struct module_file *file, int fd, const struct file_identity *identity) {
  int flags = fcntl(fd, F_GETFL);
  *file = (struct module_file){fd, *identity, {source_read, file_serial_next()}};
  file->is_local = flags >= 0 && !(flags & O_PATH);
  file->access = file->is_local ? FILE_READ_NOWAIT : FILE_READ_BY_HELPER;
}

// The last close of a deleted file frees its blocks, and that of a detached mount unmounts it. The
// agent's root stays mounted, and most captures then need no new helper just to end.
static bool closes_at_once(const struct module_file *file) {
  struct file_identity now, root;
  if (!file->is_local || identity_read_cached(file->fd, &now) < 0 || !now.links)
    return false;
  AUTO_CLOSE int fd = open("/", O_PATH | O_CLOEXEC);
  return fd >= 0 && identity_read_cached(fd, &root) == -ENOEXEC && root.device == now.device;
}

void module_file_close(struct module_file *file) {
  helper_call_cancel(&file->fetch);
  helper_call_cancel(&file->digest_call);
  LIST_FOR_EACH (link, &pieces)
    if (CONTAINER_OF(link, struct piece, link)->file == file)
      piece_free(CONTAINER_OF(link, struct piece, link));
  if (file->pages)
    munmap(file->pages, file->identity.base + file->identity.size);
  elf_file_free(file->elf);
  if (closes_at_once(file))
    fd_close(&file->fd);
  helper_close(&file->fd);
  *file = (struct module_file){.fd = -1};
}

bool module_file_is_untouched(const struct module_file *file) {
  struct file_identity now;
  return identity_read_cached(file->fd, &now) == 0 && identity_is_untouched(&file->identity, &now);
}

int module_file_call(const struct module_file *file, struct helper_call *call,
                     struct helper_request *request, helper_handler *handler) {
  int fd = fcntl(file->fd, F_DUPFD_CLOEXEC, 0);
  if (fd < 0)
    return -errno;
  helper_fds_add(&request->fds, fd);
  if (!request->key) {
    request->key =
        helper_key(HELPER_KEY_FILE, hash_u64(file->identity.device) ^ file->identity.inode);
    request->group = helper_key(HELPER_KEY_DEVICE, file->identity.device);
  }
  return helper_call_start(call, request, handler);
}

// Answers with the identity, then the bytes.
static int read_serve(struct helper_data *request, struct helper_data *answer) {
  struct read_request *asked = (void *)request->bytes.data;
  AUTO_CLOSE int fd = locate_reopen(request->fds.all[0]);
  uint8_t *room = buffer_reserve(&answer->bytes, sizeof asked->identity + asked->size);
  if (fd < 0 || !room)
    return fd < 0 ? fd : -ENOMEM;
  size_t done = 0;
  for (ssize_t got = 1; got && done < asked->size; done += (size_t)got) {
    got = pread(fd, room + sizeof asked->identity + done, asked->size - done,
                (off_t)(asked->identity.base + asked->offset + done));
    if (got < 0)
      return errno == EAGAIN ? -EIO : -errno;
  }
  // Afterwards, so that no byte of a rewrite gets through.
  int result = asked->is_growing ? 0 : identity_verify(fd, &asked->identity);
  memcpy(room, &asked->identity, sizeof asked->identity);
  answer->bytes.size = result < 0 ? 0 : sizeof asked->identity + done;
  return result;
}

int module_file_read_start(const struct module_file *file, struct helper_call *call, size_t size,
                           uint64_t offset, helper_handler *handler) {
  struct read_request asked = {file->identity, offset, size, file->is_growing};
  return module_file_call(file, call, &(struct helper_request){read_serve, &asked, sizeof asked},
                          handler);
}

void module_file_read_finish(struct module_file *file, struct helper_data *answer) {
  struct file_identity verified;
  memcpy(&verified, answer->bytes.data, sizeof verified);
  buffer_consume(&answer->bytes, sizeof verified);
  if (file->is_growing)
    return;
  file->identity.modified_ns = verified.modified_ns;
  file->identity.changed_ns = verified.changed_ns;
}

static int digest_serve(struct helper_data *request, struct helper_data *answer) {
  struct file_identity *identity = (void *)request->bytes.data, digested = *identity;
  AUTO_CLOSE int fd = locate_reopen(request->fds.all[0]);
  identity_take_digest(fd, &digested);
  buffer_append(&answer->bytes, &digested.digest, sizeof digested.digest);
  return identity_verify(fd, identity);
}

static void digested(struct helper_call *call, int result, struct helper_data *answer) {
  struct module_file *file = CONTAINER_OF(call, struct module_file, digest_call);
  if (result == 0)
    memcpy(&file->identity.digest, answer->bytes.data, sizeof file->identity.digest);
}

void module_file_learn_digest(struct module_file *file) {
  module_file_call(file, &file->digest_call,
                   &(struct helper_request){digest_serve, &file->identity, sizeof file->identity},
                   digested);
}
