// The file is read twice: its end has the last word on the info and on some names, and a filter
// needs both from the start. To be named again it is read once more, to find its overloads.
#include "formats/capture_file.h"
#include "profile/renumbering.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/cursor.h"
#include "base/table.h"
#include "formats/input_limits.h"
#include "profile/resymbolizer.h"
#include <errno.h>
#include <inttypes.h>
#include <libdeflate.h>
#include <stdio.h>

struct reader {
  struct input_stream *stream;
  struct error *error;
  uint64_t offset; // of the next block

  // From the first pass.
  struct profile *summary; // only its info
  uint64_t sound_size;
  bool has_end, is_damaged;
  struct interner late_places, late_texts;
  struct table late_names; // by a place's id, one in `late_texts` plus one

  // The rows since the file last started over.
  struct profile *tables;
  struct interner texts;
  struct renumbering text_ids, mappings, functions, locations, stacks, threads;

  bool skips_samples;
  struct buffer place;
  uint64_t time_us, wait_unix_ns, fields[CAPTURE_FIELDS];
  struct profile_line *lines;
  size_t line_capacity;
  bool is_wall;
  struct resymbolizer resymbolizer;
  struct profile_selector selector;
};

typedef int record_reader(struct reader *reader, uint64_t type, struct cursor *payload);

static void forget_rows(struct reader *reader) {
  profile_free(reader->tables);
  reader->tables = NULL;
  interner_free(&reader->texts);
  struct renumbering *all[] = {&reader->text_ids,  &reader->mappings, &reader->functions,
                               &reader->locations, &reader->stacks,   &reader->threads};
  for (size_t i = 0; i < ARRAY_SIZE(all); i++) {
    free(all[i]->ours);
    *all[i] = (struct renumbering){0};
  }
}

static void reader_free(struct reader *reader) {
  forget_rows(reader);
  profile_free(reader->summary);
  interner_free(&reader->late_places);
  interner_free(&reader->late_texts);
  buffer_free(&reader->place);
  table_free(&reader->late_names);
  free(reader->lines);
  resymbolizer_free(&reader->resymbolizer);
  profile_selector_free(&reader->selector);
}

static int out_of_memory(const struct reader *reader) {
  return ERROR(reader->error, -ENOMEM, "out of memory");
}

static int read_header(struct reader *reader) {
  int result = input_stream_fill(reader->stream, CAPTURE_FILE_HEADER_BYTES, reader->error);
  struct cursor header = cursor_make(reader->stream->window.data, reader->stream->window.size);
  cursor_take(&header, strlen(CAPTURE_FILE_MAGIC));
  uint32_t version = cursor_u32(&header);
  if (result < 0)
    return result;
  if (header.failed)
    return ERROR(reader->error, -ENODATA, "it is cut short; copy the file again");
  if (version > CAPTURE_FILE_VERSION)
    return ERROR(reader->error, -ENOTSUP, "a newer sonde wrote it; upgrade to read it");
  buffer_consume(&reader->stream->window, reader->offset = CAPTURE_FILE_HEADER_BYTES);
  return 0;
}

// Returns 1, or 0 if no sound block comes next, or a negative errno.
static int read_block(struct reader *reader, record_reader *read) {
  struct buffer *window = &reader->stream->window;
  int result = input_stream_fill(reader->stream, CAPTURE_BLOCK_HEADER_BYTES, reader->error);
  struct cursor block = cursor_make(window->data, window->size);
  uint32_t size = cursor_u32(&block), checksum = cursor_u32(&block);
  if (result < 0 || block.failed)
    return result;
  if ((reader->is_damaged = !size || size > LIMIT_INPUT_PIECE_BYTES))
    return 0;
  size_t whole_size = CAPTURE_BLOCK_HEADER_BYTES + size;
  if ((result = input_stream_fill(reader->stream, whole_size, reader->error)) < 0 ||
      window->size < whole_size)
    return result;
  block = cursor_make(window->data + CAPTURE_BLOCK_HEADER_BYTES, size);
  if ((reader->is_damaged = libdeflate_crc32(0, block.at, size) != checksum))
    return 0;
  while (cursor_left(&block)) {
    uint64_t type = cursor_varint(&block);
    struct cursor payload = cursor_slice(&block, cursor_varint(&block));
    if (!payload.failed && (result = read(reader, type, &payload)) < 0)
      return result;
    if (payload.failed)
      return ERROR(reader->error, -EBADMSG, "the block at byte %" PRIu64 " is malformed",
                   reader->offset);
  }
  buffer_consume(window, whole_size);
  reader->offset += whole_size;
  return 1;
}

static int read_info(struct reader *reader, struct cursor *payload) {
  struct profile_info info = {0};
  const char **texts[] = {&info.title,      &info.quality,    &info.time_name, &info.event_name,
                          &info.count_name, &info.count_unit, &info.host};
  uint64_t *numbers[] = {&info.period_ns, &info.start_unix_ns, &info.duration_ns, &info.slot_ns};
  for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
    *texts[i] = cursor_string(payload);
  for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
    *numbers[i] = cursor_varint(payload);
  uint64_t flags = cursor_varint(payload);
  info.lacks_threads = flags & CAPTURE_FLAG_LACKS_THREADS;
  info.is_partial = flags & CAPTURE_FLAG_IS_PARTIAL;
  info.has_wakers = flags & CAPTURE_FLAG_HAS_WAKERS;
  uint64_t *optional[] = {&info.longer_than_ns, &info.lost_waits, &info.thinned_waits};
  for (size_t i = 0; i < ARRAY_SIZE(optional) && cursor_left(payload); i++)
    *optional[i] = cursor_varint(payload);
  // The first is of the samples as they were written, and the last of a sum made beside them.
  if (reader->summary)
    info.slot_ns = profile_info(reader->summary)->slot_ns;
  profile_free(reader->summary);
  if (!(reader->summary = profile_new()))
    return out_of_memory(reader);
  profile_set_info(reader->summary, &info);
  return input_check_limits(reader->summary, reader->error);
}

static int survey_record(struct reader *reader, uint64_t type, struct cursor *payload) {
  reader->has_end |= type == CAPTURE_RECORD_END;
  if (type == CAPTURE_RECORD_INFO)
    return read_info(reader, payload);
  if (type != CAPTURE_RECORD_LATE_NAMES)
    return 0;
  struct cursor place = cursor_slice(payload, cursor_varint(payload));
  uint32_t id, names;
  if (interner_add(&reader->late_places, place.at, cursor_left(&place), &id) < 0 ||
      interner_add(&reader->late_texts, payload->at, cursor_left(payload), &names) < 0 ||
      table_put(&reader->late_names, id, (void *)((uintptr_t)names + 1)) < 0)
    return out_of_memory(reader);
  return input_check_expansion(reader->late_names.count, reader->stream->file_size, reader->error);
}

static int survey(struct reader *reader) {
  int result = read_header(reader);
  while (result >= 0 && !reader->has_end && (result = read_block(reader, survey_record)) > 0)
    continue;
  reader->sound_size = reader->offset;
  if (result < 0)
    return result;
  if (!reader->summary)
    return ERROR(reader->error, -EBADMSG, "it is %s at its start; copy the file again",
                 reader->is_damaged ? "damaged" : "cut short");
  if (reader->has_end)
    return input_stream_fill(reader->stream, 1, reader->error)
               ?: reader->stream->window.size
                  ? ERROR(reader->error, -EBADMSG,
                          "more follows its end; to merge captures, name each file")
                  : 0;
  struct profile_info info = *profile_info(reader->summary);
  char sentence[128] = "it stops short, as when sonde is killed or is still writing it";
  if (reader->is_damaged)
    snprintf(sentence, sizeof sentence,
             "it is damaged at byte %" PRIu64 ", and only what comes before was read",
             reader->offset);
  info.quality = sentence;
  info.is_partial = true;
  profile_set_info(reader->summary, &info);
  return 0;
}

static int define(struct reader *reader, struct renumbering *indexes, uint32_t index) {
  if (profile_failed(reader->tables) || renumbering_append(indexes, index) < 0)
    return out_of_memory(reader);
  return input_check_expansion(indexes->count, reader->stream->file_size, reader->error);
}

static uint32_t index_at(const struct renumbering *indexes, uint64_t number,
                         struct cursor *payload) {
  if (number < indexes->count)
    return indexes->ours[number];
  cursor_fail(payload);
  return 0;
}

// Where 0 is none.
static uint32_t take_optional(const struct renumbering *indexes, struct cursor *payload) {
  uint64_t number = cursor_varint(payload);
  return number ? index_at(indexes, number - 1, payload) : PROFILE_NONE;
}

static const char *text_at(const struct reader *reader, uint64_t number, struct cursor *payload) {
  uint32_t id = number ? index_at(&reader->text_ids, number - 1, payload) : 0;
  return number && !payload->failed ? interner_key(&reader->texts, id) : "";
}

static const char *take_text(const struct reader *reader, struct cursor *payload) {
  return text_at(reader, cursor_varint(payload), payload);
}

static int read_text(struct reader *reader, struct cursor *payload) {
  uint32_t id;
  return interner_add(&reader->texts, payload->at,
                      MIN(cursor_left(payload), (size_t)LIMIT_PROFILE_TEXT_BYTES + 1), &id) < 0
             ? out_of_memory(reader)
             : define(reader, &reader->text_ids, id);
}

static int read_mapping(struct reader *reader, struct cursor *payload) {
  struct profile_mapping mapping = {take_text(reader, payload)};
  mapping.build_id = take_text(reader, payload);
  mapping.start = cursor_varint(payload);
  mapping.limit = cursor_varint(payload);
  mapping.offset = cursor_varint(payload);
  uint64_t code = cursor_varint(payload);
  mapping.code = code <= PROFILE_CODE_RUNTIME ? (enum profile_code)code : PROFILE_CODE_NATIVE;
  return define(reader, &reader->mappings, profile_add_mapping(reader->tables, &mapping));
}

static int read_function(struct reader *reader, struct cursor *payload) {
  struct profile_function function = {take_text(reader, payload)};
  function.system_name = take_text(reader, payload);
  function.file = take_text(reader, payload);
  return define(reader, &reader->functions, profile_add_function(reader->tables, &function));
}

// A late name replaces only another name of the same symbol, or the lack of one.
static void apply_late_names(struct reader *reader, const struct profile_location *location) {
  uint32_t id;
  capture_file_place(reader->tables, location, &reader->place);
  if (!reader->place.size ||
      !interner_find(&reader->late_places, reader->place.data, reader->place.size, &id))
    return;
  id = (uint32_t)(uintptr_t)table_get(&reader->late_names, id) - 1;
  struct cursor names = cursor_make(interner_key(&reader->late_texts, id),
                                    interner_key_size(&reader->late_texts, id));
  for (size_t i = 0; i < location->line_count && !profile_failed(reader->tables); i++) {
    const struct profile_function *early =
        profile_function(reader->tables, reader->lines[i].function);
    struct profile_function late = {cursor_string(&names), .file = early->file};
    late.system_name = cursor_string(&names);
    if (!names.failed && (strcmp(early->system_name, late.system_name) == 0 ||
                          strcmp(early->name, PROFILE_JIT_NAME) == 0))
      reader->lines[i].function = profile_add_function(reader->tables, &late);
  }
}

static int read_location(struct reader *reader, struct cursor *payload) {
  struct profile_location location = {take_optional(&reader->mappings, payload)};
  location.address = cursor_varint(payload);
  uint64_t count = cursor_varint(payload);
  if (!count || count > cursor_left(payload))
    cursor_fail(payload);
  for (; location.line_count < count && !payload->failed; location.line_count++) {
    if (ARRAY_RESERVE(reader->lines, reader->line_capacity, location.line_count + 1) < 0)
      return out_of_memory(reader);
    struct profile_line *line = &reader->lines[location.line_count];
    line->function = index_at(&reader->functions, cursor_varint(payload), payload);
    line->line = (uint32_t)cursor_varint(payload);
  }
  if (payload->failed)
    return 0;
  location.lines = reader->lines;
  apply_late_names(reader, &location);
  if (profile_failed(reader->tables))
    return out_of_memory(reader);
  return define(reader, &reader->locations,
                resymbolizer_add_location(&reader->resymbolizer, reader->tables, &location));
}

static int read_stacks(struct reader *reader, struct cursor *payload) {
  int result = 0;
  while (result == 0 && cursor_left(payload)) {
    uint64_t back = cursor_varint(payload);
    uint32_t caller =
        back ? index_at(&reader->stacks, reader->stacks.count - back, payload) : PROFILE_NONE;
    uint32_t location = index_at(&reader->locations, cursor_varint(payload), payload);
    if (!payload->failed)
      result = define(reader, &reader->stacks, profile_add_stack(reader->tables, caller, location));
  }
  return result;
}

static int read_thread(struct reader *reader, struct cursor *payload) {
  struct profile_thread thread = {take_text(reader, payload)};
  thread.cgroup = take_text(reader, payload);
  thread.container_id = take_text(reader, payload);
  thread.unit = take_text(reader, payload);
  thread.pid = (uint32_t)cursor_varint(payload);
  thread.tid = (uint32_t)cursor_varint(payload);
  return define(reader, &reader->threads, profile_add_thread(reader->tables, &thread));
}

static int read_samples(struct reader *reader, struct cursor *payload) {
  uint64_t *fields = reader->fields, slot_ns = profile_info(reader->summary)->slot_ns;
  while (cursor_left(payload)) {
    uint64_t head = cursor_varint(payload);
    reader->time_us += head & 2 ? -(head >> 2) : head >> 2;
    uint32_t stack = take_optional(&reader->stacks, payload);
    uint64_t changed = head & 1 ? cursor_varint(payload) : 0;
    for (unsigned i = 0; changed; i++, changed >>= 1) {
      uint64_t value = changed & 1 ? cursor_varint(payload) : 0;
      if ((changed & 1) && i < CAPTURE_FIELDS)
        fields[i] = value;
    }
    struct timed_sample timed = {{index_at(&reader->threads, fields[CAPTURE_FIELD_THREAD], payload),
                                  stack, text_at(reader, fields[CAPTURE_FIELD_STATE], payload),
                                  fields[CAPTURE_FIELD_COUNT], fields[CAPTURE_FIELD_TIME],
                                  fields[CAPTURE_FIELD_EVENTS]},
                                 reader->time_us * NS_PER_US,
                                 reader->is_wall && fields[CAPTURE_FIELD_TIME] > slot_ns};
    if (!payload->failed)
      profile_selector_add(&reader->selector, timed);
  }
  return input_check_limits(reader->selector.copier.to, reader->error);
}

static int read_wait(struct reader *reader, struct cursor *payload) {
  uint64_t step = cursor_varint(payload);
  struct profile_wait wait = {reader->wait_unix_ns += step >> 1 ^ -(step & 1)};
  wait.duration_ns = cursor_varint(payload);
  wait.runnable_ns = cursor_varint(payload);
  wait.thread = index_at(&reader->threads, cursor_varint(payload), payload);
  wait.stack = take_optional(&reader->stacks, payload);
  wait.waker_thread = take_optional(&reader->threads, payload);
  wait.waker_stack = take_optional(&reader->stacks, payload);
  uint64_t state = cursor_varint(payload), cause = cursor_varint(payload);
  profile_wait_set_codes(&wait, state, cause, cursor_varint(payload));
  wait.key = cursor_varint(payload);
  if (!payload->failed)
    profile_selector_add_wait(&reader->selector, &wait);
  return input_check_limits(reader->selector.copier.to, reader->error);
}

static int start_over(struct reader *reader) {
  forget_rows(reader);
  reader->tables = profile_new();
  profile_selector_set_source(&reader->selector, reader->tables);
  return reader->tables ? 0 : out_of_memory(reader);
}

static int read_record(struct reader *reader, uint64_t type, struct cursor *payload) {
  switch (type) {
  case CAPTURE_RECORD_TEXT:
    return read_text(reader, payload);
  case CAPTURE_RECORD_MAPPING:
    return read_mapping(reader, payload);
  case CAPTURE_RECORD_FUNCTION:
    return read_function(reader, payload);
  case CAPTURE_RECORD_LOCATION:
    return read_location(reader, payload);
  case CAPTURE_RECORD_STACKS:
    return read_stacks(reader, payload);
  case CAPTURE_RECORD_THREAD:
    return read_thread(reader, payload);
  case CAPTURE_RECORD_SAMPLES:
    return reader->skips_samples ? 0 : read_samples(reader, payload);
  case CAPTURE_RECORD_WAIT:
    return reader->skips_samples ? 0 : read_wait(reader, payload);
  case CAPTURE_RECORD_DROPPED_WAITS:
    profile_count_dropped_waits(reader->selector.copier.to,
                                reader->skips_samples ? 0 : cursor_varint(payload));
    return 0;
  case CAPTURE_RECORD_RESET:
    return start_over(reader);
  default:
    return 0;
  }
}

static int read_again(struct reader *reader, bool skips_samples) {
  reader->skips_samples = skips_samples;
  int result = input_stream_rewind(reader->stream, reader->error) ?: read_header(reader) ?: start_over(reader);
  while (result >= 0 && reader->offset < reader->sound_size)
    if ((result = read_block(reader, read_record)) == 0)
      result = ERROR(reader->error, -ESTALE, "it changed while it was read");
  return MIN(result, 0);
}

int capture_file_read(struct profile *profile, struct input_stream *stream,
                      const struct profile_filter *filter, enum profile_times times,
                      const struct symbol_options *symbols, struct error *error) {
  CLEANUP(reader_free) struct reader reader = {stream, error, .resymbolizer = {symbols}};
  int result = survey(&reader);
  if (result < 0)
    return result;
  const struct profile_info *info = profile_info(reader.summary);
  reader.is_wall = info->slot_ns && strcmp(info->time_name, "wall") == 0;
  result = profile_selector_start(&reader.selector, filter, info, times, profile, error)
 ?: (symbols ? read_again(&reader, true) : 0) ?: read_again(&reader, false);
  if (result < 0)
    return result;
  profile_selector_finish(&reader.selector);
  resymbolizer_explain(&reader.resymbolizer);
  return 0;
}
