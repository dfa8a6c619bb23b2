#include "formats/capture_file.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/hash.h"
#include "profile/copier.h"
#include "profile/heap_profile.h"
#include "proto/record.h"
#include <errno.h>
#include <libdeflate.h>

// Limit: rows that a `.sonde` file's writer remembers; less where memory is short. Past it: the
// file starts its numbers over, and defines them again.
#define LIMIT_CAPTURE_FILE_ROWS (512 * 1024U)

enum {
  BLOCK_BYTES = 64 * KIB,
  ROW_SHARE = 8, // of the rows that memory allows, as a profile is being gathered beside it
};

void capture_file_place(const struct profile *profile, const struct profile_location *location,
                        struct buffer *key) {
  buffer_clear(key);
  if (location->mapping == PROFILE_NONE || !location->address)
    return;
  const struct profile_mapping *mapping = profile_mapping(profile, location->mapping);
  buffer_append(key, mapping->path, strlen(mapping->path) + 1);
  buffer_append(key, mapping->build_id, strlen(mapping->build_id) + 1);
  buffer_append_varint(key, location->address);
}

static void place_names_free(struct place_names *names) {
  interner_free(&names->places);
  free(names->hashes);
}

// One that there is no memory for is left out, and keeps the names that it was written with.
static void place_names_note(struct place_names *names, const struct profile *profile,
                             const struct profile_location *location, struct buffer *key) {
  uint64_t hash = 0;
  for (size_t i = 0; i < location->line_count; i++) {
    const char *name = profile_function(profile, location->lines[i].function)->name;
    hash = hash_bytes_from(hash, name, strlen(name)) | 1;
  }
  capture_file_place(profile, location, key);
  uint32_t id;
  if (!key->size || key->failed || !profile_rows_fit(names->places.count) ||
      ARRAY_RESERVE(names->hashes, names->capacity, names->places.count + 1) < 0)
    return;
  int added = interner_add(&names->places, key->data, key->size, &id);
  if (added >= 0)
    names->hashes[id] = added || names->hashes[id] == hash ? hash : 0;
}

void capture_writer_free(struct capture_writer *writer) {
  place_names_free(&writer->names);
  profile_free(writer->tables);
  interner_free(&writer->texts);
  buffer_free(&writer->block);
  buffer_free(&writer->samples);
  buffer_free(&writer->waits);
  buffer_free(&writer->record);
}

static void end_block(struct capture_writer *writer, struct buffer *out) {
  struct buffer *block = &writer->block;
  if (!writer->has_begun) {
    buffer_append_text(out, CAPTURE_FILE_MAGIC);
    buffer_append(out, &(uint32_t){CAPTURE_FILE_VERSION}, sizeof(uint32_t));
    writer->has_begun = true;
  }
  out->failed |= block->failed;
  if (!block->size)
    return;
  uint32_t header[] = {(uint32_t)block->size, libdeflate_crc32(0, block->data, block->size)};
  buffer_append(out, header, sizeof header);
  buffer_append(out, block->data, block->size);
  block->size = 0;
}

static void put_record(struct capture_writer *writer, enum capture_record type,
                       struct buffer *payload, struct buffer *out) {
  record_append(&writer->block, type, payload->data, payload->size);
  out->failed |= payload->failed;
  buffer_clear(payload);
  if (writer->block.size >= BLOCK_BYTES)
    end_block(writer, out);
}

static void put_numbers(struct capture_writer *writer, const uint64_t *numbers, size_t count) {
  for (size_t i = 0; i < count; i++)
    buffer_append_varint(&writer->record, numbers[i]);
}

#define PUT_NUMBERS(writer, ...)                                                                   \
  put_numbers(writer, (const uint64_t[]){__VA_ARGS__},                                             \
              sizeof((const uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t))

// Defines it on first use. The empty text is 0.
static uint64_t text_number(struct capture_writer *writer, const char *text) {
  uint32_t index = 0;
  int added = *text ? interner_add(&writer->texts, text, strlen(text), &index) : 0;
  writer->block.failed |= added < 0;
  if (added > 0)
    record_append(&writer->block, CAPTURE_RECORD_TEXT, text, strlen(text));
  return *text ? index + 1 : 0;
}

static void put_texts(struct capture_writer *writer, const char *const *texts, size_t count) {
  for (size_t i = 0; i < count; i++)
    buffer_append_varint(&writer->record, text_number(writer, texts[i]));
}

static void put_info(struct capture_writer *writer, const struct profile_info *info,
                     struct buffer *out) {
  const char *texts[] = {info->title,      info->quality,    info->time_name, info->event_name,
                         info->count_name, info->count_unit, info->host};
  for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
    buffer_append(&writer->record, texts[i], strlen(texts[i]) + 1);
  PUT_NUMBERS(writer, info->period_ns, info->start_unix_ns, info->duration_ns, info->slot_ns,
              (info->lacks_threads ? CAPTURE_FLAG_LACKS_THREADS : 0U) |
                  (info->is_partial ? CAPTURE_FLAG_IS_PARTIAL : 0U) |
                  (info->has_wakers ? CAPTURE_FLAG_HAS_WAKERS : 0U),
              info->longer_than_ns, info->lost_waits, info->thinned_waits);
  put_record(writer, CAPTURE_RECORD_INFO, &writer->record, out);
}

static void put_code(struct capture_writer *writer, struct profile_sizes sizes,
                     struct buffer *out) {
  for (uint32_t i = writer->written.mappings; i < sizes.mappings; i++) {
    const struct profile_mapping *mapping = profile_mapping(writer->tables, i);
    put_texts(writer, (const char *[]){mapping->path, mapping->build_id}, 2);
    PUT_NUMBERS(writer, mapping->start, mapping->limit, mapping->offset, mapping->code);
    put_record(writer, CAPTURE_RECORD_MAPPING, &writer->record, out);
  }
  for (uint32_t i = writer->written.functions; i < sizes.functions; i++) {
    const struct profile_function *function = profile_function(writer->tables, i);
    put_texts(writer, (const char *[]){function->name, function->system_name, function->file}, 3);
    put_record(writer, CAPTURE_RECORD_FUNCTION, &writer->record, out);
  }
  for (uint32_t i = writer->written.locations; i < sizes.locations; i++) {
    struct profile_location location = profile_location(writer->tables, i);
    place_names_note(&writer->names, writer->tables, &location, &writer->record);
    buffer_clear(&writer->record);
    PUT_NUMBERS(writer, (uint32_t)(location.mapping + 1), location.address, location.line_count);
    for (size_t line = 0; line < location.line_count; line++)
      PUT_NUMBERS(writer, location.lines[line].function, location.lines[line].line);
    put_record(writer, CAPTURE_RECORD_LOCATION, &writer->record, out);
  }
}

// Writes the rows that are new, and then the samples and waits that refer to them.
static void put_pending(struct capture_writer *writer, struct buffer *out) {
  if (profile_failed(writer->tables)) {
    out->failed = true;
    return;
  }
  struct profile_sizes sizes = profile_sizes(writer->tables);
  put_code(writer, sizes, out);
  for (uint32_t i = writer->written.stacks; i < sizes.stacks; i++) {
    struct profile_stack stack = profile_stack(writer->tables, i);
    PUT_NUMBERS(writer, stack.caller == PROFILE_NONE ? 0 : i - stack.caller, stack.location);
    if (i + 1 == sizes.stacks || writer->record.size >= BLOCK_BYTES)
      put_record(writer, CAPTURE_RECORD_STACKS, &writer->record, out);
  }
  for (uint32_t i = writer->written.threads; i < sizes.threads; i++) {
    const struct profile_thread *thread = profile_thread(writer->tables, i);
    put_texts(writer,
              (const char *[]){thread->comm, thread->cgroup, thread->container_id, thread->unit},
              4);
    PUT_NUMBERS(writer, thread->pid, thread->tid);
    put_record(writer, CAPTURE_RECORD_THREAD, &writer->record, out);
  }
  writer->written = sizes;
  if (writer->samples.size)
    put_record(writer, CAPTURE_RECORD_SAMPLES, &writer->samples, out);
  buffer_append(&writer->block, writer->waits.data, writer->waits.size);
  out->failed |= writer->waits.failed;
  buffer_clear(&writer->waits);
  if (writer->block.size >= BLOCK_BYTES)
    end_block(writer, out);
}

static void put_wait(struct capture_writer *writer, const struct profile_wait *wait) {
  uint64_t step_ns = wait->start_unix_ns - writer->wait_unix_ns;
  writer->wait_unix_ns = wait->start_unix_ns;
  PUT_NUMBERS(writer, step_ns << 1 ^ -(step_ns >> 63), wait->duration_ns, wait->runnable_ns,
              wait->thread, (uint32_t)(wait->stack + 1), (uint32_t)(wait->waker_thread + 1),
              (uint32_t)(wait->waker_stack + 1), wait->state, wait->cause, wait->flags, wait->key);
  record_append(&writer->waits, CAPTURE_RECORD_WAIT, writer->record.data, writer->record.size);
  writer->waits.failed |= writer->record.failed;
  buffer_clear(&writer->record);
}

static void put_sample(struct capture_writer *writer, struct timed_sample timed) {
  const struct profile_sample *sample = &timed.sample;
  const uint64_t fields[] = {
      [CAPTURE_FIELD_THREAD] = sample->thread,
      [CAPTURE_FIELD_STATE] = text_number(writer, sample->state),
      [CAPTURE_FIELD_COUNT] = sample->count,
      [CAPTURE_FIELD_TIME] = sample->time_ns,
      [CAPTURE_FIELD_EVENTS] = sample->events,
  };
  uint64_t changed = 0, time_us = timed.at_ns / NS_PER_US;
  for (unsigned i = 0; i < CAPTURE_FIELDS; i++)
    changed |= (uint64_t)(fields[i] != writer->fields[i]) << i;
  bool is_earlier = time_us < writer->time_us;
  uint64_t step_us = is_earlier ? writer->time_us - time_us : time_us - writer->time_us;
  buffer_append_varint(&writer->samples, step_us << 2 | (uint64_t)is_earlier << 1 | (changed != 0));
  buffer_append_varint(&writer->samples, (uint32_t)(sample->stack + 1));
  if (changed)
    buffer_append_varint(&writer->samples, changed);
  for (unsigned i = 0; i < CAPTURE_FIELDS; i++)
    if (changed >> i & 1)
      buffer_append_varint(&writer->samples, writer->fields[i] = fields[i]);
  writer->time_us = time_us;
}

static bool is_full(const struct profile *tables) {
  struct profile_sizes sizes = profile_sizes(tables);
  size_t rows = (size_t)sizes.stacks + sizes.threads;
  return rows > LIMIT_CAPTURE_FILE_ROWS || !profile_rows_fit(rows * ROW_SHARE);
}

static void start_over(struct capture_writer *writer, struct buffer *out) {
  if (writer->tables) {
    put_pending(writer, out);
    put_record(writer, CAPTURE_RECORD_RESET, &writer->record, out);
  }
  profile_free(writer->tables);
  interner_free(&writer->texts);
  writer->tables = profile_new();
  writer->written = (struct profile_sizes){0};
  out->failed |= !writer->tables;
}

void capture_writer_add(struct capture_writer *writer, const struct profile *profile,
                        struct buffer *out) {
  AUTO_PROFILE_COPIER struct profile_copier copier = {profile, writer->tables};
  put_info(writer, profile_info(profile), out);
  const struct wait_table *waits = profile_waits(profile);
  size_t samples = profile_sizes(profile).samples, count = samples + waits->count;
  for (size_t i = 0; i < count && !out->failed; i++) {
    if (!writer->tables || is_full(writer->tables)) {
      start_over(writer, out);
      profile_copier_clear(&copier);
      if (!(copier.to = writer->tables))
        return;
    }
    if (i < samples) {
      struct timed_sample timed = profile_timed_sample(profile, (uint32_t)i);
      profile_copier_translate(&copier, &timed.sample);
      put_sample(writer, timed);
    } else {
      struct profile_wait wait = waits->rows[i - samples];
      profile_copier_translate_wait(&copier, &wait);
      put_wait(writer, &wait);
    }
    if (i + 1 == count || writer->samples.size + writer->waits.size >= BLOCK_BYTES)
      put_pending(writer, out);
  }
  if (waits->dropped) {
    PUT_NUMBERS(writer, waits->dropped);
    put_record(writer, CAPTURE_RECORD_DROPPED_WAITS, &writer->record, out);
  }
  end_block(writer, out);
}

// A place that has several names in the end, as where code was replaced, is left as it was written.
static void put_late_names(struct capture_writer *writer, const struct profile *whole,
                           struct buffer *out) {
  CLEANUP(place_names_free) struct place_names last = {0};
  AUTO_BUFFER struct buffer key = {0};
  uint32_t count = profile_sizes(whole).locations, now, before;
  for (uint32_t i = 0; i < count; i++) {
    struct profile_location location = profile_location(whole, i);
    place_names_note(&last, whole, &location, &key);
  }
  for (uint32_t i = 0; i < count; i++) {
    struct profile_location location = profile_location(whole, i);
    capture_file_place(whole, &location, &key);
    if (!interner_find(&last.places, key.data, key.size, &now) || !last.hashes[now] ||
        !interner_find(&writer->names.places, key.data, key.size, &before) ||
        writer->names.hashes[before] == last.hashes[now])
      continue;
    PUT_NUMBERS(writer, key.size);
    buffer_append(&writer->record, key.data, key.size);
    for (size_t line = 0; line < location.line_count; line++) {
      const struct profile_function *function =
          profile_function(whole, location.lines[line].function);
      buffer_append(&writer->record, function->name, strlen(function->name) + 1);
      buffer_append(&writer->record, function->system_name, strlen(function->system_name) + 1);
    }
    put_record(writer, CAPTURE_RECORD_LATE_NAMES, &writer->record, out);
  }
}

static void put_end(struct capture_writer *writer, const struct profile *whole,
                    struct buffer *out) {
  put_info(writer, profile_info(whole), out);
  put_record(writer, CAPTURE_RECORD_END, &writer->record, out);
  end_block(writer, out);
}

void capture_writer_finish(struct capture_writer *writer, const struct profile *whole,
                           struct buffer *out) {
  put_late_names(writer, whole, out);
  put_end(writer, whole, out);
}

int capture_file_write(const struct profile *profile, UNUSED const struct profile *old,
                       struct buffer *out, struct error *error) {
  AUTO_PROFILE struct profile *whole =
      profile_heap_rows(profile) ? profile_whole_heap(profile) : NULL;
  if (profile_heap_rows(profile) && !(profile = whole))
    return ERROR(error, -ENOMEM, "out of memory");
  CLEANUP(capture_writer_free) struct capture_writer writer = {0};
  capture_writer_add(&writer, profile, out);
  put_end(&writer, profile, out);
  return 0;
}
