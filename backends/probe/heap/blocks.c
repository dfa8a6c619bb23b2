#include "backends/probe/heap/blocks.h"

#include "backends/probe/heap/allocators.h"
#include "backends/probe/heap/loader.h"
#include "backends/probe/heap/touches.h"
#include "base/array.h"
#include "base/clock.h"
#include "ebpf/system.h"

// Limit: blocks that are followed before any is passed over. Past it: new ones are sampled by
// bytes, ever more sparsely, and weighted to match.
#define LIMIT_HEAP_UNSAMPLED_BLOCKS 16384U
// Limit: blocks, and mappings of one process, that are followed. Past it: counted as lost.
#define LIMIT_HEAP_BLOCKS (256 * KIB)

enum {
  FIRST_INTERVAL_BYTES = 128,
  BLOCKS_PER_DOUBLING = 4096,
};

// With as many blocks at each interval, the error stays near 2% however much is held.
static void follow_block_count(struct heap_capture *capture) {
  uint64_t count = capture->block_count, bytes = 0;
  if (count >= LIMIT_HEAP_UNSAMPLED_BLOCKS)
    bytes = (uint64_t)FIRST_INTERVAL_BYTES
            << MIN((count - LIMIT_HEAP_UNSAMPLED_BLOCKS) / BLOCKS_PER_DOUBLING, 30U);
  // It falls only by two steps at once, so that a count at a step's edge does not cost a call each.
  if (bytes <= capture->interval_bytes && bytes >= capture->interval_bytes / 2 &&
      (bytes || count > LIMIT_HEAP_UNSAMPLED_BLOCKS - BLOCKS_PER_DOUBLING))
    return;
  if (bytes != capture->interval_bytes &&
      (bytes || count <= LIMIT_HEAP_UNSAMPLED_BLOCKS - BLOCKS_PER_DOUBLING) &&
      bpf_system_update(capture->prober.fds.all[HEAP_FD_INTERVAL], 0, &bytes, 0) == 0)
    capture->interval_bytes = bytes;
}

static void block_forget(struct heap_capture *capture, struct heap_block *block) {
  list_remove(&block->link);
  free(block);
  capture->block_count--;
}

static void process_forget(struct heap_capture *capture, struct heap_process *process) {
  LIST_FOR_EACH (link, &process->all_blocks)
    block_forget(capture, CONTAINER_OF(link, struct heap_block, link));
  heap_touches_free(capture, process);
  table_remove(&capture->processes, process->pid);
  list_remove(&process->link);
  table_free(&process->blocks);
  free(process->pieces);
  free(process);
}

static struct heap_process *process_add(struct heap_capture *capture, uint32_t pid,
                                        uint64_t time_ns, bool is_new_program) {
  struct heap_process *process = malloc(sizeof *process);
  if (!process || table_put(&capture->processes, pid, process) < 0) {
    free(process);
    return NULL;
  }
  *process = (struct heap_process){
      .pid = pid, .number = capture->process_count++, .tid = pid, .born_ns = time_ns};
  process->cpu_ns = clock_process_cpu_ns(pid);
  list_init(&process->all_blocks);
  list_init(&process->all_touches);
  list_append(capture->all_processes.next, &process->link);
  HEAP_SEND(capture, PROCESS, HeapProcess, pid, heap_wire_time(capture, time_ns), is_new_program);
  return process;
}

struct heap_process *heap_process_get(struct heap_capture *capture, uint32_t pid,
                                      uint64_t time_ns) {
  return table_get(&capture->processes, pid) ?: process_add(capture, pid, time_ns, false);
}

static void process_end(struct heap_capture *capture, struct heap_process *process,
                        uint64_t time_ns, bool is_exec) {
  HEAP_SEND(capture, EXIT, HeapExit, process->number, heap_wire_time(capture, time_ns), is_exec);
  process_forget(capture, process);
}

void heap_processes_follow(struct heap_capture *capture, const struct sideband *sideband) {
  struct heap_process *process = table_get(&capture->processes, sideband->pid);
  bool is_exec = sideband->kind == SIDEBAND_EXEC, is_fork = sideband->kind == SIDEBAND_FORK;
  if (is_exec || (is_fork && sideband->pid == sideband->tid)) {
    if (process)
      process_end(capture, process, sideband->time_ns, is_exec);
    if ((process = process_add(capture, sideband->pid, sideband->time_ns, is_exec)))
      process->thread_count = 1;
  } else if (is_fork || sideband->kind == SIDEBAND_THREAD || sideband->kind == SIDEBAND_PROCESS) {
    if ((process = heap_process_get(capture, sideband->pid, sideband->time_ns)))
      process->thread_count += sideband->kind != SIDEBAND_PROCESS;
  } else if (sideband->kind == SIDEBAND_EXIT && process) {
    // The other threads can outlive the first.
    process->has_lost_leader |= sideband->tid == sideband->pid;
    if (--process->thread_count <= 0 && process->has_lost_leader)
      process_end(capture, process, sideband->time_ns, false);
  }
}

void heap_processes_free(struct heap_capture *capture) {
  LIST_FOR_EACH (link, &capture->all_processes)
    process_forget(capture, CONTAINER_OF(link, struct heap_process, link));
  table_free(&capture->processes);
}

// The first that ends after the address.
static size_t find_piece(const struct heap_process *process, uint64_t address) {
  size_t low = 0, high = process->piece_count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (process->pieces[middle].end <= address)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

static bool insert_piece(struct heap_process *process, struct heap_piece piece) {
  if (process->piece_count == LIMIT_HEAP_BLOCKS ||
      ARRAY_RESERVE(process->pieces, process->piece_capacity, process->piece_count + 1) < 0)
    return false;
  size_t index = find_piece(process, piece.start);
  memmove(process->pieces + index + 1, process->pieces + index,
          (process->piece_count++ - index) * sizeof piece);
  process->pieces[index] = piece;
  piece.block->pieces++;
  return true;
}

static void remove_piece(struct heap_process *process, size_t index) {
  process->pieces[index].block->pieces--;
  memmove(process->pieces + index, process->pieces + index + 1,
          (--process->piece_count - index) * sizeof *process->pieces);
}

struct heap_block *heap_mapping_at(const struct heap_process *process, uint64_t address) {
  size_t index = find_piece(process, address);
  return index < process->piece_count && process->pieces[index].start <= address
             ? process->pieces[index].block
             : NULL;
}

static uint64_t page_end(uint64_t address) {
  return (address + (uint64_t)getpagesize() - 1) & -(uint64_t)getpagesize();
}

static bool link_block(struct heap_process *process, struct heap_block *block, bool is_mapping) {
  if (!is_mapping)
    return table_put(&process->blocks, block->address, block) == 0;
  return insert_piece(process, (struct heap_piece){block->address & -(uint64_t)getpagesize(),
                                                   page_end(block->address + block->size), block});
}

static void unlink_block(struct heap_process *process, struct heap_block *block) {
  if (table_get(&process->blocks, block->address) == block)
    table_remove(&process->blocks, block->address);
  for (size_t i = find_piece(process, block->address); block->pieces;)
    if (process->pieces[i].block == block)
      remove_piece(process, i);
    else
      i++;
}

void heap_block_add(struct heap_capture *capture, struct heap_process *process,
                    const struct sample *sample, const struct heap_note *note, bool is_mapping) {
  struct sample_source *source = capture->prober.source;
  uint64_t size = sample->header.running.weight, time_ns = sample->header.time_ns;
  struct heap_block *block =
      capture->block_count < LIMIT_HEAP_BLOCKS ? malloc(sizeof *block) : NULL;
  if (block)
    *block = (struct heap_block){.id = ++capture->last_id,
                                 .address = note->address,
                                 .size = size,
                                 .born_ns = time_ns,
                                 .allocator = is_mapping ? HEAP_NO_ALLOCATOR : note->allocator};
  if (!block || !link_block(process, block, is_mapping)) {
    free(block);
    source_lose(source, "too_many_blocks", 1);
    return;
  }
  if (!profile_stream_add(source->pipeline->stream, sample, note->multiple)) {
    unlink_block(process, block);
    free(block);
    return;
  }
  uint64_t footprint =
      size <= HEAP_SMALL_BLOCK_BYTES ? heap_footprint(block->allocator, size) : size;
  block->resident_bytes = size <= HEAP_SMALL_BLOCK_BYTES ? footprint : 0;
  process->allocators |= is_mapping ? 0 : 1U << block->allocator;
  if (block->allocator == HEAP_JEMALLOC)
    process->jemalloc.witness = block->address;
  list_append(process->all_blocks.next, &block->link);
  capture->block_count++;
  follow_block_count(capture);
  HEAP_SEND(capture, BLOCK, HeapBlock, block->id, process->number, heap_wire_time(capture, time_ns),
            is_mapping ? sonde_HeapCalls_HEAP_CALLS_MMAP : sonde_HeapCalls_HEAP_CALLS_MALLOC,
            (uint32_t)(footprint - size),
            capture->windows[is_mapping ? HEAP_GROUP_MMAP : HEAP_GROUP_MALLOC].record.probe_ns,
            block->address);
}

void heap_block_free(struct heap_capture *capture, struct heap_process *process,
                     struct heap_block *block, uint64_t time_ns, sonde_HeapEvidence evidence) {
  HEAP_SEND(capture, FREE, HeapFree, block->id, heap_wire_time(capture, time_ns), evidence);
  unlink_block(process, block);
  block_forget(capture, block);
}

void heap_range_free(struct heap_capture *capture, struct heap_process *process, uint64_t address,
                     uint64_t size, uint64_t time_ns) {
  uint64_t start = address & -(uint64_t)getpagesize(), end = page_end(address + size);
  for (size_t i; size && start < end && (i = find_piece(process, start)) < process->piece_count &&
                 process->pieces[i].start < end;) {
    struct heap_piece piece = process->pieces[i];
    struct heap_block *block = piece.block;
    uint64_t bytes = MIN(piece.end, end) - MAX(piece.start, start);
    remove_piece(process, i);
    if (piece.start < start)
      insert_piece(process, (struct heap_piece){piece.start, start, block});
    if (piece.end > end)
      insert_piece(process, (struct heap_piece){end, piece.end, block});
    if (!block->pieces || bytes >= block->size) {
      heap_block_free(capture, process, block, time_ns, sonde_HeapEvidence_HEAP_EVIDENCE_CALL);
      continue;
    }
    HEAP_SEND(capture, FREE, HeapFree, block->id, heap_wire_time(capture, time_ns),
              sonde_HeapEvidence_HEAP_EVIDENCE_CALL, bytes);
    block->size -= bytes;
    block->resident_bytes = MIN(block->resident_bytes, block->size);
    // Its address stays that of its first piece.
    if (start <= block->address) {
      for (i = find_piece(process, block->address); process->pieces[i].block != block;)
        i++;
      block->address = process->pieces[i].start;
    }
  }
}
