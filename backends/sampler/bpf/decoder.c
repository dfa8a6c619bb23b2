#include "backends/sampler/bpf/decoder.h"

#include "backends/sampler/bpf/programs/wait_records.h"
#include <sys/mman.h>
#include <sys/sysmacros.h>

enum {
  CACHE_BYTES = CACHE_PAGES * STACK_PAGE_BYTES,
  KERNEL_MINOR_BITS = 20,
};

// Stands for a cache that could not be had. The programs will not send its pages again.
static uint8_t missing_cache;

void bpf_decoder_free(struct bpf_decoder *decoder) {
  for (size_t i = 0; i < ARRAY_SIZE(decoder->caches); i++) {
    if (decoder->caches[i] && decoder->caches[i] != &missing_cache)
      munmap(decoder->caches[i], CACHE_BYTES);
    decoder->caches[i] = NULL;
  }
}

static enum bpf_decoded decode_page(struct bpf_decoder *decoder, struct cursor record) {
  const struct record_page *page = (const void *)cursor_take(&record, sizeof *page);
  size_t size = cursor_left(&record);
  if (record.failed || page->workspace >= MOST_WORKSPACES || page->offset + size > CACHE_BYTES)
    return BPF_DECODED_MALFORMED;
  uint8_t **cache = &decoder->caches[page->workspace];
  if (!*cache) {
    void *memory =
        mmap(NULL, CACHE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *cache = memory == MAP_FAILED ? &missing_cache : memory;
  }
  if (*cache != &missing_cache)
    memcpy(*cache + page->offset, record.at, size);
  return BPF_DECODED_NOTHING;
}

// Adds a piece for each run of pages that were present. False if there is no room.
static bool add_pieces(struct bpf_decoder *decoder, const struct record_sample *fields,
                       const struct stack_area *area, size_t *count) {
  const uint8_t *cache = decoder->caches[fields->workspace];
  size_t first = (size_t)area->position * STACK_PAGE_BYTES + area->start % STACK_PAGE_BYTES;
  size_t end = first + area->size;
  if (end > CACHE_BYTES)
    return false;
  struct unwind_piece *run = NULL;
  for (size_t at = first, next; cache && cache != &missing_cache && at < end; at = next) {
    size_t position = at / STACK_PAGE_BYTES;
    next = MIN((position + 1) * STACK_PAGE_BYTES, end);
    if (!(fields->present[position / 64] >> position % 64 & 1)) {
      run = NULL;
      continue;
    }
    if (!run) {
      if (*count == ARRAY_SIZE(decoder->pieces))
        return false;
      run = &decoder->pieces[(*count)++];
      *run = (struct unwind_piece){area->start + (at - first), cache + at};
    }
    run->size += next - at;
  }
  return true;
}

static bool decode_stacks(struct bpf_decoder *decoder, const struct record_sample *fields,
                          struct unwind_input *user) {
  size_t count = 0;
  for (size_t i = 0; i < fields->area_count; i++)
    if (!add_pieces(decoder, fields, &fields->areas[i], &count))
      return false;
  user->pieces = decoder->pieces;
  user->piece_count = count;
  uint64_t skipped = count ? arch_stack_pointer(&user->registers) - user->pieces->start : 0;
  if (count && skipped < user->pieces->size) {
    user->stack = user->pieces->bytes + skipped;
    user->stack_size = user->pieces->size - skipped;
    user->pieces++;
    user->piece_count--;
  }
  return true;
}

// Sets the sample's header and kernel frames.
static enum bpf_decoded decode_wait(struct bpf_decoder *decoder, struct cursor record,
                                    struct raw_sample *sample) {
  struct record_wait fields;
  const uint8_t *start = cursor_take(&record, offsetof(struct record_wait, frames));
  if (record.failed)
    return BPF_DECODED_MALFORMED;
  memcpy(&fields, start, offsetof(struct record_wait, frames));
  cursor_take(&record, fields.own_frames * sizeof *fields.frames);
  if (record.failed || fields.state > STATE_STOPPED || fields.cause > CAUSE_TIMER)
    return BPF_DECODED_MALFORMED;
  sample->kernel_chain = record.at;
  sample->kernel_depth = cursor_left(&record) / sizeof *fields.frames;
  memcpy(decoder->comm, fields.comm, COMM_BYTES - 1);
  uint64_t offset_ns = (uint64_t)decoder->clock_offset_ns;
  struct sample_header *header = &sample->header;
  *header = (struct sample_header){SAMPLE_WAKER,
                                   fields.header.cpu,
                                   fields.header.pid,
                                   fields.header.tid,
                                   fields.header.time_ns + offset_ns,
                                   .waker = {fields.wakee_tid, fields.since_ns + offset_ns}};
  if (fields.wakee_tid)
    return BPF_DECODED_SAMPLE;
  header->kind = SAMPLE_WAIT;
  header->wait = (struct measured_wait){
      fields.first_ns + offset_ns,
      fields.since_ns + offset_ns,
      fields.woken_ns + offset_ns,
      fields.flags & WAIT_IS_EXACT ? 0 : fields.blocked_count,
      fields.flags & WAIT_IS_EXACT ? 0 : fields.runnable_count,
      fields.state,
      fields.cause,
      .is_exact = fields.flags & WAIT_IS_EXACT,
      .is_long = fields.flags & WAIT_IS_LONG,
      .is_for_totals = fields.flags & WAIT_IS_FOR_TOTALS,
      .has_user_stack = sample->user_state != USER_STATE_NONE,
      .has_waker = fields.flags & WAIT_HAS_WAKER,
      .began_earlier = fields.flags & WAIT_BEGAN_EARLIER,
      .was_throttled = fields.flags & WAIT_WAS_THROTTLED,
  };
  return header->tid ? BPF_DECODED_SAMPLE : BPF_DECODED_MALFORMED;
}

static enum bpf_decoded decode_sample(struct bpf_decoder *decoder, struct cursor record,
                                      struct raw_sample *sample) {
  const struct record_sample *fields = (const void *)cursor_take(&record, sizeof *fields);
  if (record.failed || fields->workspace >= MOST_WORKSPACES || fields->area_count > SAMPLE_AREAS)
    return BPF_DECODED_MALFORMED;
  if ((int32_t)(fields->cache_epoch - decoder->first_epoch) < 0)
    return BPF_DECODED_NOTHING;
  const struct record_header *header = &fields->header;
  bool is_in_doubt = header->flags & SAMPLE_IS_IN_DOUBT ||
                     (header->flags & SAMPLE_IS_UNCHECKED && decoder->has_just_missed);
  *sample = (struct raw_sample){
      {SAMPLE_RUNNING, header->cpu, header->pid, header->tid,
       header->time_ns + (uint64_t)decoder->clock_offset_ns, .running = {fields->weight}},
      .user_state = !(header->flags & SAMPLE_HAS_USER) ? USER_STATE_NONE
                    : header->flags & SAMPLE_IS_32_BIT ? USER_STATE_32_BIT
                                                       : USER_STATE_NATIVE,
      .stack_is_full = header->flags & SAMPLE_IS_CUT,
      .mapping_doubt = is_in_doubt ? decoder->missed_records + 1 : 0,
  };
  memcpy(decoder->comm, fields->comm, COMM_BYTES - 1);
  if (sample->user_state != USER_STATE_NONE)
    arch_registers_from_user_regs(&sample->user.registers, fields->registers,
                                  sizeof fields->registers);
  if (!decode_stacks(decoder, fields, &sample->user))
    return BPF_DECODED_MALFORMED;
  sample->user.chain = cursor_take(&record, fields->chain_size);
  sample->user.chain_depth = fields->chain_size / 8;
  sample->kernel_chain = cursor_take(&record, fields->kernel_size);
  sample->kernel_depth = fields->kernel_size / 8;
  sample->runtime = cursor_take(&record, fields->runtime_size);
  sample->runtime_size = fields->runtime_size;
  if (header->type == RECORD_WAIT_SAMPLE && !record.failed)
    return decode_wait(decoder, cursor_make(sample->kernel_chain, fields->kernel_size), sample);
  return record.failed ? BPF_DECODED_MALFORMED : BPF_DECODED_SAMPLE;
}

static enum bpf_decoded decode_note(const struct bpf_decoder *decoder, struct cursor record,
                                    struct raw_sample *sample) {
  const struct record_note *fields = (const void *)cursor_take(&record, sizeof *fields);
  if (record.failed)
    return BPF_DECODED_MALFORMED;
  const struct record_header *header = &fields->header;
  *sample = (struct raw_sample){{SAMPLE_RUNNING, header->cpu, header->pid, header->tid,
                                 header->time_ns + (uint64_t)decoder->clock_offset_ns,
                                 .running = {fields->note.weight}},
                                .kernel_chain = (const uint8_t *)&fields->note,
                                .kernel_depth = sizeof fields->note / 8};
  return BPF_DECODED_NOTE;
}

// The names come innermost first, so the path is written from its end. NULL if they do not fit.
static const char *path_join(struct bpf_decoder *decoder, struct cursor names, bool is_deleted) {
  static const char deleted[] = " (deleted)";
  char *at = decoder->path + sizeof decoder->path - sizeof deleted;
  memcpy(at, deleted, sizeof deleted);
  if (!is_deleted)
    *at = 0;
  do {
    const char *name = cursor_left(&names) ? cursor_string(&names) : "";
    size_t size = names.failed ? 0 : strlen(name);
    if (names.failed || size >= (size_t)(at - decoder->path))
      return NULL;
    memcpy(at -= size, name, size);
    *--at = '/';
  } while (cursor_left(&names));
  return at;
}

static bool decode_mapping(struct bpf_decoder *decoder, struct cursor record,
                           struct sideband *sideband) {
  const struct record_mapping *fields = (const void *)cursor_take(&record, sizeof *fields);
  if (record.failed || fields->end <= fields->start)
    return false;
  sideband->mapping = (struct proc_mapping){
      .start = fields->start,
      .end = fields->end,
      .offset = fields->offset,
      .device = makedev(fields->device >> KERNEL_MINOR_BITS,
                        fields->device & ((1U << KERNEL_MINOR_BITS) - 1)),
      .inode = fields->inode,
      .generation = fields->generation,
      .time_ns = fields->header.flags & MAPPING_IS_FOUND ? 0 : sideband->time_ns,
      .executable = true,
      .path = fields->header.flags & MAPPING_HAS_FILE
                  ? path_join(decoder, record, fields->header.flags & MAPPING_IS_DELETED)
              : cursor_left(&record) ? cursor_string(&record)
                                     : "",
  };
  return sideband->mapping.path && !record.failed;
}

static bool decode_task(struct bpf_decoder *decoder, struct cursor record,
                        struct sideband *sideband) {
  const struct record_task *fields = (const void *)cursor_take(&record, sizeof *fields);
  if (record.failed)
    return false;
  if (sideband->kind == SIDEBAND_FORK) {
    sideband->parent.pid = fields->parent.pid;
    sideband->parent.tid = fields->parent.tid;
  } else {
    sideband->comm = memcpy(decoder->comm, fields->comm, COMM_BYTES - 1);
  }
  return true;
}

enum bpf_decoded bpf_decode(struct bpf_decoder *decoder, struct cursor record,
                            struct raw_sample *sample, struct sideband *sideband) {
  static const enum sideband_kind kinds[] = {
      [RECORD_MAPPING] = SIDEBAND_MAP,   [RECORD_FORK] = SIDEBAND_FORK,
      [RECORD_RENAME] = SIDEBAND_RENAME, [RECORD_EXEC] = SIDEBAND_EXEC,
      [RECORD_EXIT] = SIDEBAND_EXIT,
  };
  const struct record_header *header = (const struct record_header *)record.at;
  if (cursor_left(&record) >= sizeof *header && header->type == RECORD_NOTE)
    return decode_note(decoder, record, sample);
  if (cursor_left(&record) >= sizeof *header && header->type == RECORD_WAIT) {
    *sample = (struct raw_sample){0};
    return decode_wait(decoder, record, sample);
  }
  if (cursor_left(&record) < sizeof *header || header->type >= ARRAY_SIZE(kinds))
    return BPF_DECODED_MALFORMED;
  if (header->type == RECORD_SAMPLE || header->type == RECORD_WAIT_SAMPLE)
    return decode_sample(decoder, record, sample);
  if (header->type == RECORD_PAGE)
    return decode_page(decoder, record);
  *sideband = (struct sideband){kinds[header->type], header->pid, header->tid,
                                header->time_ns + (uint64_t)decoder->clock_offset_ns};
  bool is_sound = header->type == RECORD_MAPPING ? decode_mapping(decoder, record, sideband)
                  : header->type <= RECORD_EXEC  ? decode_task(decoder, record, sideband)
                                                 : true;
  return is_sound ? BPF_DECODED_SIDEBAND : BPF_DECODED_MALFORMED;
}
