#include "base/file.h"
#include "formats/output.h"
#include <criterion/criterion.h>
#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

enum {
  NOBODY = 65534
};

static char folder[] = "/tmp/sonde-output-XXXXXX";
static struct output_file *file;
static struct error error;

// Root could write anywhere, so the tests act as an ordinary user.
static void enter_folder(void) {
  cr_assert(geteuid() != 0 || seteuid(NOBODY) == 0);
  cr_assert(mkdtemp(folder) && chdir(folder) == 0);
}

static int remove_entry(const char *path, UNUSED const struct stat *status, UNUSED int type,
                        UNUSED struct FTW *place) {
  return remove(path);
}

static void remove_folder(void) {
  output_file_free(file);
  nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
  cr_assert_eq(seteuid(getuid()), 0);
}

TestSuite(output_file, .init = enter_folder, .fini = remove_folder);

static void begin(const char *path) {
  output_file_free(file);
  cr_assert_eq(output_file_open(path, &file, &error), 0, "%s", error.message);
}

static void finish(const char *text) {
  cr_assert_eq(output_file_commit(file, text, strlen(text), &error), 0, "%s", error.message);
}

static void save(const char *path, const char *text) {
  begin(path);
  finish(text);
}

static void expect_contents(const char *path, const char *expected) {
  char text[64];
  file_read_text(text, sizeof text, "%s", path);
  cr_expect_str_eq(text, expected);
}

static int entry_count(void) {
  DIR *listing = opendir(".");
  int count = -2;
  while (listing && readdir(listing))
    count++;
  if (listing)
    closedir(listing);
  return count;
}

static void expect_refusal(const char *path, const char *words) {
  struct output_file *refused;
  cr_expect_lt(output_file_open(path, &refused, &error), 0, "%s", path);
  cr_expect(strstr(error.message, words), "%s", error.message);
}

Test(output_file, nothing_is_visible_before_the_commit) {
  begin("x");
  cr_expect_eq(entry_count(), 0);
  finish("new");
  expect_contents("x", "new");
  cr_expect_eq(entry_count(), 1);
}

Test(output_file, an_existing_file_keeps_its_contents_until_the_commit_and_its_mode_after) {
  save("x", "older and longer");
  cr_assert_eq(chmod("x", 0640), 0);
  begin("x");
  expect_contents("x", "older and longer");
  finish("new");
  expect_contents("x", "new");
  struct stat status;
  cr_expect(stat("x", &status) == 0 && (status.st_mode & 0777) == 0640);
  cr_expect_eq(entry_count(), 1);
}

Test(output_file, death_in_the_middle_of_a_write_leaves_the_old_file_alone) {
  save("x", "old");
  begin("x");
  pid_t child = fork();
  if (child == 0) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4, 4});
    signal(SIGXFSZ, SIG_DFL);
    _exit(output_file_commit(file, "more than four bytes", 20, &error));
  }
  int status;
  cr_assert_eq(waitpid(child, &status, 0), child);
  cr_expect(WIFSIGNALED(status) && WTERMSIG(status) == SIGXFSZ);
  expect_contents("x", "old");
  cr_expect_eq(entry_count(), 1);
}

Test(output_file, bad_paths_are_refused_at_once_with_a_cure) {
  cr_assert(mkdir("locked", 0555) == 0 && symlink("loop", "loop") == 0);
  save("kept", "old");
  cr_assert_eq(chmod("kept", 0444), 0);
  expect_refusal("missing/x", "create the folder");
  expect_refusal("missing/", "create the folder");
  expect_refusal("locked", "it is a folder; name a file inside it");
  expect_refusal("locked/x", "that you may write to");
  expect_refusal("kept", "that you may write to");
  expect_refusal("loop", "choose another path");
  expect_refusal("", "name a file");
}

Test(output_file, links_are_followed_even_when_they_dangle) {
  cr_assert(mkdir("in", 0755) == 0 && symlink("in/second", "first") == 0 &&
            symlink("target", "in/second") == 0);
  save("first", "one");
  save("first", "two");
  expect_contents("in/target", "two");
  struct stat status;
  cr_expect(lstat("first", &status) == 0 && S_ISLNK(status.st_mode));
}

Test(output_file, a_fifo_may_get_its_reader_after_the_open) {
  cr_assert_eq(mkfifo("pipe", 0600), 0);
  begin("pipe");
  AUTO_CLOSE int reader = open("pipe", O_RDONLY | O_NONBLOCK);
  finish("data");
  char text[8] = "";
  cr_expect_eq(read(reader, text, sizeof text - 1), 4);
  cr_expect_eq(read(reader, text, 1), 0, "the writer has closed");
  cr_expect_str_eq(text, "data");
}

Test(output_file, a_device_is_written_and_never_replaced) {
  begin("/dev/full");
  cr_expect_lt(output_file_commit(file, "x", 1, &error), 0);
  cr_expect(strstr(error.message, "free some space"), "%s", error.message);
}

Test(output_file, the_extension_picks_the_format_in_any_letter_case) {
  cr_expect_not_null(profile_format_for("a.html", &error));
  cr_expect_eq(profile_format_for("A.HTML", &error), profile_format_for("a.html", &error));
  cr_expect_eq(profile_format_for("-", &error), profile_format_for("a.folded", &error));
  cr_expect_null(profile_format_for("a.gz", &error));
  cr_expect(strstr(error.message, ".pb.gz"));
  cr_expect_null(comparison_format_for("a.pb.gz", &error));
}
