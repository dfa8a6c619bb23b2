// pprof's profile.proto. What its schema has no field for travels in comments.
#pragma once

#include "base/buffer.h"
#include "formats/input_stream.h"
#include "profile/profile.h"

// Writes it gzipped. `old` is unused.
int pprof_write(const struct profile *profile, const struct profile *old, struct buffer *out,
                struct error *error);
// `value` names the sample type to count, or is NULL.
int pprof_read(struct profile *profile, struct input_stream *stream, const char *value,
               struct error *error);

#define PPROF_TITLE_COMMENT "title: "
#define PPROF_QUALITY_COMMENT "quality: "
// Each is followed by a mapping's path.
#define PPROF_KERNEL_COMMENT "kernel code: "
#define PPROF_JIT_COMMENT "jit code: "
#define PPROF_RUNTIME_COMMENT "runtime code: "

// Field numbers, message by message.
enum {
  PPROF_SAMPLE_TYPE = 1,
  PPROF_SAMPLE = 2,
  PPROF_MAPPING = 3,
  PPROF_LOCATION = 4,
  PPROF_FUNCTION = 5,
  PPROF_STRING = 6,
  PPROF_TIME_NANOS = 9,
  PPROF_DURATION_NANOS = 10,
  PPROF_PERIOD_TYPE = 11,
  PPROF_PERIOD = 12,
  PPROF_COMMENT = 13,
  PPROF_DEFAULT_SAMPLE_TYPE = 14,

  VALUE_TYPE_NAME = 1,
  VALUE_TYPE_UNIT = 2,

  SAMPLE_LOCATION_ID = 1,
  SAMPLE_VALUE = 2,
  SAMPLE_LABEL = 3,

  LABEL_KEY = 1,
  LABEL_TEXT = 2,
  LABEL_NUMBER = 3,

  MAPPING_ID = 1,
  MAPPING_START = 2,
  MAPPING_LIMIT = 3,
  MAPPING_OFFSET = 4,
  MAPPING_FILENAME = 5,
  MAPPING_BUILD_ID = 6,
  MAPPING_HAS_FUNCTIONS = 7,
  MAPPING_HAS_INLINE_FRAMES = 10,

  LOCATION_ID = 1,
  LOCATION_MAPPING_ID = 2,
  LOCATION_ADDRESS = 3,
  LOCATION_LINE = 4,

  LINE_FUNCTION_ID = 1,
  LINE_NUMBER = 2,

  FUNCTION_ID = 1,
  FUNCTION_NAME = 2,
  FUNCTION_SYSTEM_NAME = 3,
  FUNCTION_FILENAME = 4,
};
