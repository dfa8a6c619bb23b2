// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Copies the live part of a thread's stacks to a cache in the agent. Outer frames seldom change, so
// only the blocks that the cache does not hold yet go through the ring.
#pragma once

#include "mappings.h"

enum {
  BLOCK_WORDS = STACK_BLOCK_BYTES / 8,
  // These pages of a stack have a sample's share of the ring.
  INNER_PAGES = 5,
  // A stack pointer this close below a stack's top is on that stack, and needs no search.
  NEAR_BYTES = 32 * 1024,
  // The signal frame is at the top of an alternate stack, under the vector registers.
  SIGNAL_FRAME_PAGES = 5,
  LINK_SEARCH_PAGES = 3,
};

INLINE uint64_t page_floor(uint64_t address) {
  return address & -(uint64_t)STACK_PAGE_BYTES;
}

static long hash_step(uint32_t step, struct workspace **context) {
  struct workspace *work = *context;
  uint64_t block = work->block++ % PAGE_BLOCKS, index = work->position * PAGE_BLOCKS + block;
  PIN(index);
  if (index >= CACHE_PAGES * PAGE_BLOCKS)
    return LOOP_END;
  const uint64_t *words = work->page.words + block * BLOCK_WORDS;
  uint64_t factor = 0x9e3779b97f4a7c15ULL;
  PIN(factor);
  // Spread over all bits, or a small change in a word could undo that of the epoch.
  uint64_t hash = work->sample.cache_epoch * factor;
  // The processor overlaps these runs, each of which is one chain of multiplications.
#pragma unroll
  for (int run = 0; run < BLOCK_WORDS; run += 8) {
    uint64_t part = words[run];
#pragma unroll
    for (int i = 1; i < 8; i++)
      part = part * factor + words[run + i];
    hash = (hash ^ hash >> 29 ^ part) * factor;
  }
  if (work->hashes[index] != (hash |= 1)) {
    work->hashes[index] = hash;
    if (!work->changed_end)
      work->first_changed = block;
    work->changed_end = block + 1;
  }
  return LOOP_ON;
}

// Sends a page's blocks from the first that has changed to the last. False if there is no room.
INLINE bool page_send(struct workspace *work, uint64_t share) {
  uint64_t first = work->first_changed % PAGE_BLOCKS * STACK_BLOCK_BYTES;
  struct record_page *record = (struct record_page *)((uint8_t *)&work->page + first);
  *record = (struct record_page){RECORD_PAGE, work->sample.workspace,
                                 work->position * STACK_PAGE_BYTES + first};
  return ring_write(record, sizeof *record + work->changed_end * STACK_BLOCK_BYTES - first,
                    sizeof work->page, share, false);
}

static long page_step(uint32_t page, struct workspace **context) {
  struct workspace *work = *context;
  uint64_t start = work->start, offset = start % STACK_PAGE_BYTES;
  work->start = page_floor(start) + STACK_PAGE_BYTES;
  work->position++;
  work->block = offset / STACK_BLOCK_BYTES;
  work->changed_end = 0;
  uint64_t size = MIN(work->start, work->end) - start;
  PIN(size);
  if (size > STACK_PAGE_BYTES ||
      bpf_probe_read_user((uint8_t *)work->page.words + offset, size, (const void *)start))
    return LOOP_ON;
  bpf_loop(size / STACK_BLOCK_BYTES, hash_step, context, 0);
  bool is_inner = page < INNER_PAGES;
  bool is_cached = !work->changed_end || page_send(work, is_inner ? SHARE_SAMPLES : SHARE_PAGES);
  uint64_t position = work->position;
  PIN(position);
  if (position >= CACHE_PAGES)
    return LOOP_END;
  if (is_cached) {
    work->sample.present[position / 64] |= 1ULL << position % 64;
    return LOOP_ON;
  }
  __builtin_memset(work->hashes + position * PAGE_BLOCKS, 0, PAGE_BLOCKS * sizeof *work->hashes);
  work->sample.header.flags |= is_inner ? SAMPLE_IS_CUT | SAMPLE_IS_LOST : SAMPLE_IS_CUT;
  return LOOP_END;
}

GLOBAL long area_copy(struct workspace *work, uint64_t start, uint64_t end) {
  if (!work)
    return 0;
  uint64_t most =
      MIN((start + LIMIT_BPF_STACK_BYTES + STACK_CUT_BYTES) & -(uint64_t)STACK_CUT_BYTES,
          page_floor(start) + work->free_pages * STACK_PAGE_BYTES);
  if (end > most) {
    end = most;
    work->sample.header.flags |= SAMPLE_IS_CUT;
  }
  start &= -8ULL;
  uint64_t index = work->sample.area_count;
  PIN(index);
  if (index >= SAMPLE_AREAS || end <= start)
    return 0;
  // Counted from the outermost page, which stays where it is as the stack grows.
  uint64_t pages = (end - page_floor(start) + STACK_PAGE_BYTES - 1) / STACK_PAGE_BYTES;
  work->free_pages -= pages;
  work->sample.areas[index] =
      (struct stack_area){start, (end - start + 7) & -8ULL, work->free_pages};
  work->sample.area_count++;
  work->position = work->free_pages - 1;
  work->start = start & -(uint64_t)STACK_BLOCK_BYTES;
  work->end = (end + STACK_BLOCK_BYTES - 1) & -(uint64_t)STACK_BLOCK_BYTES;
  bpf_loop(pages, page_step, &work, 0);
  return 0;
}

INLINE bool is_below(uint64_t address, uint64_t top, uint64_t distance) {
  return top - address <= distance;
}

// Where the stack that holds `sp` ends. The main thread's ends at its arguments, and C libraries
// put the thread pointer at the top of every other's. Any other is a fiber's or a runtime's.
GLOBAL long stack_top(struct workspace *work, uint64_t sp) {
  if (!work)
    return 0;
  uint64_t distance = NEAR_BYTES;
  work->is_home = true;
  if (!is_below(sp, work->main_top, distance) && !is_below(sp, work->thread_top, distance))
    distance = vma_find(&work->search, sp, false) && work->search.vma ? work->search.last + 1 - sp
                                                                      : LIMIT_BPF_HEAP_STACK_BYTES;
  if (is_below(sp, work->main_top, distance))
    return work->main_top;
  if (is_below(sp, work->thread_top, distance))
    return work->thread_top;
  work->is_home = false;
  struct mm_struct *mm = bpf_get_current_task_btf()->mm;
  if (distance > LIMIT_BPF_STACK_BYTES || is_below(sp, mm->brk, mm->brk - mm->start_brk))
    distance = MIN(distance, LIMIT_BPF_HEAP_STACK_BYTES);
  return sp + distance;
}

// Looks at one word of a few pages, from the top of each down: `next_page`, and then `later_page`
// and those below it.
static long search_step(uint32_t step, struct workspace **context) {
  struct workspace *work = *context;
  if (!(step % PAGE_WORDS)) {
    work->searched_page = work->next_page;
    work->next_page = work->later_page;
    work->later_page -= STACK_PAGE_BYTES;
    bpf_probe_read_user(work->page.words, STACK_PAGE_BYTES, (const void *)work->searched_page);
  }
  uint64_t index = ~step;
  PIN(index);
  index %= PAGE_WORDS;
  uint64_t word = work->page.words[index], address = work->searched_page + index * 8;
  if (!work->is_for_signal) {
    if (word >= work->low && word < work->found)
      work->found = word;
    return LOOP_ON;
  }
  // The highest copy of the alternate stack's bounds is in the outermost signal frame.
  if (word != work->low || address >= work->high ||
      user_word(address + 16) != work->high - work->low)
    return LOOP_ON;
  work->found = user_word(address + SIGNAL_FRAME_STACK_TO_SP);
  return LOOP_END;
}

// Returns the stack pointer that the signal interrupted, or 0.
INLINE uint64_t signal_stack_copy(struct workspace *work, uint64_t sp, uint64_t low,
                                  uint64_t high) {
  work->low = low;
  work->high = high;
  area_copy(work, sp, high);
  work->found = 0;
  work->is_for_signal = true;
  work->next_page = page_floor(work->high - 1);
  work->later_page = work->next_page - STACK_PAGE_BYTES;
  struct workspace *context = work;
  bpf_loop(SIGNAL_FRAME_PAGES * PAGE_WORDS, search_step, &context, 0);
  return work->found;
}

// Code that goes on with a stack elsewhere keeps its way back there, or in the frame pointer. The
// thread's own stack is copied from the lowest address in it that is found near either end.
INLINE void home_stack_copy(struct workspace *work, uint64_t sp, uint64_t top) {
  const struct task_struct *task = bpf_get_current_task_btf();
  uint64_t home_top = task->pid == task->tgid ? work->main_top : work->thread_top;
  work->next_page = page_floor(top - 1);
  uint64_t pages = MIN((work->next_page - page_floor(sp)) / STACK_PAGE_BYTES, LINK_SEARCH_PAGES);
  work->later_page = page_floor(sp) + (pages - 1) * STACK_PAGE_BYTES;
  if (!vma_find(&work->search, home_top - 1, false) || !work->search.vma)
    return;
  work->low = FIELD(vm_area_struct, work->search.vma, vm_start);
  uint64_t fp = work->sample.registers[REGISTER_FP];
  work->found = fp >= work->low && fp < home_top ? fp : home_top;
  work->is_for_signal = false;
  struct workspace *context = work;
  bpf_loop((pages + 1) * PAGE_WORDS, search_step, &context, 0);
  area_copy(work, work->found, home_top);
}
