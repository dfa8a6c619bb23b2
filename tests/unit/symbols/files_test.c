// Where a module's bytes come from, and what happens when they change.
#include "workshop.h"
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

// The same layout as "full", with other names.
#define BUILD_IMPOSTOR                                                                             \
  "gcc -g -O2 -Dhidden=hoaxed -Dinlined_outer=invented_name -o impostor $F/program.c"

static struct extent hidden;

static void build_program(void) {
  workshop_enter();
  shell("gcc -g -O2 -o full $F/program.c && strip -o bare full &&"
        "objcopy --only-keep-debug --compress-debug-sections full full.debug");
  hidden = extent_of("full", "hidden");
}

TestSuite(files, .init = build_program, .fini = workshop_leave);

static void place_by_id(const char *file, const char *owner) {
  const char *id = build_id_of(owner);
  shell("install -D %s debug/.build-id/%.2s/%s.debug", file, id, id + 2);
}

Test(files, a_local_path_counts_only_with_the_same_build_id) {
  AUTO_FREE char *path = realpath("full", NULL);
  struct module_source source = {path, build_id_of("full"), -1};
  EXPECT_NAME(open_source(&source, false), hidden.start, "hidden");
  expect_unnamed(open_source(&(struct module_source){path, "", -1}, false), hidden.start, "full",
                 hidden.start);

  shell(BUILD_IMPOSTOR " && mv impostor full");
  struct module_names *names = open_source(&source, false);
  expect_unnamed(names, hidden.start, "full", hidden.start);
  cr_expect_str_eq(module_names_problem(names), "the file was not found");
}

Test(files, a_stripped_local_copy_yields_to_the_targets) {
  AUTO_FREE char *path = realpath("bare", NULL);
  struct served_file served;
  struct module_source source = {path, build_id_of("full"), -1, serve(&served, "full")};
  EXPECT_NAME(open_source(&source, false), hidden.start, "hidden");
}

Test(files, a_deleted_file_keeps_its_base_name) {
  struct served_file served;
  struct module_source source = {"/srv/app (deleted)", "", -1, serve(&served, "bare")};
  expect_unnamed(open_source(&source, true), hidden.start + 3, "app", hidden.start);
}

Test(files, debug_file_by_build_id) {
  shell(BUILD_IMPOSTOR);
  place_by_id("impostor", "full");
  expect_unnamed(open_local("bare", true), hidden.start, "bare", hidden.start);

  place_by_id("full.debug", "full");
  cr_expect(has_stack(open_local("bare", true), hidden, C_STACK));
  struct module_names *names =
      open_source(&(struct module_source){"/absent", build_id_of("full"), -1}, true);
  cr_expect(has_stack(names, hidden, C_STACK));
  cr_expect_null(module_names_problem(names));
}

Test(files, debug_file_by_link_and_checksum) {
  shell("gcc -g -O2 -Wl,--build-id=none -o full $F/program.c &&"
        "objcopy --only-keep-debug full app.dbg &&"
        "objcopy --strip-all --add-gnu-debuglink=app.dbg full app && mv app.dbg kept");
  hidden = extent_of("full", "hidden");
  static const char *const places[] = {".", ".debug", "debug", "debug/$PWD"};
  for (size_t i = 0; i < ARRAY_SIZE(places); i++) {
    shell("install -D kept %s/app.dbg", places[i]);
    cr_expect(has_stack(open_local("app", true), hidden, C_STACK), "in %s", places[i]);
    shell("echo >>%s/app.dbg", places[i]);
    expect_unnamed(open_local("app", true), hidden.start, "app", hidden.start);
  }
}

Test(files, a_link_to_a_fifo_does_not_block) {
  shell("objcopy --add-gnu-debuglink=full.debug bare && rm full.debug && mkfifo full.debug");
  expect_unnamed(open_local("bare", true), hidden.start, "bare", hidden.start);
}

Test(files, debug_file_from_the_agent) {
  struct served_file binary, debug;
  struct module_source source = {"/absent", build_id_of("full"), -1, serve(&binary, "bare"),
                                 serve(&debug, "full.debug")};
  cr_expect(has_stack(open_source(&source, true), hidden, C_STACK));
  shell(BUILD_IMPOSTOR);
  source.debug_file = serve(&debug, "impostor");
  expect_unnamed(open_source(&source, true), hidden.start, "absent", hidden.start);
}

Test(files, a_large_remote_file_takes_few_reads_and_names_outlive_the_connection) {
  shell("echo '.text; .fill 20000000; .section .note.GNU-stack' >bulk.s &&"
        "gcc -g -O2 -o large $F/program.c bulk.s");
  struct served_file served;
  struct module_source source = {"/absent", "", -1, serve(&served, "large")};
  struct module_names *names = open_source(&source, true);
  cr_expect_leq(served.reads, 4, "%zu reads", served.reads);
  cr_expect_leq(served.bytes, 256 * KIB);
  served.is_cut_off = true;
  EXPECT_NAME(names, address_of("large", "hidden"), "hidden");
  cr_expect_str_eq(module_names_problem(names), "the file could not be read");
}

Test(files, a_rewritten_file_gives_no_wrong_names) {
  shell(BUILD_IMPOSTOR);
  static const char *const changes[] = {"cat impostor >app", "truncate -s 0 app"};
  for (size_t i = 0; i < ARRAY_SIZE(changes); i++) {
    shell("cp full app");
    struct served_file served;
    struct module_source source = {"/absent", build_id_of("full"), -1, serve(&served, "app")};
    struct module_names *before[] = {open_local("app", true), open_source(&source, true)};
    shell("%s", changes[i]);
    for (size_t k = 0; k < ARRAY_SIZE(before); k++) {
      for (uint64_t at = 0; at < hidden.size; at++)
        cr_assert_str_eq(stack_at(before[k], hidden.start + at), "hidden");
      cr_expect_not_null(module_names_problem(before[k]));
    }
    expect_unnamed(open_source(&source, true), hidden.start, "absent", hidden.start);
  }
}

Test(files, a_replaced_file_keeps_its_debug_info) {
  struct module_names *names = open_local("full", true);
  shell(BUILD_IMPOSTOR " && mv impostor full");
  cr_expect(has_stack(names, hidden, C_STACK));
}

Test(files, thousands_of_modules_need_few_descriptors) {
  cr_assert_eq(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}), 0);
  struct module_names *all[2000];
  for (size_t i = 0; i < ARRAY_SIZE(all); i++)
    all[i] = open_local("full", true);
  for (size_t i = 0; i < ARRAY_SIZE(all) - 1; i++)
    cr_assert(has_stack(all[i], hidden, C_STACK));

  // This one has no descriptor, and finds another file at its path.
  shell(BUILD_IMPOSTOR " && mv impostor full");
  struct module_names *last = all[ARRAY_SIZE(all) - 1];
  cr_expect(has_stack(last, hidden, "hidden") && !has_stack(last, hidden, "hidden;"));
  cr_expect_str_eq(module_names_problem(last), "the file has changed since it was loaded");
}

Test(files, a_file_that_is_not_elf_says_so) {
  shell("seq 100 >text");
  struct module_names *names = open_local("text", true);
  expect_unnamed(names, 0x10, "text", 0x10);
  cr_expect_str_eq(module_names_problem(names), "the file is not little-endian ELF");
}
