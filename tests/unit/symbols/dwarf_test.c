// Source lines and inlined frames.
#include "base/buffer.h"
#include "workshop.h"
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

TestSuite(dwarf, .init = workshop_enter, .fini = workshop_leave);

#define CXX_STACK                                                                                  \
  "shop::Cart<int>::fill;shop::Cart<int>::add;shop::(anonymous namespace)::Till::ring"

// At every address of the function, the file and line of every frame must be those that
// llvm-symbolizer finds in `reference`, and the real function's name must not depend on lines.
static void expect_frames(const char *file, const char *reference, const char *symbol,
                          const char *stack) {
  struct extent function = extent_of(reference, symbol);
  struct module_names *names = open_local(file, true), *plain = open_local(file, false);
  AUTO_BUFFER struct buffer found = {0};
  for (uint64_t address = function.start; address < function.start + function.size; address++) {
    struct frame_name frames[16];
    size_t count = module_names_lookup(names, address, frames, ARRAY_SIZE(frames));
    for (size_t i = 0; i < count; i++)
      buffer_printf(&found, "%s:%" PRIu32 "\n", frames[i].file, frames[i].line);
    cr_assert_str_eq(frames[count - 1].name, stack_at(plain, address));
  }
  const char *wanted = shell("seq %" PRIu64 " %" PRIu64 " | llvm-symbolizer -e %s -f=none |"
                             "sed -n 's/:[0-9]*$//p'",
                             function.start, function.start + function.size - 1, reference);
  cr_expect_str_eq(buffer_text(&found), wanted, "%.300s\nis not\n%.300s", buffer_text(&found),
                   wanted);
  cr_expect(has_stack(names, function, stack), "no %s", stack);
  cr_expect_null(module_names_problem(names));
}

Test(dwarf, c_matches_llvm_symbolizer) {
  static const char *const builds[] = {
      "gcc -gdwarf-4",
      "gcc -gdwarf-5",
      "gcc -g -gdwarf64",
      "gcc -g -gz=zlib",
      "gcc -g -gz=zlib-gnu",
      "gcc -g -flto -rdynamic",
      // Only the other unit is in .debug_aranges.
      ("gcc -g -c $F/jumps.c && clang -g jumps.o"),
      "clang -gdwarf-4",
      "clang -gdwarf-5 -ffunction-sections -fuse-ld=lld",
  };
  for (size_t i = 0; i < ARRAY_SIZE(builds); i++) {
    shell("%s -O2 -o full $F/program.c", builds[i]);
    expect_frames("full", "full", "hidden", C_STACK);
  }
}

Test(dwarf, split_units_are_found_in_their_own_files_or_in_a_package) {
  static const char *const builds[][2] = {
      {"g++ -gdwarf-4", "dwp"},
      {"g++ -gdwarf-5", "llvm-dwp"},
      {"clang++ -gdwarf-4 -fno-split-dwarf-inlining", "llvm-dwp"},
      {"clang++ -gdwarf-5 -fno-split-dwarf-inlining", "llvm-dwp"},
  };
  for (size_t i = 0; i < ARRAY_SIZE(builds); i++) {
    for (int is_split = 0; is_split < 2; is_split++)
      shell("rm -f *.dw?; cc='%s -O2 %s'; $cc -c -x c -Dmain=other -o a.o $F/program.c && $cc -c "
            "-o b.o $F/program.cc && g++ -o %s a.o b.o",
            builds[i][0], is_split ? "-gsplit-dwarf" : "", is_split ? "split" : "full");
    for (int is_packaged = 0; is_packaged < 2; is_packaged++) {
      if (is_packaged)
        shell("%s -o split.dwp a.dwo b.dwo && rm *.dwo", builds[i][1]);
      expect_frames("split", "full", "hidden", C_STACK);
      expect_frames("split", "full", "shop::Cart<int>::fill", CXX_STACK);
    }
  }
}

Test(dwarf, a_split_unit_of_another_build_is_not_believed) {
  shell("gcc -g -O2 -gsplit-dwarf -c $F/program.c && gcc -o full program.o &&"
        "gcc -g -O2 -gsplit-dwarf -Dinlined_outer=other -c $F/program.c");
  struct extent hidden = extent_of("full", "hidden");
  cr_expect_not(has_stack(open_local("full", true), hidden, "hidden;"));
}

Test(dwarf, sections_may_be_compressed_with_zstd) {
  shell("gcc -g -O2 -o full $F/program.c && objcopy --compress-debug-sections=zstd full packed");
  expect_frames("packed", "full", "hidden", C_STACK);
}

Test(dwarf, inlined_cxx_has_qualified_names) {
  static const char *const compilers[] = {"g++", "clang++"};
  for (size_t i = 0; i < ARRAY_SIZE(compilers); i++) {
    shell("%s -g -O2 -o full $F/program.cc", compilers[i]);
    expect_frames("full", "full", "shop::Cart<int>::fill", CXX_STACK);
  }
}

Test(dwarf, inlined_rust_has_qualified_names) {
  static const char *const flags[] = {"", "-C symbol-mangling-version=v0"};
  for (size_t i = 0; i < ARRAY_SIZE(flags); i++) {
    shell("rustc -g -O %s -o full $F/program.rs", flags[i]);
    expect_frames("full", "full", "program::shop::fill", "program::shop::fill;program::shop::ring");
  }
}

Test(dwarf, go_matches_llvm_symbolizer) {
  shell("go build -o full $F/program.go");
  expect_frames("full", "full", "main.cold", "main.cold;main.ring");
}

Test(dwarf, follows_dwz_into_its_shared_file) {
  shell("g++ -g -O2 -o full $F/program.cc && cp full one && cp full two &&"
        "dwz -m common -M common one two && readelf -S one | grep debugaltlink");
  expect_frames("one", "full", "shop::Cart<int>::fill", CXX_STACK);

  // Another file at the link's path must not be believed.
  shell("gcc -g -O2 -o common $F/program.c");
  struct extent fill = extent_of("full", "shop::Cart<int>::fill");
  struct module_names *names = open_local("one", true);
  for (uint64_t i = 0; i < fill.size; i++)
    cr_assert_str_eq(stack_at(names, fill.start + i), "shop::Cart<int>::fill");
}

// Large enough that only the start of the compressed units is inflated at first.
Test(dwarf, reads_units_in_any_order) {
  shell(
      "for i in $(seq 1500); do echo \"enum { A$i, B$i, C$i } v$i; struct { int a, b, c; } s$i;\";"
      "done >filler.c && gcc -g -fcommon -c filler.c && gcc -g -O2 -c $F/program.c &&"
      "g++ -g -O2 -Dmain=other_main -c -o cart.o $F/program.cc &&"
      "g++ -o full program.o $(yes filler.o | head -12) cart.o &&"
      "objcopy --compress-debug-sections full packed");
  struct extent first = extent_of("full", "hidden");
  struct extent last = extent_of("full", "shop::Cart<int>::fill");
  static const char *const files[] = {"full", "packed"};
  for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
    struct module_names *forward = open_local(files[i], true), *back = open_local(files[i], true);
    cr_expect(has_stack(forward, first, C_STACK) && has_stack(forward, last, CXX_STACK));
    cr_expect(has_stack(back, last, CXX_STACK) && has_stack(back, first, C_STACK));
  }
}

Test(dwarf, an_inflated_section_is_kept_until_its_file_changes) {
  AUTO_FREE char *folder = realpath(".", NULL);
  setenv("XDG_CACHE_HOME", folder, 1);
  shell("seq 6000 | sed 's/.*/struct { int a, b, c; } s&;/' >filler.c && gcc -g -fcommon -c "
        "filler.c");
  static const char *const inner_names[] = {"inlined_inner", "changed_inner"};
  for (size_t i = 0; i < ARRAY_SIZE(inner_names); i++) {
    shell(
        "gcc -g -gz -O2 -Dinlined_inner=%s -o new filler.o filler.o $F/program.c && cat new >full",
        inner_names[i]);
    char stack[64];
    snprintf(stack, sizeof stack, "hidden;inlined_outer;%s", inner_names[i]);
    for (int times = 0; times < 2; times++)
      cr_expect(has_stack(open_local("full", true), extent_of("full", "hidden"), stack));
    cr_expect_str_eq(shell("ls sonde | wc -l; grep -c %s/sonde/ /proc/$PPID/maps", folder),
                     i ? "2\n2\n" : "1\n1\n");
  }
}

Test(dwarf, a_kept_section_is_not_used_if_it_is_damaged_or_open_to_others) {
  AUTO_FREE char *folder = realpath(".", NULL);
  setenv("XDG_CACHE_HOME", folder, 1);
  shell("seq 6000 | sed 's/.*/struct { int a, b, c; } s&;/' >filler.c && gcc -g -fcommon -c "
        "filler.c && gcc -g -gz -O2 -o full filler.o filler.o $F/program.c");
  struct extent hidden = extent_of("full", "hidden");
  cr_assert(has_stack(open_local("full", true), hidden, C_STACK));
  shell("cp sonde/* good && size=$(stat -c %%s good) && truncate -s 0 sonde/* && "
        "truncate -s $size sonde/*");
  cr_expect(has_stack(open_local("full", true), hidden, C_STACK));
  shell("cmp good sonde/* && chmod 777 sonde");
  cr_expect(has_stack(open_local("full", true), hidden, C_STACK));
  cr_expect_str_eq(shell("grep -v deleted /proc/$PPID/maps | grep %s/sonde/ | wc -l", folder),
                   "0\n");

  shell("rm -r sonde");
  struct rlimit limit;
  getrlimit(RLIMIT_FSIZE, &limit);
  setrlimit(RLIMIT_FSIZE, &(struct rlimit){64 * KIB, limit.rlim_max});
  cr_expect(has_stack(open_local("full", true), hidden, C_STACK));
  setrlimit(RLIMIT_FSIZE, &limit);
}

Test(dwarf, a_short_list_keeps_the_outer_frames_and_lines_can_be_left_out) {
  shell("gcc -g -O2 -o full $F/program.c");
  AUTO_CLOSE int fd = open("full", O_RDONLY);
  struct module_names *names = module_names_open(
      &(struct module_source){"full", "", fd},
      &(struct symbol_options){.source_lines = true, .inlined_frames_only = true});
  struct extent hidden = extent_of("full", "hidden");
  uint64_t address = hidden.start;
  while (strcmp(stack_at(names, address), C_STACK) != 0)
    cr_assert_lt(++address, hidden.start + hidden.size);
  struct frame_name frames[2];
  cr_assert_eq(module_names_lookup(names, address, frames, 2), 2);
  cr_expect_str_eq(frames[0].name, "inlined_outer");
  cr_expect_str_eq(frames[1].name, "hidden");
  cr_expect(frames[1].line == 0 && !frames[1].file[0]);
  module_names_free(names);
}

Test(dwarf, damage_costs_only_the_lines) {
  shell("gcc -g -O2 -o full $F/program.c && yes | head -c 500 >junk &&"
        "objcopy --update-section .debug_info=junk full damaged");
  struct module_names *names = open_local("damaged", true);
  cr_expect_str_eq(stack_at(names, address_of("full", "hidden")), "hidden");
  cr_expect_str_eq(module_names_problem(names), "the file is malformed or cut short");
}
