#include "bridges/llvm/linker.h"

#include "base/file.h"
#include "base/sibling.h"
#include "base/text.h"
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

// The protocol has no version field, and changes between releases.
static const unsigned known_versions[] = {22, 19, 14};

static bool version_is_known(uint64_t version) {
  for (size_t i = 0; i < ARRAY_SIZE(known_versions); i++)
    if (version == known_versions[i])
      return true;
  return false;
}

// Leaves 0 if the variable is not set.
static int version_from_environment(unsigned *version, struct error *error) {
  char copy[32];
  TEXT_COPY(copy, getenv("SONDE_LLVM") ?: "");
  const char *text = text_trim(copy);
  uint64_t number = 0;
  if (text[0] && (text_to_u64(text, UINT16_MAX, &number) < 0 || !version_is_known(number)))
    return ERROR(error, -EINVAL, "SONDE_LLVM is '%s'; it takes " LINKER_VERSIONS, text);
  *version = (unsigned)number;
  return 0;
}

static unsigned number_after(const char *text, const char *marker) {
  const char *found = strstr(text, marker);
  return found ? (unsigned)strtoul(found + strlen(marker), NULL, 10) : 0;
}

// Returns a pid or a negative errno. The child's standard output is `output_fd`.
static pid_t spawn(char *const *arguments, int output_fd) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output_fd, STDOUT_FILENO);
  pid_t pid;
  int failure = posix_spawnp(&pid, arguments[0], &actions, NULL, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  return failure ? -failure : pid;
}

// Asking costs as much as a link does, so a path such as /usr/lib/llvm-14/bin/... is believed.
static unsigned version_of_program(const char *program) {
  AUTO_FREE char *path = strchr(program, '/') ? realpath(program, NULL) : strdup(program);
  if (!path || !strstr(basename(path), "llvm-jitlink"))
    return 0;
  unsigned version = number_after(path, "/lib/llvm-");
  int ends[2];
  if (version || pipe2(ends, O_CLOEXEC) < 0)
    return version;
  pid_t pid = spawn((char *[]){path, (char *)"--version", NULL}, ends[1]);
  close(ends[1]);
  AUTO_BUFFER struct buffer output = {0};
  file_read_all(ends[0], &output, 64 * KIB);
  close(ends[0]);
  if (pid > 0)
    waitpid(pid, NULL, 0);
  return number_after(buffer_text(&output), "LLVM version ");
}

int linker_version(const char *program, unsigned *version, struct error *error) {
  int result = version_from_environment(version, error);
  if (result < 0 || *version)
    return result;
  *version = version_of_program(program);
  if (!*version)
    return ERROR(error, -EINVAL,
                 "cannot tell the linker's version; set SONDE_LLVM to " LINKER_VERSIONS);
  if (!version_is_known(*version))
    return ERROR(error, -EINVAL,
                 "the linker is LLVM %u, and sonde speaks the protocol of " LINKER_VERSIONS
                 "; set SONDE_LLVM to try one of them",
                 *version);
  return 0;
}

int linker_find(struct linker *linker, struct error *error) {
  *linker = (struct linker){.in_fd = -1, .out_fd = -1};
  unsigned wanted;
  if (version_from_environment(&wanted, error) < 0)
    return -EINVAL;
  static const char *const shapes[][2] = {{"/usr/lib/llvm-", "/bin/llvm-jitlink"},
                                          {"llvm-jitlink-", ""}};
  for (size_t i = 0; i < ARRAY_SIZE(known_versions) * ARRAY_SIZE(shapes); i++) {
    const char *const *shape = shapes[i % ARRAY_SIZE(shapes)];
    linker->version = known_versions[i / ARRAY_SIZE(shapes)];
    snprintf(linker->path, sizeof linker->path, "%s%u%s", shape[0], linker->version, shape[1]);
    if ((!wanted || wanted == linker->version) &&
        version_of_program(linker->path) == linker->version)
      return 0;
  }
  TEXT_COPY(linker->path, "llvm-jitlink");
  linker->version = version_of_program(linker->path);
  if (wanted ? linker->version == wanted : version_is_known(linker->version))
    return 0;
  if (wanted)
    return ERROR(error, -ENOENT,
                 "linking needs llvm-jitlink of LLVM %u; install the package llvm-%u", wanted,
                 wanted);
  return ERROR(error, -ENOENT,
               "linking needs llvm-jitlink of LLVM " LINKER_VERSIONS
               "; install the package llvm-%u",
               known_versions[0]);
}

struct handover {
  struct msghdr header;
  struct iovec part;
  char byte;
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))];
};

static void handover_init(struct handover *handover) {
  *handover = (struct handover){.header = {.msg_iov = &handover->part,
                                           .msg_iovlen = 1,
                                           .msg_control = handover->control,
                                           .msg_controllen = sizeof handover->control},
                                .part = {&handover->byte, 1}};
}

int linker_hand_over(int socket_fd, int in_fd, int out_fd) {
  struct handover handover;
  handover_init(&handover);
  struct cmsghdr *rights = (struct cmsghdr *)handover.control;
  *rights = (struct cmsghdr){CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  memcpy(CMSG_DATA(rights), (int[]){in_fd, out_fd}, 2 * sizeof(int));
  return sendmsg(socket_fd, &handover.header, MSG_NOSIGNAL) < 0 ? -errno : 0;
}

static int linker_take_over(struct linker *linker, int socket_fd) {
  struct handover handover;
  handover_init(&handover);
  const struct cmsghdr *rights = (struct cmsghdr *)handover.control;
  if (TEMP_FAILURE_RETRY(recvmsg(socket_fd, &handover.header, MSG_CMSG_CLOEXEC)) != 1 ||
      rights->cmsg_len != CMSG_LEN(2 * sizeof(int)))
    return -ECHILD;
  memcpy(&linker->in_fd, CMSG_DATA(rights), sizeof(int));
  memcpy(&linker->out_fd, CMSG_DATA(rights) + sizeof(int), sizeof(int));
  return 0;
}

static int executor_option(struct buffer *option, struct error *error) {
  char path[PATH_MAX];
  if (sibling_find("sonde-epc", path, error) < 0)
    return ERROR(error, -ENOENT, "%s; it belongs next to sonde", error->message);
  buffer_printf(option, "--oop-executor=%s", path);
  return 0;
}

int linker_start(struct linker *linker, char *const *objects, size_t count, struct error *error) {
  AUTO_BUFFER struct buffer option = {0};
  if (executor_option(&option, error) < 0)
    return -ENOENT;
  AUTO_FREE const char **arguments = calloc(count + 5, sizeof(char *));
  int ends[2];
  if (!arguments || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
    return ERROR(error, -errno, "cannot start %s: %m", linker->path);
  AUTO_CLOSE int ours = ends[0];
  // The debugger's copy of each object would cross the connection for nothing.
  const char *first[] = {linker->path, buffer_text(&option), "--debugger-support=false", "--"};
  memcpy(mempcpy(arguments, first, sizeof first), objects, count * sizeof(char *));

  char number[16];
  snprintf(number, sizeof number, "%d", ends[1]);
  fcntl(ends[1], F_SETFD, 0);
  setenv(LINKER_HANDOVER_VARIABLE, number, true);
  pid_t pid = spawn((char *const *)arguments, STDERR_FILENO);
  unsetenv(LINKER_HANDOVER_VARIABLE);
  close(ends[1]);
  if (pid < 0)
    return ERROR(error, pid, "cannot run %s: %s", linker->path, strerror(-pid));
  linker->pid = pid;
  return linker_take_over(linker, ours) < 0 ? ERROR(error, -ECHILD, "%s failed", linker->path) : 0;
}

void linker_stop(struct linker *linker, bool at_once) {
  if (!linker->pid)
    return;
  // Killed before it sees its descriptors close, it prints nothing.
  if (at_once)
    kill(linker->pid, SIGKILL);
  fd_close(&linker->in_fd);
  fd_close(&linker->out_fd);
  TEMP_FAILURE_RETRY(waitpid(linker->pid, NULL, 0));
  linker->pid = 0;
}
