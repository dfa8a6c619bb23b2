// Turns the programs' records into raw samples and sideband. It holds the cache of stack
// pages, to which samples refer. Results point into the record and the decoder.
#pragma once

#include "backends/sampler/bpf/programs/records.h"
#include "base/cursor.h"
#include "profile/source.h"

// Zeroed is empty.
struct bpf_decoder {
  int64_t clock_offset_ns;
  uint32_t first_epoch;    // earlier samples refer to pages that were sent before it began
  uint32_t missed_records; // lost, or skipped by the kernel; the caller sets both
  bool has_just_missed;
  uint8_t *caches[MOST_WORKSPACES]; // touched only as deep as stacks have been
  struct unwind_piece pieces[SAMPLE_AREAS + CACHE_PAGES];
  char comm[COMM_BYTES]; // of the latest sample, exec or rename
  char path[1 + PATH_BYTES + 2 * 256];
};

enum bpf_decoded {
  BPF_DECODED_NOTHING, // the record was for the decoder itself
  BPF_DECODED_SAMPLE,
  BPF_DECODED_NOTE, // a sample that has only its header, and the note in place of kernel frames
  BPF_DECODED_SIDEBAND,
  BPF_DECODED_MALFORMED,
};

// The record is 8-byte aligned. Decoding one twice in a row does no harm.
enum bpf_decoded bpf_decode(struct bpf_decoder *decoder, struct cursor record,
                            struct raw_sample *sample, struct sideband *sideband);
void bpf_decoder_free(struct bpf_decoder *decoder);
