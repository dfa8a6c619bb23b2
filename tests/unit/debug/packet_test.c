#include "bridges/gdb/packet.h"
#include "bridges/gdb/signals.h"
#include <criterion/criterion.h>
#include <signal.h>

Test(packet, every_byte_survives_framing_however_the_input_is_cut) {
  AUTO_BUFFER struct buffer bytes = {0};
  AUTO_BUFFER struct buffer framed = {0};
  AUTO_BUFFER struct buffer input = {0};
  AUTO_BUFFER struct buffer body = {0};
  AUTO_BUFFER struct buffer decoded = {0};
  for (unsigned byte = 0; byte < 256; byte++)
    buffer_append_byte(&bytes, (uint8_t)byte);
  packet_append(&framed, &bytes);
  for (size_t i = 0; i < framed.size; i++) {
    buffer_append_byte(&input, framed.data[i]);
    cr_assert_eq(packet_take(&input, &body),
                 i + 1 < framed.size ? PACKET_INCOMPLETE : PACKET_WHOLE);
  }
  struct cursor escaped = cursor_make(body.data, body.size);
  packet_binary(&escaped, &decoded);
  cr_assert_eq(decoded.size, bytes.size);
  cr_assert_arr_eq(decoded.data, bytes.data, bytes.size);
}

Test(packet, what_lies_between_packets_is_told_apart) {
  AUTO_BUFFER struct buffer input = {0};
  AUTO_BUFFER struct buffer body = {0};
  buffer_append_text(&input, "+\003-$g#00+$g#67");
  const enum packet_kind kinds[] = {PACKET_INTERRUPT, PACKET_RESEND, PACKET_CORRUPT, PACKET_WHOLE,
                                    PACKET_INCOMPLETE};
  for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
    cr_assert_eq(packet_take(&input, &body), kinds[i]);
}

static struct cursor text(const char *body) {
  return cursor_make(body, strlen(body));
}

Test(packet, numbers_and_threads_are_read_or_refused) {
  struct cursor body = text("fFffffffffffffff");
  cr_assert(packet_number(&body) == UINT64_MAX && !body.failed);
  body = text("10000000000000000");
  cr_assert(packet_number(&body) == 0 && body.failed);
  body = text("p10.1f");
  cr_assert_eq(packet_thread(&body), 0x1f);
  body = text("p10.-1");
  cr_assert(packet_thread(&body) == 0 && !body.failed);
}

Test(signals, each_has_a_number_of_its_own_in_gdb) {
  for (uint32_t signal = 1; signal <= 64; signal++)
    cr_assert_eq(signal_from_gdb(signal_to_gdb(signal)), signal);
  cr_assert_eq(signal_to_gdb(SIGUSR1), 30);
  cr_assert_eq(signal_to_gdb(SIGCHLD), 20);
  cr_assert_eq(signal_from_gdb(7), 0, "Linux has no SIGEMT");
}

Test(packet, runs_of_every_length_expand_to_what_they_were) {
  for (size_t length = 1; length < 300; length++) {
    AUTO_BUFFER struct buffer bytes = {0};
    AUTO_BUFFER struct buffer framed = {0};
    AUTO_BUFFER struct buffer body = {0};
    for (size_t i = 0; i < length; i++)
      buffer_append_byte(&bytes, '0');
    packet_append_reply(&framed, &bytes);
    cr_assert_eq(packet_take(&framed, &body), PACKET_WHOLE);
    cr_assert(!memchr(body.data, '$', body.size) && body.size <= 14);
    size_t expanded = 0;
    for (size_t i = 0; i < body.size; i++)
      expanded += body.data[i] == '*' ? body.data[++i] - 29U : 1;
    cr_assert_eq(expanded, length);
  }
}
