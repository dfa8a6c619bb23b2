// Changes a relocatable object that lies in a buffer, before the linker gets it. What
// grows moves to the end of the file, so a change invalidates every cursor. Whatever is out of
// range reads as zeros, and is not written. Running out of memory sets the buffer's `failed`.
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"
#include <elf.h>

struct object {
  struct buffer *file;
  Elf64_Ehdr header;
  struct buffer sections; // Elf64_Shdr; changes reach the file with object_store_headers
  uint32_t symbols;       // the section's index, or 0 unless this is a 64-bit object with symbols
};

struct object object_open(struct buffer *file);
void object_store_headers(struct object *object);
void object_close(struct object *object);

void object_read(const struct object *object, uint64_t offset, void *out, size_t size);
void object_write(struct object *object, uint64_t offset, const void *data, size_t size);

// An index that is out of range gives the null section.
Elf64_Shdr *object_section(const struct object *object, uint32_t index);
struct cursor object_contents(const struct object *object, const Elf64_Shdr *section);
// The name at this offset of a section of strings.
const char *object_string(const struct object *object, uint32_t index, uint32_t offset);

void object_extend_section(struct object *object, uint32_t index, const void *more, size_t size);
// Returns the index of the new section, which is empty, or 0 if there is no room for it.
uint32_t object_add_section(struct object *object, const char *name, Elf64_Shdr section);
