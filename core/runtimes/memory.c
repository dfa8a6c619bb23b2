#include "runtimes/memory.h"

#include "base/hash.h"
#include <errno.h>
#include <sys/uio.h>

enum {
  BLOCK_BYTES = 512, // divides any page
  BLOCK_COUNT = 128,
  BATCH_WORDS = 256,
};

static struct {
  uint32_t tid, reads_left;
  bool is_gone;
  uint64_t keys[BLOCK_COUNT]; // a block's address plus one
  uint8_t blocks[BLOCK_COUNT][BLOCK_BYTES];
} target;

void runtime_memory_open(uint32_t tid) {
  target.tid = tid;
  target.is_gone = false;
  runtime_memory_forget();
  runtime_memory_renew();
}

void runtime_memory_forget(void) {
  memset(target.keys, 0, sizeof target.keys);
}

void runtime_memory_renew(void) {
  target.reads_left = LIMIT_RUNTIME_READS;
}

bool runtime_memory_is_gone(void) {
  return target.is_gone;
}

static size_t read_ranges(void *to, size_t size, const struct iovec *ranges, size_t count) {
  ssize_t got = process_vm_readv((pid_t)target.tid, &(struct iovec){to, size}, 1, ranges, count, 0);
  target.is_gone |= got < 0 && errno == ESRCH;
  return got < 0 ? 0 : (size_t)got;
}

static bool read_directly(void *to, size_t size, uint64_t address) {
  return read_ranges(to, size, &(struct iovec){(void *)(uintptr_t)address, size}, 1) == size;
}

static bool read_through_blocks(uint8_t *to, size_t size, uint64_t address) {
  while (size) {
    uint64_t offset = address % BLOCK_BYTES, start = address - offset;
    size_t slot = hash_u64(start) % BLOCK_COUNT, part = MIN(size, BLOCK_BYTES - offset);
    if (target.keys[slot] != start + 1) {
      target.keys[slot] = 0;
      if (!start || !read_directly(target.blocks[slot], BLOCK_BYTES, start))
        return false;
      target.keys[slot] = start + 1;
    }
    memcpy(to, target.blocks[slot] + offset, part);
    to += part;
    address += part;
    size -= part;
  }
  return true;
}

long runtime_read(void *to, uint32_t size, uint64_t address) {
  uint32_t cost = 1 + size / BLOCK_BYTES;
  if (cost <= target.reads_left) {
    target.reads_left -= cost;
    if (size > BLOCK_BYTES ? read_directly(to, size, address)
                           : read_through_blocks(to, size, address))
      return 0;
  }
  memset(to, 0, size);
  return -EFAULT;
}

uint64_t runtime_read_uint(uint64_t address, uint32_t size) {
  uint64_t value = 0;
  runtime_read(&value, MIN(size, 8), address);
  return value;
}

bool runtime_read_text(char *out, size_t out_size, uint64_t address, uint64_t size) {
  size = MIN(size, out_size - 1);
  out[size] = 0;
  return runtime_read(out, (uint32_t)size, address) == 0;
}

void runtime_text_from_wide(char *out, size_t out_size, const void *characters, size_t count,
                            size_t width) {
  size_t size = 0;
  for (size_t i = 0; i < count && size + 4 < out_size; i++) {
    uint32_t code = 0;
    memcpy(&code, (const uint8_t *)characters + i * width, MIN(width, sizeof code));
    unsigned more = (unsigned)(code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    out[size++] = (char)(more ? 0xff80U >> more | code >> 6 * more : code);
    while (more--)
      out[size++] = (char)(0x80 | (code >> 6 * more & 0x3f));
  }
  out[size] = 0;
}

bool runtime_read_string(char *out, size_t out_size, uint64_t address) {
  size_t size = 0;
  do {
    size_t part = MIN(out_size - 1 - size, 64 - (address + size) % 64);
    if (!runtime_read_text(out + size, part + 1, address + size, part))
      return false;
    if (memchr(out + size, 0, part))
      break;
    size += part;
  } while (size < out_size - 1);
  return true;
}

void runtime_read_words(const uint64_t *addresses, uint64_t *words, size_t count) {
  for (size_t done = 0; done < count;) {
    struct iovec ranges[BATCH_WORDS];
    size_t batch = MIN(count - done, BATCH_WORDS);
    for (size_t i = 0; i < batch; i++)
      ranges[i] = (struct iovec){(void *)(uintptr_t)addresses[done + i], sizeof *words};
    size_t got = read_ranges(words + done, batch * sizeof *words, ranges, batch) / sizeof *words;
    done += got;
    if (got < batch)
      words[done++] = 0;
  }
}
