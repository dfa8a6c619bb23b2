#include "base/file.h"
#include "formats/stream_file.h"
#include <criterion/criterion.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

static char folder[] = "/tmp/sonde-stream-XXXXXX";
static struct stream_file file;
static struct error error;

static void set_up(void) {
  cr_assert(mkdtemp(folder) && chdir(folder) == 0);
  AUTO_CLOSE int fd = open("old", O_WRONLY | O_CREAT, 0600);
  cr_assert_eq(file_write_all(fd, "before", 6), 0);
}

// The folder can be removed only if no temporary file was left in it.
static void tear_down(void) {
  stream_file_close(&file);
  unlink("old");
  unlink("link");
  if (rmdir(folder) < 0)
    abort();
}

TestSuite(stream_file, .init = set_up, .fini = tear_down);

static const char *contents(void) {
  static char text[32];
  file_read_text(text, sizeof text, "old");
  return text;
}

static void write_some(const char *path) {
  cr_assert_eq(stream_file_open(&file, path, &error), 0);
  buffer_append_text(&file.pending, "one ");
  cr_assert_eq(stream_file_flush(&file), 0);
  buffer_append_text(&file.pending, "two");
  cr_assert_str_eq(contents(), "before");
}

Test(stream_file, replaces_a_file_only_at_the_end_and_keeps_its_mode) {
  write_some("old");
  cr_assert_eq(stream_file_commit(&file, &error), 0);
  cr_assert_str_eq(contents(), "one two");
  struct stat status;
  cr_assert(stat("old", &status) == 0 && (status.st_mode & 0777) == 0600);
}

Test(stream_file, writes_through_a_symbolic_link) {
  cr_assert_eq(symlink("old", "link"), 0);
  write_some("link");
  cr_assert_eq(stream_file_commit(&file, &error), 0);
  cr_assert_str_eq(contents(), "one two");
}

Test(stream_file, a_failed_write_leaves_the_old_file) {
  write_some("old");
  signal(SIGXFSZ, SIG_IGN);
  struct rlimit before;
  getrlimit(RLIMIT_FSIZE, &before);
  setrlimit(RLIMIT_FSIZE, &(struct rlimit){5, before.rlim_max});
  int result = stream_file_commit(&file, &error);
  setrlimit(RLIMIT_FSIZE, &before);
  cr_assert_eq(result, -EFBIG);
  cr_assert_str_eq(error.message, "cannot write old: File too large");
  cr_assert_str_eq(contents(), "before");
}
