#include "stream/fifo.h"
#include <criterion/criterion.h>

Test(fifo, bytes_come_out_as_they_went_in_whatever_the_pieces) {
  static uint8_t piece[200000];
  struct fifo fifo = {0};
  size_t appended = 0, consumed = 0, wrong = 0;
  for (size_t round = 1; round <= 60; round++) {
    size_t size = round % 7 ? round * 7919 % sizeof piece : 64 * KIB;
    for (size_t i = 0; i < size; i++)
      piece[i] = (uint8_t)(appended++ % 251);
    fifo_append(&fifo, piece, size);
    for (size_t keep = round % 3 * 50000; fifo.size > keep;) {
      const uint8_t *data = fifo_peek(&fifo, &size);
      size = MIN(size, round * 1000);
      for (size_t i = 0; i < size; i++)
        wrong += data[i] != consumed++ % 251;
      fifo_consume(&fifo, size);
    }
    cr_assert_eq(fifo.size, appended - consumed);
  }
  cr_assert(!wrong && consumed == appended);
  fifo_free(&fifo);
}
