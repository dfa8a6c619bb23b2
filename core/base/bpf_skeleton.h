// Comes before a light skeleton of bpftool's, which loads BPF programs with no library at run time.
#pragma once
#pragma GCC system_header

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "base/bpf_retype.h"
#include <bpf/skel_internal.h>

// The data is as ebpf/skeleton.py leaves it.
static inline int skeleton_load(struct bpf_load_and_run_opts *options) {
  uint32_t sizes[2];
  memcpy(sizes, options->data, sizeof sizes);
  size_t size = options->data_sz = sizes[0];
  uint8_t *data = malloc(size);
  int result = -ENOMEM;
  if (data && ZSTD_decompress(data, size, (const uint8_t *)options->data + sizeof sizes,
                              sizes[1]) == size) {
    bpf_retype_apply(data, size);
    options->data = data;
    result = bpf_load_and_run(options);
  }
  free(data);
  return result;
}
#define bpf_load_and_run skeleton_load

// A program's variables start as a page of zeros on the heap, and are not mapped. Releases of
// bpftool and libbpf that come together do not always agree on the arguments of these.
#define skel_prep_map_data(...) calloc(1, 4096)
#define skel_finalize_map_data(address, ...) ((void *)*(address))
#define skel_free_map_data(memory, ...) free(memory)

// Runs a program of the type "syscall", which may change its context. Returns 0 or negative errno.
static inline int skeleton_run(int program_fd, void *context, uint32_t size) {
  union bpf_attr run;
  memset(&run, 0, sizeof run);
  run.test.prog_fd = (uint32_t)program_fd;
  run.test.ctx_in = (uintptr_t)context;
  run.test.ctx_size_in = size;
  return skel_sys_bpf(BPF_PROG_RUN, &run, sizeof run) < 0 ? -errno : 0;
}
