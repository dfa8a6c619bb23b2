// Reads and changes a relocatable object that lies in a buffer, before the linker gets it. What
// grows moves to the end of the file, so a change invalidates every cursor. Whatever is out of
// range reads as zeros, and is not written. Running out of memory sets the buffer's `failed`.
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"
#include <elf.h>

void object_read(const struct buffer *file, uint64_t offset, void *out, size_t size);
void object_write(struct buffer *file, uint64_t offset, const void *data, size_t size);

Elf64_Ehdr object_header(const struct buffer *file);
Elf64_Shdr object_section(const struct buffer *file, uint32_t index);
void object_set_section(struct buffer *file, uint32_t index, const Elf64_Shdr *section);
struct cursor object_contents(const struct buffer *file, const Elf64_Shdr *section);
// The name at this offset of a section of strings.
const char *object_string(const struct buffer *file, uint32_t index, uint32_t offset);
// The section's index, or 0 unless this is a plain 64-bit object with symbols.
uint32_t object_symbol_table(const struct buffer *file);

void object_extend_section(struct buffer *file, uint32_t index, const void *more, size_t size);
// Returns the index of the new section, which is empty, or 0 if there is no room for it.
uint32_t object_add_section(struct buffer *file, const char *name, Elf64_Shdr section);
