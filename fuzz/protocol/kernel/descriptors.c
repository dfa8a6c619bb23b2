// Open files of every kind, and the calls that take any descriptor.
#include "fuzz/protocol/kernel/kernel.h"

#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/uio.h>

enum {
  LARGEST_FILE_BYTES = 16 * MIB
};

struct file *file_new(enum file_kind kind, int flags) {
  struct file *file = zeroed(sizeof *file);
  *file = (struct file){1, kind, flags};
  return file;
}

struct file *file_ref(struct file *file) {
  if (file)
    file->references++;
  return file;
}

void file_unref(struct file *file) {
  if (!file || --file->references)
    return;
  queues_close(file);
  node_unref(file->node);
  if (file->event)
    event_close(file->event);
  free(file);
}

int fd_install(struct file *file) {
  for (int fd = 0; fd < MAX_FDS; fd++)
    if (!kernel.current->fds[fd]) {
      kernel.current->fds[fd] = file;
      return fd;
    }
  file_unref(file);
  kernel.may_leave_traces = true;
  return refuse(EMFILE);
}

struct file *fd_file(int fd) {
  struct file *file = fd >= 0 && fd < MAX_FDS ? kernel.current->fds[fd] : NULL;
  REQUIRE(file || fd < 0, "descriptor %d was used after it was closed", fd);
  if (!file)
    errno = EBADF;
  return file;
}

size_t fd_count(const struct task *task) {
  size_t count = 0;
  for (int fd = 0; fd < MAX_FDS; fd++)
    count += task->fds[fd] != NULL;
  return count;
}

static bool process_has_ended(const struct task *process) {
  return process->life != TASK_ALIVE && task_threads(process) <= 1;
}

uint32_t file_poll(const struct file *file) {
  uint32_t events = 0;
  switch (file->kind) {
  case FILE_PIPE:
  case FILE_SOCKET:
    if (file->in && (file->in->first || (file->out && !file->in->has_writer)))
      events |= POLLIN;
    if (file->in && !file->in->has_writer)
      events |= POLLHUP;
    if (file->out && file->out->size < file->out->capacity)
      events |= POLLOUT;
    return events | (file->out && !file->out->has_reader ? POLLERR : 0);
  case FILE_SIGNALS:
    return kernel.child_signals != file->signals_read ? POLLIN : 0;
  case FILE_PROCESS:
    return process_has_ended(file->task) ? POLLIN : 0;
  case FILE_EVENT:
    return event_is_readable(file->event) ? POLLIN : 0;
  case FILE_TRACE_PAGES:
    return file->pages_read < kernel.trace_pages ? POLLIN : 0;
  default:
    return POLLIN | POLLOUT;
  }
}

uint64_t file_wakes(const struct file *file, uint32_t events) {
  switch (file->kind) {
  case FILE_SIGNALS:
    return kernel.child_signals;
  case FILE_EVENT:
    return event_wakes(file->event);
  case FILE_TRACE_PAGES:
    return kernel.trace_pages;
  default:
    return (file->in ? file->in->writes : 0) +
           (file->out && events & POLLOUT ? file->out->reads : 0);
  }
}

// A time, the size of the data, and then events that are all padding.
static ssize_t trace_page_read(struct file *file, void *out, size_t size) {
  if (file->pages_read == kernel.trace_pages || size < PAGE_BYTES)
    return -EAGAIN;
  uint64_t header[] = {kernel.now_ns, ++file->pages_read * 1000 % (PAGE_BYTES - 16)};
  memset(out, 0, PAGE_BYTES);
  memcpy(out, header, sizeof header);
  return PAGE_BYTES;
}

static ssize_t file_read_at(struct file *file, void *out, size_t size, uint64_t offset) {
  if (file->flags & O_PATH || (file->flags & O_ACCMODE) == O_WRONLY)
    return -EBADF;
  if (file->kind == FILE_MEMORY)
    return file->execs != file->task->execs ? 0 : process_copy(file->task, offset, out, NULL, size);
  if (!file->node || file->node->is_folder)
    return file->node ? -EISDIR : -ESPIPE;
  const struct bytes *content = &file->node->content;
  size = offset < content->size ? MIN(size, content->size - offset) : 0;
  if (size)
    memcpy(out, content->data + offset, size);
  return (ssize_t)size;
}

static ssize_t file_write_at(struct file *file, const void *data, size_t size, uint64_t offset) {
  if ((file->flags & O_ACCMODE) == O_RDONLY)
    return -EBADF;
  if (file->kind == FILE_MEMORY)
    return file->execs != file->task->execs ? 0
                                            : process_copy(file->task, offset, NULL, data, size);
  if (!file->node)
    return -ESPIPE;
  if (offset > LARGEST_FILE_BYTES || size > LARGEST_FILE_BYTES)
    return -ENOSPC;
  struct node *node = file->node;
  if (strcmp(node->path, "/dev/log") == 0) {
    trace("%.*s", (int)size - 1, (const char *)data);
    return (ssize_t)size;
  }
  bool is_setting = strncmp(node->path, GATOR_PATH, strlen(GATOR_PATH)) == 0;
  bytes_resize(&node->content, MAX(is_setting ? 0 : node->content.size, offset + size));
  memcpy(node->content.data + offset, data, size);
  kernel.activity++;
  return (ssize_t)size;
}

ssize_t file_read(struct file *file, void *out, size_t size) {
  if (!file)
    return -EBADF;
  if (file->in)
    return queue_read(file->in, out, size, NULL);
  if (file->kind == FILE_EVENT)
    return event_read(file->event, out, size);
  if (file->kind == FILE_TRACE_PAGES)
    return trace_page_read(file, out, size);
  if (file->kind == FILE_SIGNALS) {
    if (!file_poll(file))
      return -EAGAIN;
    file->signals_read = kernel.child_signals;
    memcpy(out, &(struct signalfd_siginfo){SIGCHLD}, sizeof(struct signalfd_siginfo));
    return sizeof(struct signalfd_siginfo);
  }
  ssize_t got = file_read_at(file, out, size, file->offset);
  file->offset += (uint64_t)MAX(got, 0);
  return got;
}

ssize_t file_write(struct file *file, const void *data, size_t size) {
  if (!file)
    return -EBADF;
  if (file->out)
    return queue_write(file->out, data, size, NULL);
  ssize_t put =
      file_write_at(file, data, size,
                    file->node && file->flags & O_APPEND ? file->node->content.size : file->offset);
  file->offset += (uint64_t)MAX(put, 0);
  return put;
}

static bool is_readable(const void *file) {
  return file_poll(file) & (POLLIN | POLLHUP);
}

static bool is_writable(const void *file) {
  return file_poll(file) & (POLLOUT | POLLERR);
}

STAND_IN(ssize_t, read, int fd, void *out, size_t size) {
  struct file *file = fd_file(fd);
  if (!file || (file->node && call_fails()))
    return -1;
  if (file->in && !(file->flags & O_NONBLOCK))
    task_wait(is_readable, file);
  return libc_result(file_read(file, out, size));
}

STAND_IN(ssize_t, write, int fd, const void *data, size_t size) {
  struct file *file = fd_file(fd);
  if (!file || (file->node && fd > STDERR_FILENO && call_fails()))
    return -1;
  if (file->out && !(file->flags & O_NONBLOCK))
    task_wait(is_writable, file);
  return libc_result(file_write(file, data, size));
}

STAND_IN(ssize_t, readv, int fd, const struct iovec *parts, int count) {
  ssize_t total = 0;
  for (int i = 0; i < count; i++) {
    ssize_t got = fake_read(fd, parts[i].iov_base, parts[i].iov_len);
    if (got <= 0)
      return total ? total : got;
    total += got;
  }
  return total;
}

STAND_IN(ssize_t, pread64, int fd, void *out, size_t size, off64_t offset) {
  struct file *file = fd_file(fd);
  if (!file || (file->node && call_fails()))
    return -1;
  return libc_result(file_read_at(file, out, size, (uint64_t)offset));
}

STAND_IN(ssize_t, pwrite64, int fd, const void *data, size_t size, off64_t offset) {
  struct file *file = fd_file(fd);
  if (!file || (file->node && call_fails()))
    return -1;
  return libc_result(file_write_at(file, data, size, (uint64_t)offset));
}

STAND_IN(off64_t, lseek64, int fd, off64_t offset, int whence) {
  struct file *file = fd_file(fd);
  if (!file || !file->node)
    return refuse(ESPIPE);
  uint64_t base = whence == SEEK_SET   ? 0
                  : whence == SEEK_CUR ? file->offset
                                       : file->node->content.size;
  file->offset = base + (uint64_t)offset;
  return (off64_t)file->offset;
}

STAND_IN(int, ftruncate64, int fd, off64_t size) {
  struct file *file = fd_file(fd);
  if (!file || call_fails())
    return -1;
  if (!file->node || (uint64_t)size > LARGEST_FILE_BYTES)
    return refuse(EFBIG);
  bytes_resize(&file->node->content, (size_t)size);
  return 0;
}

STAND_IN(int, close, int fd) {
  struct file *file = fd_file(fd);
  if (!file)
    return -1;
  kernel.current->fds[fd] = NULL;
  file_unref(file);
  return 0;
}

STAND_IN(int, fcntl64, int fd, int command, ...) {
  va_list list;
  va_start(list, command);
  uintptr_t argument = va_arg(list, uintptr_t);
  va_end(list);
  struct file *file = fd_file(fd);
  if (!file)
    return -1;
  if (command == F_DUPFD || command == F_DUPFD_CLOEXEC)
    return call_fails() ? -1 : fd_install(file_ref(file));
  if (command == F_SETFL)
    file->flags = (file->flags & ~O_NONBLOCK) | ((int)argument & O_NONBLOCK);
  return command == F_GETFL ? file->flags : 0;
}

STAND_IN(int, ioctl, int fd, unsigned long request, ...) {
  va_list list;
  va_start(list, request);
  uintptr_t argument = va_arg(list, uintptr_t);
  va_end(list);
  struct file *file = fd_file(fd);
  if (!file)
    return -1;
  if (file->event)
    return event_control(file, request, argument);
  if (request != FIONREAD || !file->in)
    return refuse(ENOTTY);
  *(int *)argument = (int)file->in->size;
  return 0;
}

struct poll_set {
  struct pollfd *fds;
  nfds_t count;
  const struct task *task;
};

static int poll_set_scan(const struct poll_set *set) {
  int ready = 0;
  for (struct pollfd *entry = set->fds; entry < set->fds + set->count; entry++) {
    const struct file *file = entry->fd < 0 ? NULL : set->task->fds[entry->fd];
    entry->revents = (short)(file ? (int)file_poll(file) & (entry->events | POLLHUP | POLLERR) : 0);
    ready += entry->revents != 0;
  }
  return ready;
}

static bool poll_set_is_ready(const void *set) {
  return poll_set_scan(set);
}

STAND_IN(int, poll, struct pollfd *fds, nfds_t count, int timeout_ms) {
  struct poll_set set = {fds, count, kernel.current};
  if (timeout_ms)
    task_wait(poll_set_is_ready, &set);
  return poll_set_scan(&set);
}

STAND_IN(int, signalfd, int fd UNUSED, const sigset_t *set UNUSED, int flags) {
  return fd_install(file_new(FILE_SIGNALS, flags));
}
