#include "base/buffer.h"
#include "base/cursor.h"
#include "base/hash.h"
#include "base/interner.h"
#include "base/table.h"
#include "base/text.h"
#include <criterion/criterion.h>
#include <errno.h>

Test(cursor, stays_failed_after_reading_past_the_end) {
  struct cursor cursor = cursor_make("\x01\x02\x03", 3);
  cr_assert_eq(cursor_u16(&cursor), 0x0201);
  cr_assert_eq(cursor_u16(&cursor), 0);
  cr_assert(cursor.failed);
  cr_assert_eq(cursor_u8(&cursor), 0);
  cr_assert(cursor_slice(&cursor, 0).failed);
}

Test(cursor, reads_signed_and_unsigned_leb128) {
  struct cursor cursor = cursor_make("\xe5\x8e\x26\xc0\xbb\x78\x80", 7);
  cr_assert_eq(cursor_varint(&cursor), 624485);
  cr_assert_eq(cursor_sleb128(&cursor), -123456);
  cr_assert_eq(cursor_varint(&cursor), 0);
  cr_assert(cursor.failed);
}

Test(buffer, keeps_order_as_a_queue) {
  AUTO_BUFFER struct buffer queue = {0};
  uint64_t next_out = 0;
  for (uint64_t next_in = 0; next_in < 100000; next_in++) {
    buffer_append_varint(&queue, next_in * next_in);
    if (next_in % 3 == 0)
      continue;
    struct cursor cursor = cursor_make(queue.data, queue.size);
    if (cursor_varint(&cursor) != next_out * next_out)
      break;
    buffer_consume(&queue, queue.size - cursor_left(&cursor));
    next_out++;
  }
  cr_assert_eq(next_out, 66666);
}

Test(table, finds_the_survivors_after_removals) {
  static char values[5000];
  struct table table = {0};
  for (uint64_t key = 0; key < sizeof values; key++)
    cr_assert_eq(table_put(&table, key, &values[key]), 0);
  for (uint64_t key = 0; key < sizeof values; key += 2)
    cr_assert_eq(table_remove(&table, key), &values[key]);
  for (uint64_t key = 0; key < sizeof values; key++)
    cr_assert_eq(table_get(&table, key), key % 2 ? &values[key] : NULL);
  cr_assert_eq(table.count, 2500);
  table_free(&table);
}

static size_t longest_run(const uint64_t *keys, size_t count) {
  struct table table = {0};
  for (size_t i = 0; i < count; i++)
    cr_assert_eq(table_put(&table, keys[i], &table), 0);
  size_t longest = 0;
  for (size_t i = 0, run = 0; i < table.capacity; i++) {
    run = table.entries[i].value ? run + 1 : 0;
    longest = MAX(longest, run);
  }
  table_free(&table);
  return longest;
}

Test(table, keys_that_were_chosen_to_collide_spread_once_there_is_a_secret) {
  uint64_t keys[500];
  for (uint64_t key = 0, count = 0; count < ARRAY_SIZE(keys); key++)
    if (hash_u64(key) % 1024 == 0)
      keys[count++] = key;
  cr_assert_eq(longest_run(keys, ARRAY_SIZE(keys)), ARRAY_SIZE(keys));
  hash_secret_choose();
  cr_assert_lt(longest_run(keys, ARRAY_SIZE(keys)), ARRAY_SIZE(keys) / 2);
}

Test(interner, numbers_keys_by_first_sight) {
  struct interner interner = {0};
  for (int round = 0; round < 2; round++)
    for (uint32_t key = 0, id; key < 3000; key++) {
      cr_assert_eq(interner_add(&interner, &key, sizeof key, &id), round == 0);
      cr_assert_eq(id, key);
    }
  cr_assert_eq(interner_text(&interner, "name"), interner_text(&interner, "name"));
  interner_free(&interner);
}

Test(text, printable_keeps_utf8_and_replaces_the_rest) {
  char text[] = "a\n\x1b\xff\xc3\xa9\xc2\x85\xe2\x80\xa8\xed\xa0\x80\xe2\x82";
  text_make_printable(text);
  cr_assert_str_eq(text, "a???\xc3\xa9??????????");
}

Test(text, a_prefix_ends_between_characters) {
  static const char text[] = "a\xc3\xa9\xe2\x82\xac";
  cr_assert_eq(text_count_characters(text), 3);
  static const size_t sizes[] = {0, 1, 3, 6, 6};
  for (size_t count = 0; count < ARRAY_SIZE(sizes); count++)
    cr_expect_eq(text_prefix_size(text, count), sizes[count]);
}

Test(text, numbers_are_whole_and_in_range) {
  uint64_t value = 0;
  cr_assert_eq(text_to_u64("42", 42, &value), 0);
  cr_assert_eq(value, 42);
  cr_assert_eq(text_to_u64("43", 42, &value), -ERANGE);
  cr_assert_eq(text_to_u64("-1", 42, &value), -EINVAL);
  cr_assert_eq(text_to_u64("4x", 42, &value), -EINVAL);
}
