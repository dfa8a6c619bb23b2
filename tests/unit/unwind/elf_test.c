#include "base/file.h"
#include "elf/elf_file.h"
#include "elf/symbols.h"
#include "program.h"
#include <criterion/criterion.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>

TestSuite(elf, .fini = program_remove);

static int file_of(const void *bytes, size_t size) {
  int fd = memfd_create("elf", 0);
  cr_assert_eq(file_write_all(fd, bytes, size), 0);
  return fd;
}

static int open_bytes(const void *bytes, size_t size) {
  AUTO_CLOSE int fd = file_of(bytes, size);
  struct elf_file *file;
  int result = elf_file_open(fd, &file);
  elf_file_free(file);
  return result;
}

static const Elf64_Ehdr plain_header = {
    .e_ident = {ELFMAG0, 'E', 'L', 'F', ELFCLASS64, ELFDATA2LSB},
    .e_type = ET_DYN,
    .e_phoff = sizeof(Elf64_Ehdr),
    .e_phentsize = sizeof(Elf64_Phdr),
};

Test(elf, tells_foreign_files_from_broken_ones) {
  Elf64_Ehdr header = plain_header;
  cr_expect_eq(open_bytes(&header, sizeof header), 0);
  cr_expect_eq(open_bytes("", 0), -ENOEXEC);
  cr_expect_eq(open_bytes("#!/bin/sh\n", 10), -ENOEXEC);
  cr_expect_eq(open_bytes(&header, 40), -EBADMSG);
  header.e_phnum = 1;
  cr_expect_eq(open_bytes(&header, sizeof header), -EBADMSG);
  header.e_ident[EI_CLASS] = ELFCLASS32;
  cr_expect_eq(open_bytes(&header, sizeof header), -ENOTSUP);
}

Test(elf, reads_the_build_id_and_the_debug_link) {
  AUTO_CLOSE int fd = open(program_build("gcc -Wl,--build-id=0x0102030405 $SOURCES && touch a.debug"
                                         " && objcopy --add-gnu-debuglink=a.debug program"),
                           O_RDONLY);
  struct elf_file *file;
  cr_assert_eq(elf_file_open(fd, &file), 0);
  cr_assert_eq(file->build_id_size, 5);
  cr_expect_arr_eq(file->build_id, "\1\2\3\4\5", 5);
  char name[8];
  cr_assert(elf_file_debug_link(file, name, sizeof name));
  cr_expect_str_eq(name, "a.debug");
  cr_expect_not(elf_file_debug_link(file, name, sizeof name - 1));
  elf_file_free(file);
}

Test(elf, refuses_a_debug_link_that_is_a_path) {
  AUTO_CLOSE int fd = open(program_build("gcc $SOURCES && printf '../a\\0\\0\\0\\0crc!' >link && "
                                         "objcopy --add-section .gnu_debuglink=link program"),
                           O_RDONLY);
  struct elf_file *file;
  cr_assert_eq(elf_file_open(fd, &file), 0);
  char name[64];
  cr_expect_not(elf_file_debug_link(file, name, sizeof name));
  elf_file_free(file);
}

// As lld lays a file out: each segment begins in the page where the last one ended.
Test(elf, finds_the_bias_of_segments_that_share_a_page) {
  struct {
    Elf64_Ehdr header;
    Elf64_Phdr segments[3];
  } image = {plain_header,
             {{PT_LOAD, PF_R, .p_offset = 0, .p_vaddr = 0, .p_filesz = 0xe00},
              {PT_LOAD, PF_R | PF_X, .p_offset = 0xe00, .p_vaddr = 0x1e00, .p_filesz = 0x300},
              {PT_LOAD, PF_R | PF_X, .p_offset = 0x1100, .p_vaddr = 0x9100, .p_filesz = 0x80}}};
  image.header.e_phnum = 3;
  AUTO_CLOSE int fd = file_of(&image, sizeof image);
  struct elf_file *file;
  cr_assert_eq(elf_file_open(fd, &file), 0);
  uint64_t bias = 0;
  cr_expect(elf_file_bias(file, 0x501000, 0x2000, 0, &bias) && bias == 0x500000);
  cr_expect(elf_file_bias(file, 0x509000, 0x1000, 0x1000, &bias) && bias == 0x500000);
  cr_expect_not(elf_file_bias(file, 0x509000, 0x1000, 0x2000, &bias));
  elf_file_free(file);
}

Test(elf, the_block_cache_reads_a_file_larger_than_itself) {
  enum {
    COUNT = 400000
  };
  AUTO_FREE uint32_t *numbers = malloc(COUNT * sizeof *numbers);
  for (uint32_t i = 0; i < COUNT; i++)
    numbers[i] = i;
  AUTO_CLOSE int fd = file_of(numbers, COUNT * sizeof *numbers);
  struct fd_source source = fd_source_make(fd);
  struct file_range range = {&source.source, 4, (COUNT - 1) * sizeof *numbers};
  struct block_cache *cache = block_cache_new();
  uint32_t out[700];
  for (uint64_t i = 0, at = 0; i < 5000; i++, at = (at + 77777) % (COUNT - 701))
    if (block_cache_read(cache, &range, at * 4, out, sizeof out).failed ||
        memcmp(out, numbers + at + 1, sizeof out) != 0)
      cr_assert_fail("wrong bytes at %lu", at);
  cr_expect(block_cache_read(cache, &range, range.size - 2, out, 4).failed);
  block_cache_free(cache);
}

Test(elf, finds_symbols_by_name_in_every_kind_of_table) {
  static const char *const builds[] = {"-Wl,--hash-style=gnu", "-Wl,--hash-style=sysv"};
  static const char *const names[] = {"v1", "absent", "v5000", "abort"};
  for (size_t i = 0; i < 2 * ARRAY_SIZE(builds); i++) {
    setenv("FLAGS", builds[i / 2], 1);
    AUTO_CLOSE int fd = open(
        program_build("(seq 5000 | sed 's/.*/char v&[&];/'; echo 'void abort(), *p = abort;') >v.c"
                      " && gcc -w -shared $FLAGS -o program v.c"),
        O_RDWR);
    if (i % 2) // no section headers
      cr_assert_eq(pwrite(fd, &(uint64_t){0}, 8, offsetof(Elf64_Ehdr, e_shoff)), 8);
    AUTO_ELF_FILE struct elf_file *file = NULL;
    cr_assert_eq(elf_file_open(fd, &file), 0);
    for (int is_dynamic = (int)(i % 2); is_dynamic < 2; is_dynamic++) {
      Elf64_Sym found[ARRAY_SIZE(names)] = {0};
      uint64_t position = 0;
      int result, slices = 0;
      while ((result = elf_symbols_find(file, is_dynamic ? SHT_DYNSYM : SHT_SYMTAB, names,
                                        ARRAY_SIZE(names), &position, found)) == -EINPROGRESS)
        slices++;
      cr_expect(result == 0 && slices == (is_dynamic && i < 2 ? 0 : 2), "%zu: %d", i, slices);
      cr_expect(found[0].st_size == 1 && found[2].st_size == 5000 && !found[1].st_name &&
                !found[3].st_name);
    }
  }
}
