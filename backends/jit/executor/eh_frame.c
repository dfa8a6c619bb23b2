#include "backends/jit/executor/eh_frame.h"

#include "base/array.h"
#include "elf/cfi_entry.h"
#include <errno.h>

// The C++ unwinder knows fewer forms than the agent's reader does.
static bool suits_unwinder(const struct cie *cie) {
  uint8_t base = cie->pointer_encoding & (POINTER_INDIRECT | POINTER_BASE_MASK);
  return !cie->is_unusual && cfi_pointer_size(cie->pointer_encoding) &&
         (!base || base == POINTER_FROM_HERE);
}

int eh_frame_read(struct cursor bytes, uint64_t address, struct eh_frame *section,
                  struct error *error) {
  struct memory_source memory = memory_source_make(bytes.at, cursor_left(&bytes));
  struct cfi_section frames = {.part = {{&memory.source, 0, memory.size}, address}};
  struct cfi_reader reader = {0};
  struct fde fde;
  for (size_t offset = 0; offset < memory.size; offset = fde.next_offset) {
    enum cfi_entry_kind kind = cfi_entry_read(&reader, &frames, offset, &fde);
    struct cursor entry = cursor_make(bytes.at + offset, memory.size - offset);
    if (kind == CFI_ENTRY_BAD || kind == CFI_ENTRY_UNREADABLE || cursor_u32(&entry) == UINT32_MAX ||
        (kind == CFI_ENTRY_FDE && !suits_unwinder(&reader.cie)))
      return ERROR(error, -EINVAL, "the EH frame entry at offset %zu is malformed", offset);
    section->is_terminated = kind == CFI_ENTRY_END;
    if (section->is_terminated)
      break;
    // A linker leaves 0 for a function that it has dropped.
    cursor_u32(&entry);
    if (kind != CFI_ENTRY_FDE || fde.start == fde.end ||
        !cursor_uint(&entry, cfi_pointer_size(reader.cie.pointer_encoding)))
      continue;
    if (ARRAY_RESERVE(section->functions, section->capacity, section->count + 1) < 0)
      return ERROR(error, -ENOMEM, "the executor has no memory left for EH frames");
    section->functions[section->count++] =
        (struct eh_function){fde.start, fde.end - fde.start, address + offset};
  }
  return 0;
}
