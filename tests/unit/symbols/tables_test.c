// Names from the tables inside one file.
#include "base/buffer.h"
#include "workshop.h"
#include <string.h>

#define FOR_AARCH64 "clang --target=aarch64-linux-gnu -nostdlib -fuse-ld=lld"

TestSuite(tables, .init = workshop_enter, .fini = workshop_leave);

static void expect_only_exports_named(const char *full, const char *stripped) {
  struct module_names *names = open_local(stripped, false);
  struct extent hidden = extent_of(full, "hidden");
  EXPECT_NAME(names, address_of(full, "exported") + 1, "exported");
  expect_unnamed(names, hidden.start + hidden.size - 1, stripped, hidden.start);
  cr_expect_null(module_names_problem(names));
}

Test(tables, names_functions_whatever_the_linker) {
  static const char *const builds[] = {"gcc", "gcc -no-pie -fuse-ld=gold", "clang -fuse-ld=lld",
                                       "gcc -static", "musl-gcc -static"};
  for (size_t i = 0; i < ARRAY_SIZE(builds); i++) {
    shell("%s -O2 -o full $F/program.c", builds[i]);
    struct module_names *names = open_local("full", false);
    struct extent hidden = extent_of("full", "hidden");
    EXPECT_NAME(names, hidden.start, "hidden");
    EXPECT_NAME(names, hidden.start + hidden.size - 1, "hidden");
    EXPECT_NAME(names, address_of("full", "_start") + 10, "_start");
    cr_expect_str_neq(name_at(names, hidden.start + hidden.size), "hidden");
    cr_expect_null(module_names_problem(names));
  }
}

Test(tables, stripped_code_is_known_by_its_start) {
  static const char *const builds[] = {
      "gcc",
      "gcc -Wl,--hash-style=sysv",
      "clang --target=i386-linux-gnu -nostdlib -fuse-ld=lld",
      FOR_AARCH64,
  };
  for (size_t i = 0; i < ARRAY_SIZE(builds); i++) {
    shell("%s -O2 -shared -fPIC -o full $F/calls.c && llvm-strip -o bare full", builds[i]);
    expect_only_exports_named("full", "bare");
    shell("llvm-objcopy --strip-sections full bare");
    expect_only_exports_named("full", "bare");
  }
}

Test(tables, function_starts_also_come_from_debug_frame) {
  shell("gcc -O2 -g -gz -fno-asynchronous-unwind-tables -rdynamic -o full $F/program.c &&"
        "strip --keep-section=.debug_frame -o bare full");
  expect_only_exports_named("full", "bare");
}

static void expect_labels_named(const char *compiler) {
  shell("%s -shared -nostdlib -o full $F/labels.S && llvm-strip -o bare full", compiler);
  uint64_t bare = address_of("full", "bare"), ruled = address_of("full", "ruled");
  uint64_t sized = address_of("full", "sized"), last = address_of("full", "last");
  static const char *const files[] = {"full", "bare"};
  for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
    struct module_names *names = open_local(files[i], false);
    EXPECT_NAME(names, bare, "bare");
    EXPECT_NAME(names, ruled + 15, "ruled");
    expect_unnamed(names, ruled + 16, files[i], ruled + 16);
    expect_unnamed(names, ruled + 40, files[i], ruled + 32);
    EXPECT_NAME(names, sized + 12, "sized");
    expect_unnamed(names, sized + 20, files[i], sized + 20);
    EXPECT_NAME(names, sized + 32, "friendly");
    expect_unnamed(names, last + 20, files[i], last + 20);
  }
  EXPECT_NAME(open_local("full", false), bare + 15, "bare");
  // Stripping may have removed a function that starts in between.
  expect_unnamed(open_local("bare", false), bare + 15, "bare", bare + 15);
}

Test(tables, labels_do_not_swallow_their_neighbours) {
  expect_labels_named("gcc");
  expect_labels_named(FOR_AARCH64);
}

Test(tables, static_glibc_has_its_usual_names) {
  shell("gcc -O2 -static -o full $F/program.c");
  struct module_names *names = open_local("full", false);
  EXPECT_NAME(names, address_of("full", "__libc_malloc"), "malloc");
  EXPECT_NAME(names, address_of("full", "__libc_free"), "free");
  EXPECT_NAME(names, address_of("full", "__clock_gettime"), "clock_gettime");
}

Test(tables, mini_debug_info_adds_to_the_dynamic_symbols) {
  shell("gcc -O2 -rdynamic -o full $F/program.c && $F/add_mini_debug_info.sh full mini");
  struct module_names *names = open_local("mini", false);
  EXPECT_NAME(names, address_of("full", "hidden") + 1, "hidden");
  EXPECT_NAME(names, address_of("full", "exported") + 1, "exported");

  shell("head -c 100 mini.mini.xz >cut && objcopy --update-section .gnu_debugdata=cut mini");
  names = open_local("mini", false);
  EXPECT_NAME(names, address_of("full", "exported") + 1, "exported");
  cr_expect_str_eq(module_names_problem(names), "the file is malformed or cut short");
}

// Checks each stub that a disassembler names.
static void expect_stubs_named(const char *disassembler, const char *file, size_t min_count) {
  struct module_names *names = open_local(file, true);
  AUTO_FREE char *listing =
      strdup(shell("%s -d %s | sed -n 's/^\\([0-9a-f]*\\) <\\([a-z_]*@plt\\)>:$/\\1 \\2/p'",
                   disassembler, file));
  size_t count = 0;
  for (char *rest = listing, *line; (line = strsep(&rest, "\n")) && line[0]; count++) {
    uint64_t address = strtoull(line, &line, 16);
    EXPECT_NAME(names, address, line + 1);
    EXPECT_NAME(names, address + 7, line + 1);
  }
  cr_expect_geq(count, min_count);
}

Test(tables, plt_stubs_match_the_disassembler) {
  static const char *const builds[][2] = {
      {"gcc", "objdump"},
      {"gcc -Wl,-z,now -fuse-ld=gold", "objdump"},
#ifdef __x86_64__
      {"gcc -fcf-protection -Wl,-z,ibtplt", "objdump"},
#endif
      {"clang -fuse-ld=lld", "llvm-objdump"},
      {FOR_AARCH64, "llvm-objdump"},
      {FOR_AARCH64 " -mbranch-protection=standard", "llvm-objdump"},
  };
  for (size_t i = 0; i < ARRAY_SIZE(builds); i++) {
    shell("%s -O2 -shared -fPIC -s -o library $F/calls.c", builds[i][0]);
    expect_stubs_named(builds[i][1], "library", 2);
  }
}

Test(tables, stubs_of_indirect_functions_take_the_resolvers_name) {
  static const char *const linkers[] = {"bfd", "lld"};
  for (size_t i = 0; i < ARRAY_SIZE(linkers); i++) {
    shell("echo 'int main(int count, char **words) { return __builtin_strlen(*words); }' |"
          "gcc -static -fuse-ld=%s -o full -xc -",
          linkers[i]);
    const char *call =
        shell("objdump --disassemble=main full | awk '/\\t(call|bl)/ { print $(NF - 1) }'");
    uint64_t stub = strtoull(call, NULL, 16);
    EXPECT_NAME(open_local("full", false), stub, "strlen@plt");
  }
}

Test(tables, vdso_functions_name_what_they_jump_to) {
  static const char *const targets[] = {"x86_64-linux-gnu", "x86_64-linux-gnu -fcf-protection",
                                        "aarch64-linux-gnu -mbranch-protection=bti"};
  for (size_t i = 0; i < ARRAY_SIZE(targets); i++) {
    shell("clang --target=%s -O2 -shared -fPIC -nostdlib -fuse-ld=lld -o full $F/jumps.c &&"
          "llvm-strip -o bare full",
          targets[i]);
    struct served_file served;
    struct module_source source = {"[vdso]", "", -1, serve(&served, "bare")};
    struct module_names *names = open_source(&source, true);
    uint64_t inner = address_of("full", "read_clock");
    EXPECT_NAME(names, address_of("full", "clock_gettime"), "__vdso_clock_gettime");
    EXPECT_NAME(names, inner + 4, "__vdso_clock_gettime");
    expect_unnamed(open_local("bare", true), inner + 4, "bare", inner);
  }
}

static void expect_go_named(const char *environment, const char *flags) {
  shell("%s go build %s -o full $F/program.go && strip -o bare full", environment, flags);
  struct module_names *bare = open_local("bare", true);
  EXPECT_NAME(bare, address_of("full", "runtime.goexit") + 1, "runtime.goexit");
  struct extent cold = extent_of("full", "main.cold");
  AUTO_BUFFER struct buffer found = {0};
  for (uint64_t address = cold.start; address < cold.start + cold.size; address++) {
    struct frame_name frames[4];
    size_t count = module_names_lookup(bare, address, frames, ARRAY_SIZE(frames));
    for (size_t i = 0; i < count; i++)
      buffer_printf(&found, "%s\n%s:%u\n", frames[i].name, frames[i].file, frames[i].line);
  }
  cr_expect_str_eq(buffer_text(&found),
                   shell("seq %lu %lu | llvm-symbolizer -e full | sed -e 's/:[0-9]*$//' -e '/^$/d'",
                         cold.start, cold.start + cold.size - 1));
  cr_expect(has_stack(bare, cold, "main.cold;main.ring"));
}

Test(tables, stripped_go_has_names_lines_and_inlined_calls) {
  expect_go_named("", "");
}

Test(tables, stripped_go_from_a_c_linker_has_names_lines_and_inlined_calls) {
  expect_go_named("CGO_ENABLED=1", "-buildmode=pie -ldflags=-linkmode=external");
}

Test(tables, dwarf_names_functions_that_have_no_symbol) {
  shell("gcc -O2 -g -o full $F/program.c && strip --keep-section='.debug*' -o bare full");
  struct extent hidden = extent_of("full", "hidden");
  struct module_names *names = open_local("bare", false);
  for (uint64_t i = 0; i < hidden.size; i++)
    cr_assert_str_eq(stack_at(names, hidden.start + i), "hidden");
  cr_expect(has_stack(open_local("bare", true), hidden, C_STACK));
}

Test(tables, bad_section_headers_leave_the_dynamic_symbols) {
  shell("gcc -O2 -rdynamic -o full $F/program.c && head -c -100 full >cut");
  struct module_names *names = open_local("cut", true);
  EXPECT_NAME(names, address_of("full", "exported"), "exported");
  cr_expect_str_eq(module_names_problem(names), "the file is malformed or cut short");
}
