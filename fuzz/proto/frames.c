// Frames, the records inside streams, addresses, token files and lists of rights. What is accepted
// must be written back as it came.
#include "base/text.h"
#include "fuzz/harness.h"
#include "fuzz/input.h"
#include "proto/address.h"
#include "proto/frame.h"
#include "proto/profile.pb.h"
#include "proto/record.h"
#include "proto/rights.h"
#include "proto/session.pb.h"
#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>

static const pb_msgdesc_t *const types[] = {sonde_HelloRequest_fields, sonde_HelloReply_fields,
                                            sonde_ProfileRequest_fields,
                                            sonde_ProfileTotals_fields};

union message {
  sonde_HelloRequest hello;
  sonde_HelloReply hello_reply;
  sonde_ProfileRequest profile;
  sonde_ProfileTotals totals;
};

static struct frame only_frame(const struct buffer *bytes) {
  struct frame frame;
  int parsed = frame_parse(bytes->data, bytes->size, LIMIT_FRAME_BODY_BYTES, &frame);
  assert(parsed == 1 && bytes->size == FRAME_HEADER_BYTES + frame.size);
  return frame;
}

static void check_message(const struct frame *frame) {
  const pb_msgdesc_t *type = types[frame->method % ARRAY_SIZE(types)];
  union message message;
  const char *reason = NULL;
  if (!frame_decode(frame, type, &message, &reason)) {
    assert(reason);
    return;
  }
  AUTO_BUFFER struct buffer once = {0}, twice = {0};
  if (!frame_append_message(&once, *frame, type, &message)) {
    assert(!once.size);
    return;
  }
  struct frame copy = only_frame(&once);
  bool is_sound = message_decode(copy.body, copy.size, type, &message) &&
                  message_append(&twice, type, &message);
  assert(is_sound && bytes_equal(&twice, copy.body, copy.size));
}

static void check_failure(const struct frame *frame) {
  char sentence[sizeof(sonde_Failure)], again[sizeof sentence];
  int error = frame_failure(frame, sentence, sizeof sentence);
  assert(error < 0 && sentence[0] && text_is_printable(sentence));
  AUTO_BUFFER struct buffer bytes = {0};
  frame_append_failure(&bytes, *frame, error, sentence);
  struct frame copy = only_frame(&bytes);
  int second_error = frame_failure(&copy, again, sizeof again);
  assert(second_error == error && strcmp(sentence, again) == 0);
}

static void check_credit(const struct frame *frame) {
  struct cursor body = cursor_make(frame->body, frame->size);
  AUTO_BUFFER struct buffer bytes = {0};
  frame_append_credit(&bytes, *frame, cursor_u32(&body));
  assert(body.failed || memcmp(only_frame(&bytes).body, frame->body, sizeof(uint32_t)) == 0);
}

static void run_frames(const uint8_t *data, size_t size) {
  struct frame frame, cut;
  while (frame_parse(data, size, LIMIT_FRAME_BODY_BYTES, &frame) == 1) {
    size_t length = FRAME_HEADER_BYTES + frame.size;
    int parsed = frame_parse(data, frame.id % length, LIMIT_FRAME_BODY_BYTES, &cut);
    AUTO_BUFFER struct buffer copy = {0};
    frame_append(&copy, frame);
    assert(parsed == 0 && length <= size && bytes_equal(&copy, data, length));
    if (frame.kind == FRAME_CREDIT)
      check_credit(&frame);
    else if (frame.status)
      check_failure(&frame);
    else
      check_message(&frame);
    data += length;
    size -= length;
  }
}

static int copy_record(void *out, uint64_t type, struct cursor payload) {
  sonde_ProfileThread thread;
  if (type > UINT32_MAX)
    return -ERANGE;
  if (type == sonde_ProfileRecord_PROFILE_RECORD_THREAD &&
      record_decode(payload, sonde_ProfileThread_fields, &thread))
    record_append_message(out, (unsigned)type, sonde_ProfileThread_fields, &thread);
  else
    record_append(out, (unsigned)type, payload.at, cursor_left(&payload));
  return 0;
}

static int copy_records(const uint8_t *data, size_t size, size_t step, struct buffer *out) {
  AUTO_BUFFER struct buffer pending = {0};
  int result = 0;
  for (size_t at = 0; result == 0 && at < size; at += step)
    result = record_feed(&pending, data + at, MIN(step, size - at), copy_record, out);
  return result;
}

// Where a stream is split must not matter.
static void run_records(const uint8_t *data, size_t size) {
  AUTO_BUFFER struct buffer whole = {0}, pieces = {0}, again = {0};
  int result = copy_records(data, size, size, &whole);
  int split_result = copy_records(data, size, 1 + size % 3, &pieces);
  assert(result == split_result && bytes_equal(&whole, pieces.data, pieces.size));
  result = copy_records(whole.data, whole.size, whole.size, &again);
  assert(result == 0 && bytes_equal(&whole, again.data, again.size));
}

// Only a numeric host is looked up, so that no input reaches a name server.
static void check_port(const struct address *address) {
  struct in6_addr unused;
  if (address->host[0] && inet_pton(AF_INET, address->host, &unused) != 1 &&
      inet_pton(AF_INET6, address->host, &unused) != 1)
    return;
  struct addrinfo *found;
  struct error error;
  int result = address_resolve(address, true, &found, &error);
  assert(result == 0);
  // The port lies at the same place in both families.
  struct sockaddr_in first;
  memcpy(&first, found->ai_addr, sizeof first);
  assert(ntohs(first.sin_port) == strtoul(strrchr(address->text, ':') + 1, NULL, 10));
  freeaddrinfo(found);
}

static void run_address(const uint8_t *data, size_t size) {
  AUTO_FREE char *text = input_text(data, size);
  struct address address;
  struct error error = {""};
  if (address_parse(text, &address, &error) < 0) {
    assert(error.message[0]);
    return;
  }
  assert(address.rest[0] && text_ends_with(text, address.rest));
  assert(address.kind != ADDRESS_SSH || address.rest[0] != '-');
  assert(address.kind != ADDRESS_UNIX || strcmp(address.unix_socket.sun_path, address.rest) == 0);
  if (address.kind == ADDRESS_TCP)
    check_port(&address);
}

// A token is all of its file but the white space around it.
static void run_token(const uint8_t *data, size_t size) {
  AUTO_FREE char *text = input_text(data, size);
  bool is_text = !memchr(data, 0, size);
  AUTO_CLOSE int fd = is_text ? input_file(text, strlen(text)) : input_file(data, size);
  char token[LIMIT_TOKEN_BYTES + 1];
  struct error error;
  if (token_read(input_path(fd).text, token, &error) == 0)
    assert(is_text && token[0] && !strchr(token, '\n') && strcmp(token, text_trim(text)) == 0);
}

// A list means what its words mean one by one.
static void run_rights(const uint8_t *data, size_t size) {
  AUTO_FREE char *text = input_text(data, size);
  uint32_t rights = 0, of_words = 0, again = 0;
  struct error error;
  if (rights_parse(text, &rights, &error) < 0)
    return;
  int result = 0;
  for (char *rest = text, *word; result == 0 && (word = strsep(&rest, ","));)
    result = rights_parse(text_trim(word), &of_words, &error);
  assert(result == 0 && rights == of_words);
  char formatted[RIGHTS_TEXT_BYTES];
  result = rights_parse(rights_format(rights, formatted), &again, &error);
  assert(result == 0 && rights == again);
}

HARNESS_OF_PARTS({'f', run_frames}, {'r', run_records}, {'a', run_address}, {'t', run_token},
                 {'g', run_rights})
