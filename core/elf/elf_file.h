// The headers of an ELF file, which is untrusted. Opening costs the same whatever the file's size,
// and is all the reading that is done here unless a function says otherwise.
#pragma once

#include "elf/block_cache.h"
#include <elf.h>

// Limit: section headers read. Past it: later sections are not found.
#define LIMIT_ELF_SECTION_COUNT 4096U
// Limit: section names read. Past it: later sections are not found.
#define LIMIT_ELF_SECTION_NAMES_BYTES (64 * KIB)

enum {
  ELF_BUILD_ID_MAX_BYTES = 64
};

// 32-bit headers are widened. Nothing in it changes after it is opened.
struct elf_file {
  struct elf_source *source;
  size_t word_bytes;
  Elf64_Ehdr header;
  Elf64_Phdr *segments;
  Elf64_Shdr *sections;
  size_t segment_count, section_count;
  // The loader ignores section headers, so a program can run with bad ones. It then has none here,
  // and this is a negative errno.
  int section_error;
  char *section_names;
  size_t section_names_size;
  uint8_t build_id[ELF_BUILD_ID_MAX_BYTES];
  size_t build_id_size;
  struct fd_source own_source;
};

// Each borrows its first argument, which must outlive the result. Returns 0, -ENOEXEC for a file
// that is not ELF, -ENOTSUP for a 32-bit or big-endian one, -EBADMSG for a malformed one, -EAGAIN
// to be repeated when the source has its bytes, or another negative errno.
int elf_file_open(int fd, struct elf_file **file);
int elf_file_open_source(struct elf_source *source, struct elf_file **file);
// Also takes a 32-bit file.
int elf_file_open_any(struct elf_source *source, struct elf_file **file);
void elf_file_free(struct elf_file *file);

static inline void elf_file_release(struct elf_file **file) {
  elf_file_free(*file);
}

#define AUTO_ELF_FILE CLEANUP(elf_file_release)

// Reads the file name in .gnu_debuglink. False if there is none, or if it is not a plain name.
bool elf_file_debug_link(const struct elf_file *file, char *name, size_t name_size);

// For an executable mapping of `size` bytes of the file from `offset`, placed at `start`: what to
// subtract from an address in memory to get the file's own (link-time) address.
bool elf_file_bias(const struct elf_file *file, uint64_t start, uint64_t size, uint64_t offset,
                   uint64_t *bias);

// Whether the file is surely meant to be run. A library's entry point may mean nothing.
bool elf_file_is_program(const struct elf_file *file);

// Whether a file of `size` bytes holds all of every segment.
bool elf_file_is_whole(const struct elf_file *file, uint64_t size);

// The addresses from the first executable segment to the end of the last. False if there is none.
bool elf_file_code_range(const struct elf_file *file, uint64_t *start, uint64_t *end);

// The first that has bytes in the file, or NULL. Each accepts a NULL file.
const Elf64_Phdr *elf_file_segment(const struct elf_file *file, uint32_t type);
const Elf64_Shdr *elf_file_section(const struct elf_file *file, const char *name);
const Elf64_Shdr *elf_file_section_of_type(const struct elf_file *file, uint32_t type);

const char *elf_file_section_name(const struct elf_file *file, const Elf64_Shdr *section);

// Part of a file, and the address at which it is loaded.
struct elf_part {
  struct file_range bytes;
  uint64_t address;
};

// NULL gives an empty part. One that the file is too short for keeps its size, so reading it fails.
struct elf_part elf_segment_part(const struct elf_file *file, const Elf64_Phdr *segment);
struct elf_part elf_section_part(const struct elf_file *file, const Elf64_Shdr *section);

// From `address` to the end of the file's part of the loadable segment that holds it.
bool elf_file_part_at(const struct elf_file *file, uint64_t address, struct elf_part *part);

// Reads the values of `count` tags in PT_DYNAMIC; 0 for one that is not there. Returns 0 or a
// negative errno.
int elf_file_dynamic_values(const struct elf_file *file, const uint64_t *tags, size_t count,
                            uint64_t *values);
