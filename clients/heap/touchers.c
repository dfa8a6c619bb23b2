#include "heap/touchers.h"

#include "base/clock.h"
#include <errno.h>
#include <string.h>

// Limit: pairs of a block and a touched page that are related, for one process. Past it: later
// blocks say nothing of pages.
#define LIMIT_HEAP_RELATIONS (256 * 1024 * 1024)

enum {
  LIBRARY_FRAMES = 8, // between a call such as fopen and the allocator, at the most
  WRAPPER_FRAMES = 3, // likewise, between the function that fills a block and the allocator
  MANY_KEPT = 16,     // with fewer blocks seen, the faults measure a stack better than windows do
  SIZE_SLACK_BYTES = 40,
  LARGE_BYTES = HEAP_SMALL_BLOCK_BYTES + 1,
  // Windows would have seen a stack that touched so many of the pages, unless it ran only in gaps.
  MANY_PAGES = 10,
  MANY_PAGES_PERCENT = 5,
  // Its first blocks share a page with the ones before them, and its last with those after.
  SHARED_PLACES = 2,
  PLACE_BYTES = 64 * KIB,
  REUSED_PERCENT = 25,
  RUN_US_A_PAGE = 20, // faults that come faster fill one stretch of memory
};

// One stack that touches pages, and what is known of the blocks that have to do with it.
struct heap_toucher {
  uint32_t caller;
  struct heap_toucher *sibling; // another with that caller
  bool frees;                   // its pages went on to other blocks
  bool may_free;                // its function frees blocks, and those may be the ones in them
  bool is_measured_by_faults, has_many_owners;
  size_t page_count;
  double bytes, reused_bytes;
  uint64_t reused_places, reused_place; // where other stacks' small blocks were seen in its pages
  const struct heap_page *latest;       // of those that were inspected
  uint64_t latest_ns;
  size_t kept_count; // of those that stand for others
  const struct heap_block *owner;
  uint64_t least_size, most_size; // of its own blocks; 0 if it has none
  uint64_t from_ns, to_ns;        // that those stand for
};

struct judge {
  const struct heap_observations *seen;
  struct heap_page *pages;
  size_t count, relations;
  double bytes;
  struct heap_toucher *touchers;
  struct table by_stack, by_caller;
  // By size, up to LARGE_BYTES.
  bool is_freed[LARGE_BYTES + 1], is_kept[LARGE_BYTES + 1], was_kept[LARGE_BYTES + 1];
};

// How a toucher is known to have to do with a block.
enum relation {
  BY_PAGE,
  BY_OWN_PAGE, // where the block was allocated by the same function
  BY_CALL,     // the fault was within the call that allocated it
  BY_FUNCTION,
};

typedef void visitor(struct heap_toucher *, struct heap_weighed_block *, enum relation);

// The steps are the allocators' usual size classes: 16 bytes up to 128.
static uint8_t stratum_of_size(uint64_t bytes) {
  if (bytes > HEAP_SMALL_BLOCK_BYTES + SIZE_SLACK_BYTES)
    return HEAP_LARGE_STRATUM;
  uint64_t last = MIN(MAX(bytes, 1U), (uint64_t)HEAP_SMALL_BLOCK_BYTES) - 1;
  unsigned doublings = (unsigned)(63 - __builtin_clzll(last | 64) - 6);
  return (uint8_t)(1 + 4 * doublings + (last >> (4 + doublings)));
}

uint8_t heap_stratum_of(const struct heap_block *block) {
  return block->first_size > HEAP_SMALL_BLOCK_BYTES
             ? HEAP_LARGE_STRATUM
             : stratum_of_size(MIN(block->first_size + block->overhead_bytes,
                                   (uint64_t)HEAP_SMALL_BLOCK_BYTES));
}

static void judge_free(struct judge *judge) {
  free(judge->touchers);
  table_free(&judge->by_stack);
  table_free(&judge->by_caller);
}

static uint32_t caller_of(const struct judge *judge, uint32_t stack) {
  return stack == PROFILE_NONE ? stack : judge->seen->recording->samples.table.stacks[stack].caller;
}

static int list_touchers(struct judge *judge) {
  if (!(judge->touchers = calloc(judge->count + 1, sizeof *judge->touchers)))
    return -ENOMEM;
  for (size_t i = 0; i < judge->count; i++) {
    uint32_t stack = judge->pages[i].touch->stack, caller = caller_of(judge, stack);
    struct heap_toucher *known = table_get(&judge->by_stack, stack);
    struct heap_toucher *toucher = judge->pages[i].toucher = known ?: &judge->touchers[i];
    toucher->page_count++;
    double bytes = heap_touch_bytes(judge->pages[i].touch);
    judge->bytes += bytes;
    toucher->bytes += bytes;
    if (judge->pages[i].touch->content == sonde_HeapContent_HEAP_CONTENT_REUSED)
      toucher->reused_bytes += bytes;
    if (known)
      continue;
    toucher->caller = caller;
    toucher->sibling = table_get(&judge->by_caller, caller);
    if (table_put(&judge->by_stack, stack, toucher) < 0 ||
        table_put(&judge->by_caller, caller, toucher) < 0)
      return -ENOMEM;
  }
  return 0;
}

static bool is_large_and_held(const struct heap_block *block) {
  return block->freed_ns == HEAP_NEVER && block->first_size > HEAP_SMALL_BLOCK_BYTES;
}

// A huge page can begin well before the address that was touched.
static uint64_t start_of(const struct heap_touch *touch) {
  return touch->address - touch->address % touch->bytes;
}

static struct heap_page *first_page_after(const struct judge *judge, uint64_t address) {
  size_t low = 0, high = judge->count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    const struct heap_touch *touch = judge->pages[middle].touch;
    if (start_of(touch) + touch->bytes <= address)
      low = middle + 1;
    else
      high = middle;
  }
  return judge->pages + low;
}

// Whether the pages between two that were sampled are the same toucher's.
static bool is_run(const struct heap_page *low, const struct heap_page *high) {
  const struct heap_touch *a = low->touch, *b = high->touch;
  double pages = (double)(b->address - a->address) / (double)b->bytes;
  return low->toucher == high->toucher && b->time_ns > a->time_ns && pages <= 4 * b->pages &&
         (double)(b->time_ns - a->time_ns) <= pages * RUN_US_A_PAGE * NS_PER_US;
}

static void visit_page(const struct judge *judge, const struct heap_page *page,
                       struct heap_weighed_block *weighed, visitor *visit) {
  bool is_own = false;
  uint32_t stack = weighed->block->stack;
  for (size_t i = 0; i < WRAPPER_FRAMES; i++)
    is_own |= (stack = caller_of(judge, stack)) == page->toucher->caller;
  if (page->touch->time_ns <= weighed->block->freed_ns)
    visit(page->toucher, weighed, is_own ? BY_OWN_PAGE : BY_PAGE);
}

static void visit_touchers(struct judge *judge, struct heap_weighed_block *weighed,
                           visitor *visit) {
  const struct heap_block *block = weighed->block;
  if (judge->relations > (size_t)LIMIT_HEAP_RELATIONS)
    return;
  const struct heap_page *end = judge->pages + judge->count;
  struct heap_page *first = first_page_after(judge, block->address), *page = first;
  for (; page < end && start_of(page->touch) < block->address + block->first_size; page++) {
    if (is_large_and_held(block) && page->touch->address - block->address < block->first_size)
      page->verdict = HEAP_PAGE_IN_BLOCK;
    visit_page(judge, page, weighed, visit);
  }
  judge->relations += (size_t)(page - first);
  if (page == first && page > judge->pages && page < end && is_run(page - 1, page))
    visit_page(judge, page, weighed, visit);
  uint32_t stack = block->stack;
  for (size_t i = 0; i < LIBRARY_FRAMES && stack != PROFILE_NONE;
       i++, stack = caller_of(judge, stack)) {
    struct heap_toucher *toucher = table_get(&judge->by_stack, stack);
    if (toucher)
      visit(toucher, weighed, BY_CALL);
  }
  stack = block->stack;
  for (size_t i = 0; i < WRAPPER_FRAMES && stack != PROFILE_NONE; i++)
    for (struct heap_toucher *toucher =
             table_get(&judge->by_caller, stack = caller_of(judge, stack));
         toucher; toucher = toucher->sibling, judge->relations++)
      visit(toucher, weighed, BY_FUNCTION);
}

static void learn_toucher(struct heap_toucher *toucher, struct heap_weighed_block *weighed,
                          enum relation relation) {
  const struct heap_block *block = weighed->block;
  bool is_freed = block->freed_ns != HEAP_NEVER;
  bool is_own = relation != BY_PAGE || is_large_and_held(block);
  uint64_t size = MAX(block->first_size + block->overhead_bytes, 1U);
  if (is_own) {
    toucher->least_size = MIN(toucher->least_size ?: size, size);
    toucher->most_size = MAX(toucher->most_size, size);
    toucher->from_ns = MIN(toucher->from_ns ?: UINT64_MAX, weighed->reach.from_ns);
    toucher->to_ns = MAX(toucher->to_ns, weighed->reach.to_ns);
  }
  if (relation == BY_FUNCTION) {
    toucher->may_free |= is_freed;
    return;
  }
  if (!is_own && block->first_size <= HEAP_SMALL_BLOCK_BYTES) {
    toucher->reused_places += block->address / PLACE_BYTES != toucher->reused_place;
    toucher->reused_place = block->address / PLACE_BYTES;
    toucher->frees |= toucher->reused_places > SHARED_PLACES;
    return;
  }
  toucher->frees |= is_freed;
  toucher->kept_count += !is_freed && weighed->reach.likely > 0 && toucher->owner != block;
  toucher->has_many_owners |= toucher->owner && toucher->owner->stack != block->stack;
  toucher->owner = block;
}

static void leave_to_toucher(struct heap_toucher *toucher, struct heap_weighed_block *weighed,
                             enum relation relation) {
  if (toucher->is_measured_by_faults && relation != BY_FUNCTION)
    weighed->reach.least = weighed->reach.likely = weighed->reach.most = 0;
}

static void learn_block(struct judge *judge, struct heap_weighed_block *weighed) {
  const struct heap_block *block = weighed->block;
  size_t size = MIN(block->first_size, (uint64_t)LARGE_BYTES);
  judge->is_freed[size] |= block->freed_ns != HEAP_NEVER;
  bool is_kept =
      weighed->site && weighed->reach.likely > 0 && block->freed_ns >= weighed->reach.to_ns;
  judge->is_kept[size] |= is_kept;
  judge->was_kept[size] |= is_kept && block->freed_ns != HEAP_NEVER;
  visit_touchers(judge, weighed, learn_toucher);
}

// With the allocator's overhead; 0 if unknown. An allocator whose records cannot be read keeps each
// size in pages of its own, until it gives a large block's to others.
static uint64_t block_bytes_of(const struct heap_page *page) {
  const struct heap_toucher *toucher = page->toucher;
  if (page->touch->content == sonde_HeapContent_HEAP_CONTENT_LARGE)
    return UINT64_MAX;
  if (page->touch->block_bytes)
    return page->touch->block_bytes;
  if (toucher->most_size > HEAP_SMALL_BLOCK_BYTES && toucher->reused_places > SHARED_PLACES)
    return 0;
  return stratum_of_size(toucher->least_size) == stratum_of_size(toucher->most_size)
             ? toucher->most_size
             : 0;
}

// Size classes are at most a quarter apart.
static bool has_size(const bool *sizes, uint64_t block_bytes) {
  if (stratum_of_size(block_bytes) == HEAP_LARGE_STRATUM)
    return sizes[LARGE_BYTES];
  uint64_t most = MIN(block_bytes, (uint64_t)HEAP_SMALL_BLOCK_BYTES), least = most * 4 / 5;
  least -= MIN(least, (uint64_t)SIZE_SLACK_BYTES);
  return memchr(sizes + least, true, most - least + 1);
}

static bool may_be_touchers(const struct heap_page *page) {
  const struct heap_toucher *toucher = page->toucher;
  return !toucher->frees && page->touch->content != sonde_HeapContent_HEAP_CONTENT_REUSED &&
         (page->stratum == HEAP_LARGE_STRATUM ||
          (!toucher->may_free && toucher->reused_bytes * 100 <= toucher->bytes * REUSED_PERCENT));
}

// Whether its toucher's pages say all that is known of that stack. A page of small blocks is
// touched by whichever of that size came first.
static bool is_touchers_own(const struct judge *judge, const struct heap_page *page) {
  const struct heap_toucher *toucher = page->toucher;
  uint64_t block_bytes = block_bytes_of(page);
  bool is_unseen = !toucher->most_size && toucher->page_count >= MANY_PAGES &&
                   toucher->bytes * 100 >= judge->bytes * MANY_PAGES_PERCENT;
  return may_be_touchers(page) && toucher->kept_count < MANY_KEPT &&
         (page->stratum == HEAP_LARGE_STRATUM || is_unseen || !block_bytes ||
          !has_size(judge->is_freed, block_bytes));
}

// Its toucher went on into a part of a gap that another phase's window stands for.
static bool is_out_of_reach(const struct heap_page *page) {
  const struct heap_toucher *toucher = page->toucher;
  return may_be_touchers(page) && toucher->kept_count >= MANY_KEPT &&
         (page->touch->time_ns < toucher->from_ns || page->touch->time_ns > toucher->to_ns);
}

static void judge_page(const struct judge *judge, struct heap_page *page) {
  const struct heap_toucher *toucher = page->toucher;
  const struct heap_touch *touch = page->touch;
  const struct heap_windows *windows = &judge->seen->windows[sonde_HeapCalls_HEAP_CALLS_MALLOC];
  uint64_t block_bytes = block_bytes_of(page);
  page->stratum = block_bytes ? stratum_of_size(block_bytes) : HEAP_UNKNOWN_STRATUM;
  if (page->verdict == HEAP_PAGE_IN_BLOCK)
    return;
  if (is_touchers_own(judge, page) || is_out_of_reach(page)) {
    page->verdict = touch->is_free || touch->time_ns < windows->all->end_ns ||
                            judge->seen->processes[touch->process].has_hidden_heap
                        ? HEAP_PAGE_UNEXPLAINED
                        : HEAP_PAGE_SHOWN;
    page->owner = toucher->has_many_owners ? NULL : toucher->owner;
  } else if (block_bytes ? !has_size(touch->is_free ? judge->was_kept : judge->is_kept, block_bytes)
                         : !toucher->most_size) {
    page->verdict = HEAP_PAGE_UNEXPLAINED;
  }
}

int heap_pages_judge(struct heap_page *pages, size_t count, const struct heap_observations *seen,
                     struct heap_weighed_block *blocks, size_t block_count,
                     double least_shown_bytes) {
  CLEANUP(judge_free) struct judge judge = {seen, pages, count};
  if (list_touchers(&judge) < 0)
    return -ENOMEM;
  for (size_t i = 0; i < block_count; i++)
    if (!blocks[i].block->is_part)
      learn_block(&judge, &blocks[i]);
  for (struct heap_page *page = pages; page < pages + count; page++)
    if (page->touch->is_inspected) {
      judge_page(&judge, page);
      if (page->verdict != HEAP_PAGE_IN_BLOCK && page->touch->time_ns >= page->toucher->latest_ns) {
        page->toucher->latest_ns = page->touch->time_ns;
        page->toucher->latest = page;
      }
    }
  // A page that was never inspected is taken to be like the last that its toucher had.
  double shown_bytes = 0;
  for (struct heap_page *page = pages; page < pages + count; page++) {
    const struct heap_touch *touch = page->touch;
    if (!touch->is_inspected && page->verdict != HEAP_PAGE_IN_BLOCK && page->toucher->latest) {
      *page = *page->toucher->latest;
      page->touch = touch;
    }
    page->toucher->is_measured_by_faults |=
        page->verdict == HEAP_PAGE_SHOWN && is_touchers_own(&judge, page);
    shown_bytes += page->verdict == HEAP_PAGE_SHOWN ? heap_touch_bytes(touch) : 0;
  }
  for (size_t i = 0; shown_bytes >= least_shown_bytes && i < block_count; i++)
    visit_touchers(&judge, &blocks[i], leave_to_toucher);
  for (struct heap_page *page = pages; page < pages + count; page++) {
    if (page->verdict == HEAP_PAGE_SHOWN && shown_bytes < least_shown_bytes)
      page->verdict = HEAP_PAGE_UNEXPLAINED;
    page->toucher = NULL;
  }
  return 0;
}
