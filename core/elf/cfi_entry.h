// The entries of .eh_frame and .debug_frame. An FDE holds the rules of one function, and points to
// a CIE, which holds what many functions share.
#pragma once

#include "elf/elf_file.h"

// Limit: rules that functions share. Past it: they are not used.
#define LIMIT_UNWIND_CIE_BYTES 256U

struct cfi_section {
  const struct elf_file *file; // for pointers that are stored elsewhere in it; may be NULL
  struct elf_part part;
  bool is_debug_frame;
  bool is_32_bit;
};

struct cie {
  uint64_t serial, position; // where it was read from
  uint64_t code_alignment;
  int64_t data_alignment;
  uint8_t return_register;
  uint8_t pointer_encoding;
  uint8_t segment_size;
  bool has_augmentation_data, is_signal_frame;
  bool is_unusual; // in its version or augmentation, which other readers may not know
  struct cursor program;
};

// What reading needs. It keeps the last CIE, which is most often the next one too.
struct cfi_reader {
  struct block_cache *blocks; // may be NULL
  size_t work;                // the caller's own count
  struct cie cie;
  uint8_t bytes[LIMIT_UNWIND_CIE_BYTES];
};

enum cfi_entry_kind {
  CFI_ENTRY_FDE,
  CFI_ENTRY_OTHER,      // a CIE or padding
  CFI_ENTRY_END,        // a length of zero
  CFI_ENTRY_UNREADABLE, // an FDE that cannot be understood, but can be stepped over
  CFI_ENTRY_BAD,
};

struct fde {
  uint64_t start, end;     // the code that it covers
  uint64_t program_offset; // in the section
  uint64_t next_offset;    // of the entry after it
};

// Reads the header of the entry at `offset`. An FDE's CIE is left in the reader.
enum cfi_entry_kind cfi_entry_read(struct cfi_reader *reader, const struct cfi_section *section,
                                   uint64_t offset, struct fde *fde);

// DW_EH_PE_ values: a format in the low four bits, and what it is relative to above them.
enum {
  POINTER_NATIVE = 0x00,
  POINTER_ULEB128,
  POINTER_U16,
  POINTER_U32,
  POINTER_U64,
  POINTER_SIGNED = 0x08,
  POINTER_FROM_HERE = 0x10,
  POINTER_FROM_TEXT = 0x20,
  POINTER_FROM_DATA = 0x30,
  POINTER_FROM_FUNCTION = 0x40,
  POINTER_ALIGNED = 0x50,
  POINTER_BASE_MASK = 0x70,
  POINTER_INDIRECT = 0x80,
  POINTER_OMITTED = 0xff,
};

struct pointer_bases {
  uint64_t here; // the address of the cursor's next byte
  uint64_t data, function;
  // These two serve indirect pointers, which fail without them.
  const struct elf_file *file;
  struct block_cache *blocks;
};

uint64_t cfi_pointer_read(struct cursor *cursor, uint8_t encoding, struct pointer_bases bases);

// The size of a pointer, or 0 if it varies.
size_t cfi_pointer_size(uint8_t encoding);
