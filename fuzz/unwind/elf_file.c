// The input is an ELF file, of which everything is asked.
#include "elf/elf_file.h"
#include "base/file.h"
#include "fuzz/harness.h"
#include <sys/mman.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  AUTO_CLOSE int fd = memfd_create("elf", 0);
  struct elf_file *file;
  if (file_write_all(fd, data, size) < 0 || elf_file_open(fd, &file) < 0)
    return 0;
  const uint8_t *id;
  size_t id_size = elf_file_build_id(file, &id);
  if (id_size && !memmem(data, size, id, id_size))
    abort();
  char link[32];
  if (elf_file_debug_link(file, link, sizeof link) && strchr(link, '/'))
    abort();
  uint64_t start, end, bias;
  struct elf_part part;
  if (elf_file_code_range(file, &start, &end) && elf_file_part_at(file, start, &part))
    elf_file_bias(file, 0x500000, 0x2000, part.bytes.offset & ~UINT64_C(0xfff), &bias);
  elf_file_is_program(file);
  elf_file_free(file);
  return 0;
}
