// Follows the sampled blocks of each process to their free, and tells the client of both.
#pragma once

#include "backends/probe/heap/state.h"

// Finds or adds it. NULL when out of memory.
struct heap_process *heap_process_get(struct heap_capture *capture, uint32_t pid, uint64_t time_ns);
void heap_processes_follow(struct heap_capture *capture, const struct sideband *sideband);
void heap_processes_free(struct heap_capture *capture);

// Sends the sample, whose weight is the size, and the block. `sample` has no more use.
void heap_block_add(struct heap_capture *capture, struct heap_process *process,
                    const struct sample *sample, const struct heap_note *note, bool is_mapping);
// Of an allocator's block, or of all that is left of a mapping.
void heap_block_free(struct heap_capture *capture, struct heap_process *process,
                     struct heap_block *block, uint64_t time_ns, sonde_HeapEvidence evidence);
void heap_range_free(struct heap_capture *capture, struct heap_process *process, uint64_t address,
                     uint64_t size, uint64_t time_ns);

// The mapping that the address is in, or NULL.
struct heap_block *heap_mapping_at(const struct heap_process *process, uint64_t address);
