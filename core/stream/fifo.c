#include "stream/fifo.h"

#include <string.h>

enum {
  // Enough for a burst. Fresh memory for each would cost more in page faults than the copying does.
  SPARE_BLOCKS = 32
};

struct fifo_block {
  struct fifo_block *next;
  size_t start, end;
  uint8_t bytes[64 * KIB];
};

static void blocks_free(struct fifo_block *block) {
  for (struct fifo_block *next; block; block = next) {
    next = block->next;
    free(block);
  }
}

void fifo_free(struct fifo *fifo) {
  blocks_free(fifo->first);
  blocks_free(fifo->spare);
  *fifo = (struct fifo){0};
}

static bool fifo_grow(struct fifo *fifo) {
  struct fifo_block *block = fifo->spare;
  if (block) {
    fifo->spare = block->next;
    fifo->spare_count--;
  } else {
    block = malloc(sizeof *block);
  }
  fifo->failed = !block;
  if (!block)
    return false;
  block->next = NULL;
  block->start = block->end = 0;
  *(fifo->last ? &fifo->last->next : &fifo->first) = block;
  fifo->last = block;
  return true;
}

void fifo_append(struct fifo *fifo, const void *data, size_t size) {
  for (size_t done = 0; done < size && !fifo->failed;) {
    if ((!fifo->last || fifo->last->end == sizeof fifo->last->bytes) && !fifo_grow(fifo))
      return;
    struct fifo_block *block = fifo->last;
    size_t part = MIN(size - done, sizeof block->bytes - block->end);
    memcpy(block->bytes + block->end, (const uint8_t *)data + done, part);
    block->end += part;
    fifo->size += part;
    done += part;
  }
}

const uint8_t *fifo_peek(const struct fifo *fifo, size_t *size) {
  *size = fifo->first->end - fifo->first->start;
  return fifo->first->bytes + fifo->first->start;
}

void fifo_consume(struct fifo *fifo, size_t size) {
  struct fifo_block *block = fifo->first;
  block->start += size;
  fifo->size -= size;
  if (block->start < block->end)
    return;
  if (block == fifo->last) {
    block->start = block->end = 0;
    return;
  }
  fifo->first = block->next;
  if (fifo->spare_count == SPARE_BLOCKS) {
    free(block);
    return;
  }
  block->next = fifo->spare;
  fifo->spare = block;
  fifo->spare_count++;
}
