#include "example.h"
#include "formats/json_text.h"
#include "proto/record.h"
#include "proto/trace.pb.h"
#include "trace/page.h"
#include "trace/writer.h"
#include <criterion/criterion.h>
#include <errno.h>
#include <inttypes.h>

#define WORDS(...) (const uint32_t[]){__VA_ARGS__}, sizeof((const uint32_t[]){__VA_ARGS__})
// An event's header, its type and its thread. `words` counts what follows those.
#define EVENT(delta, type, tid, words) (delta) << 5 | (2 + (words)), type, tid
#define WAKING(delta, tid, woken) EVENT(delta, EXAMPLE_WAKING, tid, 1), woken
#define SWITCH(delta, prev, state, next) EVENT(delta, EXAMPLE_SWITCH, prev, 3), prev, state, next
#define TEXT(a, b, c, d) ((a) | (b) << 8 | (c) << 16 | (uint32_t)(d) << 24)

enum {
  NAMES = 0x100, // with a CPU's number
  AFTER_GAP = 0x200,
};

static struct buffer stream, output;
static struct trace_writer writer;
static struct decoder decoder;

static void set_up(void) {
  example_preamble(&stream);
  record_append_message(&stream, sonde_DriverRecord_DRIVER_RECORD_THREAD, sonde_DriverThread_fields,
                        &(sonde_DriverThread){7, 7, {3, "old"}});
  decoder = (struct decoder){&writer, 1};
}

static void tear_down(void) {
  trace_writer_close(&writer);
  decoder_free(&decoder);
  buffer_free(&stream);
  buffer_free(&output);
}

TestSuite(decoder, .init = set_up, .fini = tear_down);

static void put_page(unsigned where, uint64_t time_ns, const uint32_t *words, size_t size) {
  record_append_message(&stream, sonde_TraceRecord_TRACE_RECORD_BUFFER, sonde_TraceBuffer_fields,
                        &(sonde_TraceBuffer){where & 0xff, where & NAMES});
  AUTO_BUFFER struct buffer page = {0};
  uint64_t header[] = {time_ns, size | (where & AFTER_GAP ? ~UINT64_C(0) << 30 : 0)};
  buffer_append(&page, header, sizeof header);
  buffer_append(&page, words, size);
  buffer_append(&page, &(uint64_t){42}, where & AFTER_GAP ? sizeof(uint64_t) : 0);
  record_append(&stream, sonde_TraceRecord_TRACE_RECORD_PAGE, page.data, page.size);
}

// A byte at a time, as a stream may be cut anywhere.
static const char *decode(const struct trace_format *format) {
  struct error error;
  cr_assert_eq(trace_writer_open(&writer, format, &decoder, "/dev/null", &error), 0);
  for (size_t i = 0; i < stream.size; i++)
    cr_assert_eq(decoder_feed(&decoder, stream.data + i, 1), 0);
  cr_assert_eq(decoder_finish(&decoder), 0);
  if (format->finish)
    format->finish(&writer);
  return buffer_text(&writer.file.pending);
}

// What stands between `before` and `after`, wherever they do, with a space after each.
static const char *each(const char *text, const char *before, const char *after) {
  buffer_clear(&output);
  while ((text = strstr(text, before))) {
    text += strlen(before);
    buffer_printf(&output, "%.*s ", (int)(strstr(text, after) - text), text);
  }
  return buffer_text(&output);
}

Test(decoder, cpus_are_merged_by_time_up_to_each_watermark) {
  put_page(0, 10, WORDS(WAKING(0, 7, 1), WAKING(20, 7, 3), WAKING(30, 7, 6)));
  put_page(1, 20, WORDS(WAKING(0, 7, 2)));
  put_page(2, 40, WORDS(WAKING(0, 7, 4)));
  record_append(&stream, sonde_TraceRecord_TRACE_RECORD_WATERMARK, (uint8_t[]){45}, 1);
  record_append(&stream, 999, "from a later version", 20);
  put_page(1, 50, WORDS(WAKING(0, 7, 5)));
  cr_assert_str_eq(each(decode(&json_lines_format), "{\"pid\":", "}"), "1 2 3 4 5 6 ");
}

Test(decoder, every_kind_of_entry_in_a_page_keeps_the_time_right) {
  put_page(0, 1000,
           WORDS(WAKING(1, 7, 0), 2 << 5 | 30, 1, WAKING(0, 7, 0), // a time extension
                 4 << 5 | 29, 8, 0xdead, WAKING(0, 7, 0),          // a discarded event
                 5 << 5 | 31, 2, 3 << 5, 16, EXAMPLE_WAKING, 7, 0, // a stamp, and a long event
                 29, WAKING(0, 7, 0)));                            // padding to the end
  cr_assert_str_eq(each(decode(&json_lines_format), "\"time_ns\":", ","),
                   "1001 134218731 134218735 268435464 ");
  cr_assert_eq(decoder.malformed, 0);
}

Test(decoder, a_32_bit_kernels_page_has_a_shorter_header) {
  struct page page = page_open((const uint8_t *)WORDS(9, 0, 0xc0000010, WAKING(1, 7, 0), 5), 4);
  cr_assert(page_next(&page) && page.follows_gap);
  cr_assert(page.time_ns == 10 && page.size == 12 && page.lost == 5);
  cr_assert(!page_next(&page) && !page.rest.failed);
}

Test(decoder, a_full_page_of_64_kib_is_taken) {
  static const char header[] = "\tfield: char data;\toffset:16;\tsize:65520;\tsigned:0;\n";
  static uint32_t events[4095][4];
  for (size_t i = 0; i < ARRAY_SIZE(events); i++)
    memcpy(events[i], WORDS(WAKING(1, 7, 0)));
  buffer_clear(&stream);
  record_append(&stream, sonde_TraceRecord_TRACE_RECORD_HEADER_PAGE, header, strlen(header));
  put_page(0, 0, (const uint32_t *)events, sizeof events);
  decoder.writer_count = 0;
  cr_assert_eq(decoder_feed(&decoder, stream.data, stream.size), 0);
  cr_assert(decoder.events == ARRAY_SIZE(events) && !decoder.malformed);
}

Test(decoder, fields_of_every_kind_are_json) {
  put_page(3, 5,
           WORDS(EVENT(0, EXAMPLE_MIXED, 7, 8), TEXT(0xfe, 0xff, 65, 200), 8 << 16 | 28, ~0U, ~0U,
                 2 << 16 | 8, TEXT('"', '\n', 0xc3, 0xa9), TEXT(0xff, '\\', 0, 'x'),
                 TEXT('h', 'i', '!', 0)));
  cr_assert_str_eq(decode(&json_lines_format),
                   "{\"event\":\"test:mixed\",\"time_ns\":5,\"cpu\":3,\"pid\":7,\"comm\":\"old\","
                   "\"fields\":{\"small\":-2,\"address\":[65,200],"
                   "\"path\":\"\\\"\\u000a\xc3\xa9?\\\\\",\"big\":18446744073709551615,"
                   "\"near\":\"hi\"}}\n");
}

Test(decoder, text_falls_back_to_fields_when_a_recipe_or_an_event_cannot_be_trusted) {
  put_page(0, 0,
           WORDS(EVENT(0, EXAMPLE_MIXED, 7, 6), 0, 4 << 16 | 28, 0xab, 0, 0, TEXT('a', 27, 'b', 0),
                 EVENT(0, EXAMPLE_MIXED, 7, 2), 0, 4 << 16 | 5000, WAKING(0, 7, 9)));
  const char *text = decode(&text_format);
  cr_assert_str_eq(each(text, "test:mixed: ", "\n"),
                   "big=ab path=a?b "
                   "{\"small\":0,\"address\":[0,0],\"path\":null,\"big\":null,\"near\":null} ");
  cr_assert_str_eq(each(text, "sched_waking: ", "\n"), "{\"pid\":9} ");
}

Test(decoder, what_cannot_be_decoded_is_counted) {
  put_page(0, 0, WORDS(EVENT(0, 99, 7, 0), WAKING(0, 7, 1), 28, 0));
  put_page(0, 0, WORDS(WAKING(0, 7, 2)));
  cr_assert_str_eq(each(decode(&json_lines_format), "{\"pid\":", "}"), "1 2 ");
  cr_assert(decoder.events == 2 && decoder.malformed == 2);
}

Test(decoder, a_page_from_nowhere_is_refused) {
  record_append(&stream, sonde_TraceRecord_TRACE_RECORD_PAGE, "0123456789abcdef", 16);
  cr_assert_eq(decoder_feed(&decoder, stream.data, stream.size), -EPROTO);
}

Test(decoder, a_thread_has_its_name_of_the_moment) {
  put_page(0, 10, WORDS(WAKING(0, 7, 0), WAKING(0, 8, 0), WAKING(20, 7, 0), WAKING(0, 8, 0)));
  put_page(NAMES | 1, 20,
           WORDS(EVENT(0, EXAMPLE_NEW_TASK, 7, 3), 8, TEXT('k', 'i', 'd', 's'), 0,
                 EVENT(0, EXAMPLE_RENAME, 7, 2), TEXT('o', 'l', 'd', 0), TEXT('n', 'e', 'w', 0),
                 EVENT(0, EXAMPLE_RENAME, 7, 2), TEXT('w', 'h', 'o', 0), TEXT('b', 'a', 'd', 0)));
  cr_assert_str_eq(each(decode(&json_lines_format), "\"comm\":\"", "\""), "old <...> new kids ");
  cr_assert_eq(decoder.events, 4);
}

static const char *slices(void) {
  return each(decode(&timeline_format), "\"cat\":\"sched\",\"name\":", ",\"pid\":");
}

Test(decoder, switches_become_slices_for_the_target_only) {
  put_page(0, 1000,
           WORDS(SWITCH(0, 9, 0, 7), SWITCH(1500, 7, 1, 9), WAKING(2000, 9, 7), SWITCH(1, 9, 0, 7),
                 SWITCH(1000, 7, 0x100, 9), SWITCH(3000, 9, 0, 7)));
  cr_assert_str_eq(slices(), "\"Running\",\"ts\":1.000,\"dur\":1.500 "
                             "\"Sleeping\",\"ts\":2.500,\"dur\":2.000 "
                             "\"Runnable\",\"ts\":4.500,\"dur\":0.001 "
                             "\"Running\",\"ts\":4.501,\"dur\":1.000 "
                             "\"Runnable\",\"ts\":5.501,\"dur\":3.000 ");
}

Test(decoder, no_slice_spans_time_in_which_the_thread_may_have_run_unseen) {
  put_page(0, 1000, WORDS(SWITCH(0, 9, 0, 7), SWITCH(1000, 7, 1, 9), SWITCH(1000, 9, 0, 7)));
  put_page(AFTER_GAP | 1, 5000, WORDS(WAKING(0, 9, 9)));
  put_page(AFTER_GAP | 0, 6000, WORDS(SWITCH(0, 7, 2, 9), SWITCH(1000, 9, 0, 7)));
  cr_assert_str_eq(slices(), "\"Running\",\"ts\":1.000,\"dur\":1.000 "
                             "\"Uninterruptible\",\"ts\":6.000,\"dur\":1.000 ");
  cr_assert_eq(decoder.lost_in_gaps, 84);
}

Test(decoder, numbers_of_every_length_are_exact) {
  for (uint64_t power = 1, length = 1; length <= 20; power *= 10, length++)
    for (uint64_t number = power - 1; number <= power + 1; number++) {
      char expected[24];
      snprintf(expected, sizeof expected, "%" PRIu64, number);
      buffer_clear(&output);
      json_put_number(&output, number);
      cr_assert_str_eq(buffer_text(&output), expected);
    }
}
