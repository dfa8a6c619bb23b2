// probe-shapes FILE: for each function's address on standard input, prints where its probes would
// go, as "ADDRESS ENTRY HAS_UNKNOWN_EXITS RETURN...", or "ADDRESS" alone if it is refused. With a
// second argument they are return addresses, and it prints "ADDRESS SITE".
#include "backends/probe/exits.h"
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

static void print_address(const struct code_file *file, uint64_t offset) {
  uint64_t bias = 0;
  elf_file_bias(file->elf, offset, 1, offset, &bias);
  printf(" %" PRIx64, offset - bias);
}

int main(int argc, char **argv) {
  static struct function_shape shape;
  AUTO_CLOSE int fd = argc > 1 ? open(argv[1], O_RDONLY) : -1;
  struct fd_source source = fd_source_make(fd);
  struct code_file file = {0};
  if (fd < 0 || code_file_open_sources(&file, &source.source, NULL) < 0)
    return EXIT_FAILURE;
  for (char line[32]; fgets(line, sizeof line, stdin); putchar('\n')) {
    uint64_t address = strtoull(line, NULL, 16);
    printf("%" PRIx64, address);
    struct nearby_site site;
    if (argc > 2 && code_file_find_resumptions(&file, &address, 1, &site))
      print_address(&file, site.offset);
    if (argc > 2 || function_shape_find(&file, address, &shape))
      continue;
    print_address(&file, shape.quick_entry.offset);
    printf(" %d", shape.has_unknown_exits);
    for (size_t i = 0; i < shape.exit_count; i++)
      print_address(&file, shape.exits[i].offset);
  }
  code_file_close(&file);
  return EXIT_SUCCESS;
}
