// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Copies the live part of a thread's stacks. The innermost bytes go in the sample's record. Deeper
// pages, which seldom change, go to a cache in the agent, and only if it does not hold them yet.
#pragma once

#include "mappings.h"

enum {
  PAGE_WORDS = STACK_PAGE_BYTES / 8,
  HASH_BLOCK_WORDS = 16,
  // A stack pointer this close below a stack's top is on that stack, and needs no search.
  NEAR_BYTES = 32 * 1024,
  // The signal frame is at the top of an alternate stack, under the vector registers.
  SIGNAL_FRAME_PAGES = 5,
  LINK_SEARCH_PAGES = 3,
};

INLINE uint64_t page_floor(uint64_t address) {
  return address & -(uint64_t)STACK_PAGE_BYTES;
}

INLINE bool page_read(struct workspace *work, uint64_t address) {
  return bpf_probe_read_user(work->page.words, STACK_PAGE_BYTES, (const void *)address) == 0;
}

struct hashing {
  const uint64_t *words;
  uint64_t lanes[4];
};

static long hash_step(uint32_t block, struct hashing *hashing) {
  const uint64_t *words =
      hashing->words + block % (PAGE_WORDS / HASH_BLOCK_WORDS) * HASH_BLOCK_WORDS;
  uint64_t factor = 0x9e3779b97f4a7c15ULL;
  PIN(factor);
#pragma unroll
  for (int lane = 0; lane < 4; lane++) {
    uint64_t hash = hashing->lanes[lane];
#pragma unroll
    for (int i = lane; i < HASH_BLOCK_WORDS; i += 4)
      hash = (hash + words[i]) * factor;
    hashing->lanes[lane] = hash ^ hash >> 29;
  }
  return LOOP_ON;
}

// Returns LOOP_END if the ring has no room.
GLOBAL long cache_page(struct workspace *work, uint64_t address, uint64_t position) {
  PIN(position);
  if (!work || position >= CACHE_PAGES || !page_read(work, address))
    return LOOP_ON;
  // Each lane starts from a value that the verifier does not know, or it would track them.
  uint64_t seed = work->page.words[0];
  struct hashing hashing = {work->page.words, {seed, seed + 1, seed + 2, seed + 3}};
  bpf_loop(PAGE_WORDS / HASH_BLOCK_WORDS, hash_step, &hashing, 0);
  uint64_t hash = mix(mix(mix(hashing.lanes[0], hashing.lanes[1]), hashing.lanes[2]),
                      hashing.lanes[3] + control.cache_epoch) |
                  1;
  if (work->hashes[position] != hash) {
    work->page.header.type = RECORD_PAGE;
    work->page.workspace = work->sample.workspace;
    work->page.position = position;
    if (!ring_write(&work->page, sizeof work->page, sizeof work->page, SHARE_PAGES, false)) {
      work->sample.header.flags |= SAMPLE_IS_CUT;
      return LOOP_END;
    }
    work->hashes[position] = hash;
  }
  work->sample.present[position / 64] |= 1ULL << position % 64;
  return LOOP_ON;
}

struct caching {
  struct workspace *work;
  uint64_t address, position;
};

static long cache_step(uint32_t page, struct caching *caching) {
  return cache_page(caching->work, caching->address + (uint64_t)page * STACK_PAGE_BYTES,
                    caching->position + page)
             ? LOOP_END
             : LOOP_ON;
}

GLOBAL long area_copy(struct workspace *work, uint64_t start, uint64_t end) {
  if (!work)
    return 0;
  uint64_t index = work->sample.area_count, offset = work->size;
  PIN(index);
  PIN(offset);
  start &= -8ULL;
  end = (end + 7) & -8ULL;
  if (index >= SAMPLE_AREAS || offset > INLINE_BYTES || end <= start)
    return 0;
  uint64_t most =
      MIN((start + LIMIT_BPF_STACK_BYTES + STACK_CUT_BYTES) & -(uint64_t)STACK_CUT_BYTES,
          page_floor(start) + work->free_pages * STACK_PAGE_BYTES);
  if (end > most) {
    end = most;
    work->sample.header.flags |= SAMPLE_IS_CUT;
  }

  uint64_t size = end - start;
  if (size > work->inline_room)
    size = page_floor(start + work->inline_room) - start;
  PIN(size);
  // A read that meets an absent page fails whole, and then every page is tried alone.
  if (size > INLINE_BYTES || bpf_probe_read_user(work->data + offset, size, (const void *)start))
    size = 0;
  work->size += size;
  work->inline_room -= size;

  struct caching caching = {work, page_floor(start + size)};
  uint64_t pages =
      start + size >= end ? 0 : (end - caching.address + STACK_PAGE_BYTES - 1) / STACK_PAGE_BYTES;
  // Counted from the outermost page, which stays where it is as the stack grows.
  caching.position = work->free_pages -= pages;
  work->sample.areas[index] = (struct stack_area){start, size, caching.position, pages};
  work->sample.area_count++;
  bpf_loop(pages, cache_step, &caching, 0);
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
    distance = vma_find(&work->search, sp) && work->search.vma ? work->search.last + 1 - sp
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

struct searching {
  struct workspace *work;
  uint64_t page;
};

// Finds the highest copy of the alternate stack's bounds, which is in the outermost signal frame.
static long signal_frame_step(uint32_t step, struct searching *searching) {
  struct workspace *work = searching->work;
  uint64_t pair = step % (PAGE_WORDS / 2), word = PAGE_WORDS - 2 - 2 * pair;
  if (!pair) {
    searching->page = page_floor(work->high - 1) - step / (PAGE_WORDS / 2) * STACK_PAGE_BYTES;
    page_read(work, searching->page);
  }
  PIN(word);
  word %= PAGE_WORDS;
  uint64_t address = searching->page + word * 8;
  if (work->page.words[word] != work->low || address >= work->high ||
      user_word(address + 16) != work->high - work->low)
    return LOOP_ON;
  work->found = user_word(address + SIGNAL_FRAME_STACK_TO_SP);
  return LOOP_END;
}

// Returns the stack pointer that the signal interrupted, or 0.
INLINE uint64_t signal_stack_copy(struct workspace *work, uint64_t sp, uint64_t low,
                                  uint64_t high) {
  area_copy(work, sp, high);
  work->low = low;
  work->high = high;
  work->found = 0;
  struct searching searching = {work, sp};
  bpf_loop(SIGNAL_FRAME_PAGES * PAGE_WORDS / 2, signal_frame_step, &searching, 0);
  return work->found;
}

static long link_step(uint32_t step, struct searching *searching) {
  struct workspace *work = searching->work;
  uint64_t word = work->page.words[step % PAGE_WORDS];
  if (word >= work->low && word < work->found)
    work->found = word;
  return LOOP_ON;
}

static long link_page_step(uint32_t page, struct searching *searching) {
  struct workspace *work = searching->work;
  uint64_t address = searching->page + (uint64_t)page * STACK_PAGE_BYTES;
  bool is_last = page == LINK_SEARCH_PAGES || address + STACK_PAGE_BYTES >= work->high;
  if (page_read(work, is_last ? page_floor(work->high - 1) : address))
    bpf_loop(PAGE_WORDS, link_step, searching, 0);
  return is_last;
}

// Code that goes on with a stack elsewhere keeps its way back there, or in the frame pointer. The
// thread's own stack is copied from the lowest address in it that is found near either end.
INLINE void home_stack_copy(struct workspace *work, uint64_t sp, uint64_t top) {
  const struct task_struct *task = bpf_get_current_task_btf();
  uint64_t home_top = task->pid == task->tgid ? work->main_top : work->thread_top;
  if (!vma_find(&work->search, home_top - 1) || !work->search.vma)
    return;
  work->low = FIELD(vm_area_struct, work->search.vma, vm_start);
  work->high = top;
  uint64_t fp = work->sample.registers[REGISTER_FP];
  work->found = fp >= work->low && fp < home_top ? fp : home_top;
  struct searching searching = {work, page_floor(sp)};
  bpf_loop(LINK_SEARCH_PAGES + 1, link_page_step, &searching, 0);
  area_copy(work, work->found, home_top);
}
