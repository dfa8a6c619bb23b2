#include "bench/harness.h"

#include "base/file.h"
#include "base/screen.h"
#include "base/sibling.h"
#include "base/text.h"
#include "bench/render.h"
#include "run/interrupts.h"
#include <errno.h>
#include <ftw.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>

struct bench_table *bench_table(struct bench *bench, const char *key, const char *title_format,
                                ...) {
  struct bench_table *table = bench_results_add(&bench->results);
  table->suite = bench->suite_name;
  TEXT_COPY(table->key, key);
  va_list arguments;
  va_start(arguments, title_format);
  vsnprintf(table->title, sizeof table->title, title_format, arguments);
  va_end(arguments);
  text_make_printable(table->title);
  return table;
}

void bench_show(struct bench *bench) {
  AUTO_BUFFER struct buffer text = {0};
  for (; *bench->unshown; bench->unshown = &(*bench->unshown)->next) {
    if (bench->unshown == &bench->results.first)
      bench_write_text_heading(&bench->results, &text);
    bench_write_text_table(*bench->unshown, &text);
  }
  if (bench->shows_progress)
    fputs("\033[K", stderr);
  if (bench->prints_text) {
    fputs(buffer_text(&text), stdout);
    fflush(stdout);
  }
}

void bench_progress(const struct bench *bench, const char *format, ...) {
  if (!bench->shows_progress)
    return;
  char text[56];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "\033[Ksonde: %s: %s\r", bench->suite_name, text);
}

int bench_rounds(struct bench *bench, size_t count, bench_case *run_case, void *context,
                 struct error *error) {
  for (unsigned round = 0; round < bench->rounds; round++)
    for (size_t i = 0; i < count; i++) {
      bench_progress(bench, "round %u of %u, case %zu of %zu", round + 1, bench->rounds, i + 1,
                     count);
      int result = run_case(bench, (i + round) % count, context, error);
      if (bench->interrupts->signal)
        return ERROR(error, -EINTR, "interrupted");
      if (result < 0)
        return result;
    }
  return 0;
}

struct bench_path bench_path(const struct bench *bench, const char *name_format, ...) {
  char name[NAME_MAX + 1];
  va_list arguments;
  va_start(arguments, name_format);
  vsnprintf(name, sizeof name, name_format, arguments);
  va_end(arguments);
  struct bench_path path;
  snprintf(path.text, sizeof path.text, "%s/%s", bench->scratch, name);
  return path;
}

static int remove_entry(const char *path, UNUSED const struct stat *status, UNUSED int kind,
                        UNUSED struct FTW *walk) {
  remove(path);
  return 0;
}

void bench_remove(const struct bench *bench, const char *name) {
  if (bench->scratch[0])
    nftw(bench_path(bench, "%s", name).text, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

uint64_t bench_file_size(const char *path) {
  struct stat status;
  return stat(path, &status) == 0 ? (uint64_t)status.st_size : 0;
}

static void describe_machine(char *out, size_t size) {
  char cpus[4096] = "";
  file_read_text(cpus, sizeof cpus, "/proc/cpuinfo");
  const char *model = strstr(cpus, "model name\t: ");
  model = model ? strchr(model, ':') + 2 : SONDE_ARCHITECTURE;
  struct utsname system = {0};
  uname(&system);
  snprintf(out, size, "%.*s, %ld CPUs, %.0f GiB, Linux %s, %s", (int)strcspn(model, "\n"), model,
           sysconf(_SC_NPROCESSORS_ONLN),
           (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE) / MIB / KIB,
           system.release, geteuid() == 0 ? "as root" : "as an ordinary user");
  text_make_printable(out);
}

int bench_open(struct bench *bench, struct error *error) {
  // In the portable archive, /proc/self/exe is the dynamic loader.
  if (sibling_find("sonde", bench->sonde, error) < 0 && !realpath("/proc/self/exe", bench->sonde))
    return ERROR(error, -errno, "cannot find this program through /proc/self/exe: %m");
  int result = sibling_find("sonded", bench->sonded, error);
  if (result < 0 && !program_find("sonded", bench->sonded))
    return result != -ENOENT
               ? result
               : ERROR(error, result, "cannot find sonded; it belongs next to sonde, or in PATH");
  bench->shows_progress = screen_is_at(STDERR_FILENO);
  bench->interrupts = interrupts_catch();
  bench->unshown = &bench->results.first;
  bench->results.rounds = bench->rounds;
  describe_machine(bench->results.machine, sizeof bench->results.machine);
  return 0;
}

void bench_close(struct bench *bench) {
  bench_results_free(&bench->results);
}

int bench_run_suite(struct bench *bench, const struct bench_suite *suite, struct error *error) {
  const char *parent = getenv("TMPDIR");
  parent = parent && parent[0] ? parent : "/tmp";
  char absolute[PATH_MAX];
  if (realpath(parent, absolute))
    snprintf(bench->scratch, sizeof bench->scratch, "%s/sonde-bench-XXXXXX", absolute);
  if (!bench->scratch[0] || !mkdtemp(bench->scratch)) {
    bench->scratch[0] = 0;
    return ERROR(error, -errno, "cannot make a scratch folder in %s: %m; set $TMPDIR", parent);
  }
  bench->suite_name = suite->name;
  mkdir(bench_path(bench, "cache").text, 0700);
  int result = suite->run(bench, error);
  bench_remove(bench, "");
  bench->scratch[0] = 0;
  for (struct bench_table *table = *bench->unshown; table && result < 0; table = table->next)
    bench_note(table, "The suite ended early, so rounds may be missing.");
  bench_show(bench);
  return result == 0 && bench_results_failed(&bench->results)
             ? ERROR(error, -ENOMEM, "out of memory")
             : result;
}
