#include "backends/probe/program.h"

#include "base/file.h"
#include "base/text.h"
#include "elf/elf_file.h"
#include "modules/locate.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

enum {
  ENVIRONMENT_BYTES = 2 * MIB,
  SCRIPT_LINE_BYTES = 256,
};

// A link in /proc, as seen from the process's root.
static void link_read(char out[static PATH_MAX], uint32_t pid, const char *link) {
  char root[PATH_MAX] = "", root_link[32], path[PATH_MAX] = "";
  snprintf(root_link, sizeof root_link, "/proc/%u/root", pid);
  if (readlink(root_link, root, sizeof root - 1) < 0 || readlink(link, path, sizeof path - 1) < 0)
    path[0] = 0;
  text_copy(out, PATH_MAX, path + (root[1] && text_starts_with(path, root) ? strlen(root) : 0));
}

static int open_as(uint32_t pid, const char *path) {
  char link[32], folder[PATH_MAX] = "", whole[2 * PATH_MAX];
  snprintf(link, sizeof link, "/proc/%u/cwd", pid);
  if (path[0] != '/')
    link_read(folder, pid, link);
  snprintf(whole, sizeof whole, "%s/%s", folder, path);
  AUTO_CLOSE int root_fd = locate_root(&(struct fs_view){{pid}});
  return root_fd < 0 ? root_fd : locate_file(root_fd, whole, true);
}

static int open_on_path(uint32_t pid, const char *name) {
  char path[2 * PATH_MAX], usual[] = "/bin:/usr/bin", *folders = usual;
  AUTO_BUFFER struct buffer environment = {0};
  snprintf(path, sizeof path, "/proc/%u/environ", pid);
  AUTO_CLOSE int environment_fd = open(path, O_RDONLY | O_CLOEXEC);
  file_read_all(environment_fd, &environment, ENVIRONMENT_BYTES);
  buffer_text(&environment);
  for (size_t at = 0; !environment.failed && at < environment.size;) {
    char *variable = (char *)environment.data + at;
    folders = text_starts_with(variable, "PATH=") ? variable + strlen("PATH=") : folders;
    at += strlen(variable) + 1;
  }
  for (const char *folder; (folder = strsep(&folders, ":"));) {
    snprintf(path, sizeof path, "%s/%s", folder[0] ? folder : ".", name);
    AUTO_CLOSE int fd = open_as(pid, path);
    struct stat status;
    if (fd >= 0 && fstat(fd, &status) == 0 && status.st_mode & 0111)
      return fd_take(&fd);
  }
  return -ENOENT;
}

static void describe(uint32_t pid, int fd, struct buffer *out) {
  struct stat status;
  if (fd < 0 || fstat(fd, &status) < 0)
    return;
  struct program_file file = {status.st_dev, status.st_ino};
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  link_read(file.path, pid, link);
  buffer_append(out, &file, sizeof file);
}

int program_find_files(struct helper_data *request, struct helper_data *answer) {
  const struct program_request *wanted = (const void *)request->bytes.data;
  uint32_t pid = wanted->pid;
  AUTO_CLOSE int fd =
      strchr(wanted->name, '/') ? open_as(pid, wanted->name) : open_on_path(pid, wanted->name);
  char line[SCRIPT_LINE_BYTES + 1] = "";
  if (pread(fd, line, SCRIPT_LINE_BYTES, 0) > 2 && text_starts_with(line, "#!")) {
    char *interpreter = line + 2 + strspn(line + 2, " \t");
    interpreter[strcspn(interpreter, " \t\n")] = 0;
    fd_close(&fd);
    fd = open_as(pid, interpreter);
  }
  AUTO_ELF_FILE struct elf_file *elf = NULL;
  int result = fd < 0 ? fd : elf_file_open(fd, &elf);
  if (result < 0)
    return result;
  describe(pid, fd, &answer->bytes);
  char path[PATH_MAX] = "";
  struct elf_part loader = elf_segment_part(elf, elf_file_segment(elf, PT_INTERP));
  if (loader.bytes.size && loader.bytes.size < sizeof path &&
      file_range_read(&loader.bytes, 0, path, loader.bytes.size) == 0) {
    AUTO_CLOSE int loader_fd = open_as(pid, path);
    describe(pid, loader_fd, &answer->bytes);
  }
  return 0;
}
