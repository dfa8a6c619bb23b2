// Records of the BPF source, whose names and sizes follow from what a target does. All that a
// decoded record points to must be readable.
#include "backends/sampler/bpf/decoder.h"
#include "fuzz/harness.h"
#include <assert.h>

static volatile uint8_t sink;

static void read_ends(const void *bytes, size_t size) {
  if (size)
    sink = ((const uint8_t *)bytes)[0] ^ ((const uint8_t *)bytes)[size - 1];
}

static void check_sample(const struct raw_sample *sample) {
  const struct unwind_input *user = &sample->user;
  read_ends(user->stack, user->stack_size);
  for (size_t i = 0; i < user->piece_count; i++)
    read_ends(user->pieces[i].bytes, user->pieces[i].size);
  read_ends(user->chain, 8 * user->chain_depth);
  read_ends(sample->kernel_chain, 8 * sample->kernel_depth);
  read_ends(sample->runtime, sample->runtime_size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  struct bpf_decoder decoder = {0};
  for (struct cursor input = cursor_make(data, size); cursor_left(&input) > 2;) {
    struct cursor piece = input_piece(&input);
    size_t length = cursor_left(&piece);
    AUTO_FREE uint8_t *record = calloc(1, MAX(length, 1));
    if (length)
      memcpy(record, piece.at, length);
    struct raw_sample sample;
    struct sideband sideband;
    enum bpf_decoded kind = bpf_decode(&decoder, cursor_make(record, length), &sample, &sideband);
    if (kind == BPF_DECODED_SAMPLE)
      check_sample(&sample);
    if (kind == BPF_DECODED_SIDEBAND && sideband.kind == SIDEBAND_MAP)
      assert(sideband.mapping.start < sideband.mapping.end &&
             strlen(sideband.mapping.path) < 65536);
    assert(strnlen(decoder.comm, sizeof decoder.comm) < sizeof decoder.comm);
  }
  bpf_decoder_free(&decoder);
  return 0;
}
