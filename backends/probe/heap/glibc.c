#include "backends/probe/heap/glibc.h"

#include <string.h>

// Limit: a file's variables that are searched for glibc's main arena. Past it: no free chunk is
// listed.
#define LIMIT_HEAP_GLIBC_SEARCH_BYTES MIB

enum {
  PREVIOUS_IN_USE = 1,
  OTHER_ARENA = 4,
  FLAGS = 7,
  ALIGNMENT = 16,
  LEAST_CHUNK_BYTES = 32,
  LARGEST_SMALL_BYTES = HEAP_SMALL_BLOCK_BYTES + ALIGNMENT,
  MOST_SLACK_BYTES = 64,
  MOST_CACHED_BYTES = 1040,
  PIECE_BYTES = 4096,
  PIECE_WORDS = PIECE_BYTES / 8,
  LEAST_CHAIN = 3, // of small chunks in a row, which data is unlikely to imitate
  BINS = 127,
  FIRST_LARGE_BIN = 63,
  MOST_ARENAS = 256,
};

struct chunk {
  uint64_t previous_size, size;
};

struct free_chunk {
  struct chunk header;
  uint64_t next, previous;
};

struct arena {
  uint64_t before[12], top, last_remainder;
  struct {
    uint64_t next, previous;
  } bins[BINS]; // the first is unsorted, and the last is never used
  uint64_t bin_map[2], next;
};

static uint64_t size_of(uint64_t header) {
  return header & ~(uint64_t)FLAGS;
}

// A bin's links are where they would be in a chunk.
static uint64_t bin_as_chunk(uint64_t arena, size_t bin) {
  return arena + offsetof(struct arena, bins) + bin * 2 * sizeof(uint64_t) - sizeof(struct chunk);
}

static bool read_arena(const struct heap_reader *reader, uint64_t address, struct arena *arena) {
  return heap_peek(reader, address, arena, sizeof *arena) &&
         arena->bins[BINS - 1].next == bin_as_chunk(address, BINS - 1);
}

static bool is_in_ring_of_arenas(const struct heap_reader *reader, uint64_t address) {
  struct arena arena = {.next = address};
  for (size_t i = 0; i < MOST_ARENAS && read_arena(reader, arena.next, &arena); i++)
    if (arena.next == address)
      return true;
  return false;
}

// Each empty bin points to itself, and the last in a run of them may be the arena's last.
void glibc_find_root(const struct heap_reader *reader, struct allocator_map *map) {
  uint64_t end = MIN(map->data_end, map->data_start + LIMIT_HEAP_GLIBC_SEARCH_BYTES);
  for (uint64_t piece = map->data_start / PIECE_BYTES * PIECE_BYTES; !map->root && piece < end;
       piece += PIECE_BYTES) {
    uint64_t words[PIECE_WORDS];
    bool is_read = heap_peek(reader, piece, words, sizeof words);
    for (size_t i = 0; is_read && !map->root && i < PIECE_WORDS; i++) {
      uint64_t bin = piece + i * sizeof *words - sizeof(struct chunk);
      uint64_t arena = bin - bin_as_chunk(0, BINS - 1);
      if (words[i] == bin && (i + 2 >= PIECE_WORDS || words[i + 2] != bin + ALIGNMENT) &&
          is_in_ring_of_arenas(reader, arena))
        map->root = arena;
    }
  }
}

static void add_free_chunk(struct glibc_free_chunks *chunks, uint64_t address, uint64_t header) {
  chunks->all[chunks->count].start = address;
  chunks->all[chunks->count++].size = size_of(header);
}

// The lists change as they are read, so each link must be answered by one back.
static void list_bin(const struct heap_reader *reader, uint64_t bin, uint64_t first, size_t most,
                     struct glibc_free_chunks *chunks) {
  struct free_chunk chunk = {.next = first};
  for (uint64_t at = first, previous = bin;
       at != bin && chunks->count < most && heap_peek(reader, at, &chunk, sizeof chunk) &&
       chunk.previous == previous;
       previous = at, at = chunk.next)
    add_free_chunk(chunks, at, chunk.header.size);
}

void glibc_list_free_chunks(const struct heap_reader *reader, const struct allocator_map *map,
                            struct glibc_free_chunks *chunks) {
  struct arena arena = {.next = map->root};
  chunks->count = 0;
  for (uint64_t at = map->root;
       at && chunks->count < LIMIT_HEAP_FREE_CHUNKS && read_arena(reader, at, &arena);
       at = arena.next == map->root ? 0 : arena.next) {
    struct chunk top;
    uint64_t top_now;
    bool has_top = heap_peek(reader, arena.top, &top, sizeof top) &&
                   heap_peek(reader, at + offsetof(struct arena, top), &top_now, sizeof top_now) &&
                   top_now == arena.top;
    add_free_chunk(chunks, arena.top, has_top ? top.size : 0);
    // Half of the room is left for the other arenas.
    size_t most = arena.next == map->root ? LIMIT_HEAP_FREE_CHUNKS
                                          : (chunks->count + LIMIT_HEAP_FREE_CHUNKS) / 2;
    list_bin(reader, bin_as_chunk(at, 0), arena.bins[0].next, (chunks->count + most) / 2, chunks);
    for (size_t bin = BINS; bin-- > FIRST_LARGE_BIN;)
      list_bin(reader, bin_as_chunk(at, bin), arena.bins[bin].next, most, chunks);
  }
}

// A chunk in a thread's cache or a fast bin begins with a link, which since glibc 2.32 is mixed
// with its own address. At low addresses the mixing changes too little to tell a link from a
// pointer.
static bool is_cached(uint64_t address, uint64_t size, uint64_t first_word) {
  uint64_t link = first_word ^ address >> 12;
  return size <= MOST_CACHED_BYTES &&
         (!link || (address >> 44 && heap_is_near(link, address, 1024 * MIB)));
}

// A chunk that is freed between two free ones keeps its header, and so does the next. Only the one
// before it changes, and now covers it. The second reading guards against a neighbour in motion.
static bool has_merged(const struct heap_reader *reader, uint64_t address,
                       const struct chunk *chunk) {
  struct chunk again;
  uint64_t previous;
  return !(chunk->size & PREVIOUS_IN_USE) && chunk->previous_size < address &&
         heap_peek(reader, address - sizeof previous - chunk->previous_size, &previous,
                   sizeof previous) &&
         size_of(previous) >= chunk->previous_size + size_of(chunk->size) &&
         heap_peek(reader, address - sizeof again, &again, sizeof again) &&
         memcmp(chunk, &again, sizeof again) == 0;
}

// A chunk in a bin is marked in the next one's header.
bool glibc_has_freed(const struct heap_reader *reader, uint64_t address, uint64_t size,
                     const uint64_t *first_word) {
  struct chunk chunk;
  if (!heap_peek(reader, address - sizeof chunk, &chunk, sizeof chunk))
    return false;
  uint64_t chunk_size = size_of(chunk.size), next;
  return chunk_size < size || chunk_size > size + MOST_SLACK_BYTES ||
         (heap_peek(reader, address + chunk_size - sizeof next, &next, sizeof next) &&
          !(next & PREVIOUS_IN_USE)) ||
         has_merged(reader, address, &chunk) ||
         (first_word && is_cached(address, chunk_size, *first_word));
}

// How many words a small chunk with this header has; 0 for any other word.
static size_t small_words(uint64_t header) {
  uint64_t size = header & ~(uint64_t)(PREVIOUS_IN_USE | OTHER_ARENA);
  return size % ALIGNMENT == 0 && size >= LEAST_CHUNK_BYTES && size <= LARGEST_SMALL_BYTES
             ? size / sizeof header
             : 0;
}

// Chunks can be walked only from the start of a heap, which is far away. So the pieces on either
// side are searched for a run of small ones. malloc touches a new page by writing the header after
// the block that it returns, and that block stands for the page. If it is gone, the middle one
// does.
struct page_census glibc_census(const struct heap_reader *reader,
                                const struct glibc_free_chunks *chunks, uint64_t address) {
  uint64_t words[3 * PIECE_WORDS] = {0}, start = (address / PIECE_BYTES - 1) * PIECE_BYTES;
  for (size_t i = 0; i < 3; i++)
    heap_peek(reader, start + i * PIECE_BYTES, words + i * PIECE_WORDS, PIECE_BYTES);
  size_t middle = ARRAY_SIZE(words) / 2, touched = (address - start) / sizeof *words;
  struct page_census census = {sonde_HeapContent_HEAP_CONTENT_LARGE};
  for (size_t first = 1; first < MAX(middle, touched) && !census.block_bytes; first += 2) {
    size_t at = first, found = 0, length = 0;
    bool ends_at_touch = false;
    for (size_t step; at < ARRAY_SIZE(words) && (step = small_words(words[at]));
         at += step, length++) {
      found = at + step == touched || (!ends_at_touch && at < middle) ? at : found;
      ends_at_touch |= at + step == touched;
    }
    if (length < LEAST_CHAIN || !(ends_at_touch || (found && at > middle)))
      continue;
    uint64_t size = size_of(words[found]);
    census = (struct page_census){
        ends_at_touch ? sonde_HeapContent_HEAP_CONTENT_SMALL
                      : sonde_HeapContent_HEAP_CONTENT_REUSED,
        (uint32_t)size,
        !(words[found + size / sizeof *words] & PREVIOUS_IN_USE) ||
            is_cached(start + (found + 1) * sizeof *words, size, words[found + 1])};
  }
  for (size_t i = 0; i < chunks->count; i++)
    census.is_free |= start + middle * sizeof *words - chunks->all[i].start < chunks->all[i].size;
  return census;
}
