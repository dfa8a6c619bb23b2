// The records of a trace, through the decoder and every writer that decodes events. The formats
// are fixed, because parsing those is libtraceevent's work.
#include "fuzz/harness.h"
#include "proto/record.h"
#include "proto/trace.pb.h"
#include "tests/unit/trace/example.h"
#include "trace/writer.h"
#include <assert.h>
#include <json.h>

static int feed_record(void *decoder, uint64_t type, struct cursor payload) {
  if (type == sonde_TraceRecord_TRACE_RECORD_FORMAT ||
      type == sonde_TraceRecord_TRACE_RECORD_STRINGS || type > UINT32_MAX)
    return 0;
  AUTO_BUFFER struct buffer record = {0};
  record_append(&record, (unsigned)type, payload.at, cursor_left(&payload));
  return decoder_feed(decoder, record.data, record.size);
}

static void check_json(struct trace_writer *writer) {
  json_tokener *parser = json_tokener_new();
  json_tokener_set_flags(parser, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8);
  const struct buffer *text = &writer->file.pending;
  json_object *document = json_tokener_parse_ex(parser, (const char *)text->data, (int)text->size);
  assert(document || writer->file.written);
  json_object_put(document);
  json_tokener_free(parser);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const struct trace_format *formats[] = {&timeline_format, &text_format, &json_lines_format};
  struct trace_writer writers[ARRAY_SIZE(formats)];
  struct decoder decoder = {writers, ARRAY_SIZE(writers), .follows_all = size % 2};
  struct error error;
  for (size_t i = 0; i < ARRAY_SIZE(writers); i++)
    if (trace_writer_open(&writers[i], formats[i], &decoder, "/dev/null", &error) < 0)
      abort();
  AUTO_BUFFER struct buffer preamble = {0}, pending = {0};
  example_preamble(&preamble);
  decoder_feed(&decoder, preamble.data, preamble.size);
  record_feed(&pending, data, size, feed_record, &decoder);
  decoder_finish(&decoder);
  timeline_format.finish(&writers[0]);
  check_json(&writers[0]);
  for (size_t i = 0; i < ARRAY_SIZE(writers); i++)
    trace_writer_close(&writers[i]);
  decoder_free(&decoder);
  return 0;
}
