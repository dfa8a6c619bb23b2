// The records of a trace, through the decoder and every writer. The formats are fixed, because
// parsing those is libtraceevent's work.
// The timeline must be valid JSON, and a .dat file hold each CPU's pages.
#include "fuzz/harness.h"
#include "fuzz/input.h"
#include "fuzz/trace/dat_check.h"
#include "proto/record.h"
#include "proto/trace.pb.h"
#include "tests/unit/trace/example.h"
#include "trace/writer.h"
#include <assert.h>
#include <json.h>

enum {
  DAT,
  WITNESS,
  TIMELINE, // and from here on, those that decode events
};

static int feed_record(void *decoder, uint64_t type, struct cursor payload) {
  if (type == sonde_TraceRecord_TRACE_RECORD_FORMAT ||
      type == sonde_TraceRecord_TRACE_RECORD_STRINGS || type > UINT32_MAX)
    return 0;
  AUTO_BUFFER struct buffer record = {0};
  record_append(&record, (unsigned)type, payload.at, cursor_left(&payload));
  return decoder_feed(decoder, record.data, record.size);
}

static bool parses(const struct buffer *text, int flags) {
  json_tokener *parser = json_tokener_new();
  json_tokener_set_flags(parser, flags);
  json_object *document = json_tokener_parse_ex(parser, (const char *)text->data, (int)text->size);
  bool has_parsed = document;
  json_object_put(document);
  json_tokener_free(parser);
  return has_parsed;
}

// When it is strict, json-c 0.18 refuses any byte past ASCII.
static void check_json(struct trace_writer *writer) {
  const struct buffer *text = &writer->file.pending;
  AUTO_BUFFER struct buffer ascii = {0};
  for (size_t i = 0; i < text->size; i++)
    buffer_append_byte(&ascii, text->data[i] < 0x80 ? text->data[i] : '?');
  assert(writer->file.written ||
         (parses(text, JSON_TOKENER_VALIDATE_UTF8) && parses(&ascii, JSON_TOKENER_STRICT)));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const struct trace_format *formats[] = {&dat_format, &witness_format, &timeline_format,
                                          &text_format, &json_lines_format};
  struct trace_writer writers[ARRAY_SIZE(formats)];
  struct decoder decoder = {writers, size % 7 ? ARRAY_SIZE(writers) : TIMELINE,
                            .follows_all = size % 2};
  struct error error;
  for (size_t i = 0; i < ARRAY_SIZE(writers); i++)
    if (trace_writer_open(&writers[i], formats[i], &decoder, "/dev/null", &error) < 0)
      abort();
  fd_close(&writers[DAT].file.fd);
  writers[DAT].file.fd = input_file("", 0);
  writers[DAT].file.is_live = size % 3 == 0;
  AUTO_BUFFER struct buffer preamble = {0}, pending = {0};
  example_preamble(&preamble);
  decoder_feed(&decoder, preamble.data, preamble.size);
  record_feed(&pending, data, size, feed_record, &decoder);
  decoder_finish(&decoder);
  timeline_format.finish(&writers[TIMELINE]);
  check_json(&writers[TIMELINE]);
  dat_check(&writers[DAT], &writers[WITNESS]);
  for (size_t i = 0; i < ARRAY_SIZE(writers); i++)
    trace_writer_close(&writers[i]);
  decoder_free(&decoder);
  return 0;
}
