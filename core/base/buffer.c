#include "base/buffer.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void buffer_free(struct buffer *buffer) {
  free(buffer->memory);
  *buffer = (struct buffer){0};
}

void buffer_clear(struct buffer *buffer) {
  buffer->data = buffer->memory;
  buffer->size = 0;
  buffer->failed = false;
}

void buffer_consume(struct buffer *buffer, size_t size) {
  assert(size <= buffer->size);
  buffer->size -= size;
  buffer->data = buffer->size ? buffer->data + size : buffer->memory;
}

uint8_t *buffer_reserve(struct buffer *buffer, size_t size) {
  if (buffer->failed || size > SIZE_MAX / 4 - buffer->size) {
    buffer->failed = true;
    return NULL;
  }
  size_t consumed = buffer->memory ? (size_t)(buffer->data - buffer->memory) : 0;
  size_t wanted = buffer->size + size;
  if (buffer->memory && consumed + wanted <= buffer->capacity)
    return buffer->data + buffer->size;

  if (consumed) {
    memmove(buffer->memory, buffer->data, buffer->size);
    buffer->data = buffer->memory;
  }
  // Growing when little was consumed keeps the cost of those moves linear.
  if (!buffer->memory || wanted > buffer->capacity || consumed < buffer->size / 2) {
    size_t capacity = MAX(wanted, MAX(buffer->capacity * 2, 64U));
    uint8_t *memory = realloc(buffer->memory, capacity);
    if (!memory) {
      buffer->failed = true;
      return NULL;
    }
    buffer->data = buffer->memory = memory;
    buffer->capacity = capacity;
  }
  return buffer->data + buffer->size;
}

void buffer_append(struct buffer *buffer, const void *data, size_t size) {
  uint8_t *room = size ? buffer_reserve(buffer, size) : NULL;
  if (!room)
    return;
  memcpy(room, data, size);
  buffer->size += size;
}

void buffer_append_byte(struct buffer *buffer, uint8_t byte) {
  buffer_append(buffer, &byte, 1);
}

void buffer_append_text(struct buffer *buffer, const char *text) {
  buffer_append(buffer, text, strlen(text));
}

void buffer_append_varint(struct buffer *buffer, uint64_t value) {
  uint8_t bytes[VARINT_MAX_BYTES];
  buffer_append(buffer, bytes, (size_t)(varint_put(bytes, value) - bytes));
}

void buffer_printf(struct buffer *buffer, const char *format, ...) {
  for (size_t room_size = 128;;) {
    char *room = (char *)buffer_reserve(buffer, room_size);
    if (!room)
      return;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(room, room_size, format, arguments);
    va_end(arguments);
    if (length < 0) {
      buffer->failed = true;
      return;
    }
    if ((size_t)length < room_size) {
      buffer->size += (size_t)length;
      return;
    }
    room_size = (size_t)length + 1;
  }
}

const char *buffer_text(struct buffer *buffer) {
  uint8_t *end = buffer_reserve(buffer, 1);
  if (!end)
    return "";
  *end = 0;
  return (const char *)buffer->data;
}
