#include "formats/pprof.h"

#include "base/array.h"
#include "formats/gzip.h"
#include "profile/heap_profile.h"
#include "profile/sample_totals.h"
#include "proto/record.h"
#include <errno.h>
#include <string.h>

// A message is built in the buffer of its depth, then moved into its parent's. Ids are indexes + 1.
struct writer {
  const struct profile *profile;
  struct interner strings;
  struct buffer file, message, part;
};

static void writer_free(struct writer *writer) {
  interner_free(&writer->strings);
  buffer_free(&writer->file);
  buffer_free(&writer->message);
  buffer_free(&writer->part);
}

static void put_number(struct buffer *out, unsigned field, uint64_t value) {
  if (!value)
    return;
  buffer_append_varint(out, field << 3 | PB_WT_VARINT);
  buffer_append_varint(out, value);
}

static void put_bytes(struct buffer *out, unsigned field, const void *data, size_t size) {
  record_append(out, field << 3 | PB_WT_STRING, data, size);
}

static void put_message(struct buffer *out, unsigned field, struct buffer *message) {
  put_bytes(out, field, message->data, message->size);
  out->failed |= message->failed;
  buffer_clear(message);
}

static void put_text(struct writer *writer, struct buffer *out, unsigned field, const char *text) {
  uint32_t index = 0;
  out->failed |= interner_add(&writer->strings, text, strlen(text), &index) < 0;
  put_number(out, field, index);
}

static void put_value_type(struct writer *writer, unsigned field, const char *name,
                           const char *unit) {
  put_text(writer, &writer->message, VALUE_TYPE_NAME, name);
  put_text(writer, &writer->message, VALUE_TYPE_UNIT, unit);
  put_message(&writer->file, field, &writer->message);
}

static void put_comment(struct writer *writer, const char *prefix, const char *text) {
  AUTO_BUFFER struct buffer comment = {0};
  buffer_printf(&comment, "%s%s", prefix, text);
  put_text(writer, &writer->file, PPROF_COMMENT, buffer_text(&comment));
  writer->file.failed |= comment.failed;
}

static void put_info(struct writer *writer) {
  const struct profile_info *info = profile_info(writer->profile);
  bool is_heap = profile_heap_rows(writer->profile);
  for (enum heap_value value = 0; is_heap && value < HEAP_VALUES; value++)
    put_value_type(writer, PPROF_SAMPLE_TYPE, heap_value_name(value), heap_value_unit(value));
  if (!is_heap)
    put_value_type(writer, PPROF_SAMPLE_TYPE, info->count_name, info->count_unit);
  if (is_heap) {
    put_value_type(writer, PPROF_PERIOD_TYPE, "space", "bytes");
    put_text(writer, &writer->file, PPROF_DEFAULT_SAMPLE_TYPE, info->count_name);
  } else if (*info->time_name) {
    put_value_type(writer, PPROF_SAMPLE_TYPE, info->time_name, "nanoseconds");
    put_value_type(writer, PPROF_PERIOD_TYPE, info->time_name, "nanoseconds");
    put_number(&writer->file, PPROF_PERIOD, info->period_ns);
    put_text(writer, &writer->file, PPROF_DEFAULT_SAMPLE_TYPE,
             *info->event_name ? info->event_name : info->time_name);
  } else { // pprof merges no profile that lacks a period type
    put_value_type(writer, PPROF_PERIOD_TYPE, info->count_name, info->count_unit);
  }
  if (*info->event_name)
    put_value_type(writer, PPROF_SAMPLE_TYPE, info->event_name, "count");
  put_number(&writer->file, PPROF_TIME_NANOS, info->start_unix_ns);
  put_number(&writer->file, PPROF_DURATION_NANOS, info->duration_ns);
  if (*info->title)
    put_comment(writer, PPROF_TITLE_COMMENT, info->title);
  if (*info->quality)
    put_comment(writer, PPROF_QUALITY_COMMENT, info->quality);
}

static void put_label(struct writer *writer, const char *key, const char *text, uint32_t number) {
  if (!*text && !number)
    return;
  put_text(writer, &writer->part, LABEL_KEY, key);
  put_text(writer, &writer->part, LABEL_TEXT, text);
  put_number(&writer->part, LABEL_NUMBER, number);
  put_message(&writer->message, SAMPLE_LABEL, &writer->part);
}

static void put_sample(struct writer *writer, const struct profile_sample *sample,
                       const uint64_t *values, size_t value_count) {
  for (uint32_t index = sample->stack; index != PROFILE_NONE;) {
    struct profile_stack stack = profile_stack(writer->profile, index);
    buffer_append_varint(&writer->part, stack.location + 1);
    index = stack.caller;
  }
  put_message(&writer->message, SAMPLE_LOCATION_ID, &writer->part);

  const struct profile_info *info = profile_info(writer->profile);
  for (size_t i = 0; i < value_count; i++)
    buffer_append_varint(&writer->part, MIN(values[i], (uint64_t)INT64_MAX));
  put_message(&writer->message, SAMPLE_VALUE, &writer->part);

  const struct profile_thread *thread = profile_thread(writer->profile, sample->thread);
  put_label(writer, "comm", thread->comm, 0);
  put_label(writer, "pid", "", thread->pid);
  put_label(writer, "tid", "", thread->tid);
  put_label(writer, "state", sample->state, 0);
  put_label(writer, "host", info->host, 0);
  put_label(writer, "cgroup", thread->cgroup, 0);
  put_label(writer, "container_id", thread->container_id, 0);
  put_label(writer, "unit", thread->unit, 0);
  put_message(&writer->file, PPROF_SAMPLE, &writer->message);
}

static int put_samples(struct writer *writer) {
  const struct profile_info *info = profile_info(writer->profile);
  AUTO_SAMPLE_TOTALS struct sample_totals totals = {0};
  int result = sample_totals_build(&totals, writer->profile);
  for (uint32_t i = 0; result == 0 && i < totals.count && profile_bytes_fit(writer->file.size);
       i++) {
    const struct profile_sample *row = &totals.rows[i];
    uint64_t values[] = {row->count, *info->time_name ? row->time_ns : row->events, row->events};
    put_sample(writer, row, values, 1U + !!*info->time_name + !!*info->event_name);
  }
  return result;
}

// One for each thread and stack.
static int put_heap_samples(struct writer *writer, const struct heap_rows *heap) {
  CLEANUP(interner_free) struct interner places = {0};
  AUTO_FREE struct {
    struct profile_sample row;
    uint64_t values[HEAP_VALUES];
  } *sums = NULL;
  size_t capacity = 0;
  for (const struct profile_sample *row = heap->rows; row && row < heap->rows + heap->count;
       row++) {
    uint32_t key[] = {row->thread, row->stack}, place;
    size_t known = places.count;
    if (interner_add(&places, key, sizeof key, &place) < 0 ||
        ARRAY_RESERVE(sums, capacity, places.count) < 0)
      return -ENOMEM;
    if (place == known)
      sums[place] = (__typeof__(*sums)){{.thread = row->thread, .stack = row->stack, .state = ""}};
    for (enum heap_value value = 0; value < HEAP_VALUES; value++)
      if (__builtin_add_overflow(sums[place].values[value], heap_value_of(row, value),
                                 &sums[place].values[value]))
        sums[place].values[value] = UINT64_MAX;
  }
  for (size_t i = 0; sums && i < places.count && profile_bytes_fit(writer->file.size); i++)
    put_sample(writer, &sums[i].row, sums[i].values, HEAP_VALUES);
  return 0;
}

static void put_mapping(struct writer *writer, uint32_t id, const struct profile_mapping *mapping) {
  struct buffer *message = &writer->message;
  put_number(message, MAPPING_ID, id);
  put_number(message, MAPPING_START, mapping->start);
  put_number(message, MAPPING_LIMIT, mapping->limit);
  put_number(message, MAPPING_OFFSET, mapping->offset);
  put_text(writer, message, MAPPING_FILENAME, mapping->path);
  put_text(writer, message, MAPPING_BUILD_ID, mapping->build_id);
  // Without all four, pprof looks for the binaries, and disregards the lines that are here.
  for (unsigned flag = MAPPING_HAS_FUNCTIONS; flag <= MAPPING_HAS_INLINE_FRAMES; flag++)
    put_number(message, flag, true);
  put_message(&writer->file, PPROF_MAPPING, message);
  if (mapping->code == PROFILE_CODE_KERNEL)
    put_comment(writer, PPROF_KERNEL_COMMENT, mapping->path);
  if (mapping->code == PROFILE_CODE_JIT)
    put_comment(writer, PPROF_JIT_COMMENT, mapping->path);
  if (mapping->code == PROFILE_CODE_RUNTIME)
    put_comment(writer, PPROF_RUNTIME_COMMENT, mapping->path);
}

// A mapping with no range gets the one that its locations span.
static void put_mappings(struct writer *writer) {
  struct profile_sizes sizes = profile_sizes(writer->profile);
  AUTO_FREE struct { uint64_t start, limit; } *spans = calloc(sizes.mappings + 1, sizeof *spans);
  writer->file.failed |= !spans;
  for (uint32_t i = 0; spans && i < sizes.locations; i++) {
    struct profile_location location = profile_location(writer->profile, i);
    __auto_type span = &spans[MIN(location.mapping, sizes.mappings)];
    if (!location.address)
      continue;
    span->start = span->limit ? MIN(span->start, location.address) : location.address;
    span->limit = MAX(span->limit, location.address + 1);
  }
  for (uint32_t i = 0; spans && i < sizes.mappings; i++) {
    struct profile_mapping mapping = *profile_mapping(writer->profile, i);
    if (!mapping.limit) {
      mapping.start = mapping.code == PROFILE_CODE_NATIVE ? mapping.start : spans[i].start;
      mapping.limit = spans[i].limit;
    }
    put_mapping(writer, i + 1, &mapping);
  }
}

// pprof would try to symbolize a location with no mapping, so those share a blank one.
static void put_locations(struct writer *writer) {
  struct profile_sizes sizes = profile_sizes(writer->profile);
  bool needs_blank = sizes.mappings == 0;
  for (uint32_t i = 0; i < sizes.locations; i++) {
    struct profile_location location = profile_location(writer->profile, i);
    needs_blank |= location.mapping == PROFILE_NONE;
    put_number(&writer->message, LOCATION_ID, i + 1);
    put_number(&writer->message, LOCATION_MAPPING_ID, MIN(location.mapping, sizes.mappings) + 1);
    put_number(&writer->message, LOCATION_ADDRESS, location.address);
    for (size_t line = 0; line < location.line_count; line++) {
      put_number(&writer->part, LINE_FUNCTION_ID, location.lines[line].function + 1);
      put_number(&writer->part, LINE_NUMBER, location.lines[line].line);
      put_message(&writer->message, LOCATION_LINE, &writer->part);
    }
    put_message(&writer->file, PPROF_LOCATION, &writer->message);
  }
  if (needs_blank)
    put_mapping(writer, sizes.mappings + 1, &(struct profile_mapping){.path = "", .build_id = ""});
}

static void put_function(struct writer *writer, uint32_t index) {
  const struct profile_function *function = profile_function(writer->profile, index);
  put_number(&writer->message, FUNCTION_ID, index + 1);
  put_text(writer, &writer->message, FUNCTION_NAME, function->name);
  // pprof takes equal names as a request to simplify, and strips what is in brackets.
  if (function->system_name != function->name || !strpbrk(function->name, "<>[]:"))
    put_text(writer, &writer->message, FUNCTION_SYSTEM_NAME, function->system_name);
  put_text(writer, &writer->message, FUNCTION_FILENAME, function->file);
  put_message(&writer->file, PPROF_FUNCTION, &writer->message);
}

int pprof_write(const struct profile *profile, UNUSED const struct profile *old, struct buffer *out,
                struct error *error) {
  CLEANUP(writer_free) struct writer writer = {.profile = profile};
  struct profile_sizes sizes = profile_sizes(profile);
  const struct heap_rows *heap = profile_heap_rows(profile);
  writer.file.failed = !interner_text(&writer.strings, "");
  put_info(&writer);
  if ((heap ? put_heap_samples(&writer, heap) : put_samples(&writer)) < 0)
    return ERROR(error, -ENOMEM, "out of memory");
  put_mappings(&writer);
  put_locations(&writer);
  for (uint32_t i = 0; i < sizes.functions; i++)
    put_function(&writer, i);
  for (uint32_t i = 0; i < writer.strings.count; i++)
    put_bytes(&writer.file, PPROF_STRING, interner_key(&writer.strings, i),
              interner_key_size(&writer.strings, i));
  if (!profile_bytes_fit(writer.file.size))
    return ERROR(error, -EFBIG, "the pprof data would be too large");
  gzip_compress(&writer.file, out);
  return 0;
}
