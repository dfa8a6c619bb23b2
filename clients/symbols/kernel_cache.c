#include "symbols/kernel_cache.h"

#include "base/file.h"
#include "symbols/cache.h"
#include <string.h>
#include <sys/mman.h>

// Limit: boots whose symbols the client keeps. Past it: the oldest is deleted.
#define LIMIT_KERNEL_CACHE_FILES 8U

static const char magic[8] = {'s', 'o', 'n', 'd', 'e', 'k', 's', '1'};

// Followed by the symbols, then the names.
struct header {
  char magic[8];
  uint64_t count, names_size, image_start, image_end;
};

// It comes from the agent, and becomes part of a path.
static bool is_boot_id(const char *text) {
  return text[0] && !text[strspn(text, "0123456789abcdef-")];
}

bool kernel_cache_load(const char *boot_id, struct kernel_symbols *symbols) {
  uint64_t size = 0;
  AUTO_CLOSE int fd = is_boot_id(boot_id) ? cache_open("kernel", boot_id, &size) : -1;
  struct header header;
  if (fd < 0 || file_read_at(fd, &header, sizeof header, 0) < 0 ||
      memcmp(header.magic, magic, sizeof magic) != 0 || header.count > LIMIT_KERNEL_SYMBOL_BYTES ||
      header.names_size > LIMIT_KERNEL_SYMBOL_BYTES ||
      size != sizeof header + header.count * sizeof *symbols->symbols + header.names_size)
    return false;
  char *bytes = mmap(NULL, (size_t)size, PROT_READ, MAP_PRIVATE, fd, 0);
  if (bytes == MAP_FAILED)
    return false;
  *symbols = (struct kernel_symbols){
      .symbols = (const struct kernel_symbol *)(void *)(bytes + sizeof header),
      .count = header.count,
      .names = bytes + size - header.names_size,
      .names_size = header.names_size,
      .image_start = header.image_start,
      .image_end = header.image_end,
      .mapping = bytes,
      .mapping_size = (size_t)size,
  };
  if (bytes[size - 1] != 0)
    kernel_symbols_free(symbols);
  return symbols->count != 0;
}

void kernel_cache_store(const char *boot_id, const struct kernel_symbols *symbols) {
  struct header header = {"", symbols->count, symbols->names_size, symbols->image_start,
                          symbols->image_end};
  memcpy(header.magic, magic, sizeof magic);
  const struct iovec parts[] = {
      {&header, sizeof header},
      {(void *)symbols->symbols, symbols->count * sizeof *symbols->symbols},
      {(void *)symbols->names, symbols->names_size}};
  if (symbols->image_end && is_boot_id(boot_id))
    cache_store("kernel", boot_id, parts, ARRAY_SIZE(parts), LIMIT_KERNEL_CACHE_FILES);
}
