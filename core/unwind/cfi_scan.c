#include "unwind/cfi_scan.h"

#include "base/array.h"
#include "unwind/inflater.h"
#include <errno.h>

// Limit: the index built for rules that have none. Past it: later rules are not found.
#define LIMIT_UNWIND_INDEX_BYTES (384 * KIB)

enum {
  // A run's FDEs begin within this much of the section.
  RUN_SECTION_BYTES = 1024,
  // The largest hole in a run's code.
  RUN_GAP_BYTES = 256,
  // Hot, cold and start-up code alternate in the section, so several runs grow at once.
  OPEN_RUNS = 4,
};

struct cfi_run {
  uint32_t start, size; // from the start of the module's code
  uint32_t offset;      // of the first FDE
};

void cfi_scan_open(struct cfi_scan *scan, const struct cfi_section *section,
                   const struct debug_section *compressed, uint64_t code_start,
                   uint64_t code_size) {
  *scan = (struct cfi_scan){
      .section = *section,
      .state = compressed ? CFI_SCAN_INFLATING : CFI_SCAN_INDEXING,
      .code_start = code_start,
      .code_size = code_size,
  };
  if (compressed)
    scan->compressed = *compressed;
}

void cfi_scan_close(struct cfi_scan *scan) {
  inflater_free(scan->inflater);
  free(scan->runs);
  *scan = (struct cfi_scan){0};
}

static void inflate_slice(struct cfi_scan *scan) {
  if (!scan->inflater)
    scan->inflater = inflater_new(&scan->compressed);
  int result =
      scan->inflater ? inflater_advance(scan->inflater, &scan->section.part.bytes) : -EBADMSG;
  if (result == -EAGAIN)
    return;
  scan->state = result == 0 ? CFI_SCAN_INDEXING : CFI_SCAN_INCOMPLETE;
  if (result < 0) {
    inflater_free(scan->inflater);
    scan->inflater = NULL;
  }
}

// Linkers leave the FDEs of discarded functions behind, at address 0 or outside the code.
static bool fde_is_live(const struct cfi_scan *scan, const struct fde *fde) {
  return fde->start != 0 && fde->start >= scan->code_start && fde->start < fde->end &&
         fde->end - scan->code_start <= scan->code_size;
}

static bool add_fde(struct cfi_scan *scan, const struct fde *fde, uint32_t offset) {
  uint32_t start = (uint32_t)(fde->start - scan->code_start);
  uint32_t end = (uint32_t)(fde->end - scan->code_start);
  for (size_t i = scan->count; i > 0 && i + OPEN_RUNS > scan->count; i--) {
    struct cfi_run *run = &scan->runs[i - 1];
    uint32_t run_end = run->start + run->size;
    if (offset - run->offset < RUN_SECTION_BYTES && start >= run_end &&
        start - run_end <= RUN_GAP_BYTES) {
      run->size = end - run->start;
      return true;
    }
  }
  if (scan->count == LIMIT_UNWIND_INDEX_BYTES / sizeof *scan->runs ||
      ARRAY_RESERVE(scan->runs, scan->capacity, scan->count + 1) < 0)
    return false;
  scan->runs[scan->count++] = (struct cfi_run){start, end - start, offset};
  return true;
}

static void index_slice(struct cfi_scan *scan, struct cfi_reader *reader) {
  uint64_t size = scan->section.part.bytes.size;
  // An entry counts as at least 32 bytes, which bounds a slice of tiny ones.
  for (uint64_t work = 0; work < LIMIT_UNWIND_INDEX_SLICE_BYTES;) {
    uint64_t offset = scan->next_offset;
    if (size - offset < sizeof(uint32_t)) {
      scan->state = scan->has_skipped ? CFI_SCAN_INCOMPLETE : CFI_SCAN_COMPLETE;
      return;
    }
    struct fde fde;
    enum cfi_entry_kind kind = cfi_entry_read(reader, &scan->section, offset, &fde);
    if (scan->section.part.bytes.source->would_wait || scan->section.file->source->would_wait)
      return;
    if (kind == CFI_ENTRY_BAD || offset > UINT32_MAX ||
        (kind == CFI_ENTRY_FDE && fde_is_live(scan, &fde) &&
         !add_fde(scan, &fde, (uint32_t)offset))) {
      scan->state = CFI_SCAN_INCOMPLETE;
      return;
    }
    scan->has_skipped |= kind == CFI_ENTRY_UNREADABLE;
    bool is_last = kind == CFI_ENTRY_END && !scan->section.is_debug_frame;
    scan->next_offset = is_last ? size : fde.next_offset;
    work += MAX(fde.next_offset - offset, 32);
  }
}

static enum lookup search_run(const struct cfi_scan *scan, struct cfi_reader *reader,
                              const struct cfi_run *run, uint64_t address, struct fde *fde,
                              struct row *row) {
  uint64_t end = MIN((uint64_t)run->offset + RUN_SECTION_BYTES, scan->next_offset);
  reader->work += RUN_SECTION_BYTES;
  for (uint64_t offset = run->offset; offset + sizeof(uint32_t) <= end; offset = fde->next_offset) {
    enum cfi_entry_kind kind = cfi_entry_read(reader, &scan->section, offset, fde);
    if (kind == CFI_ENTRY_BAD)
      return LOOKUP_BAD;
    if (kind == CFI_ENTRY_END && !scan->section.is_debug_frame)
      break;
    if (kind != CFI_ENTRY_FDE || !fde_is_live(scan, fde))
      continue;
    if (fde->start <= address && address < fde->end)
      return LOOKUP_FOUND;
    row_exclude(row, address, fde->start, fde->end);
  }
  return LOOKUP_NONE;
}

enum lookup cfi_scan_find(struct cfi_scan *scan, struct cfi_reader *reader, uint64_t address,
                          struct fde *fde, struct row *row) {
  if (!scan->section.part.bytes.size)
    return LOOKUP_NONE;
  if (scan->state == CFI_SCAN_INFLATING) {
    inflate_slice(scan);
    return LOOKUP_AGAIN;
  }
  if (scan->state == CFI_SCAN_INDEXING) {
    index_slice(scan, reader);
    return LOOKUP_AGAIN;
  }
  // Runs are few and this follows a miss in the rule cache, so sorting them would gain little.
  reader->work += scan->count / 4;
  unsigned searched = 0;
  for (size_t i = 0; i < scan->count; i++) {
    const struct cfi_run *run = &scan->runs[i];
    uint64_t start = scan->code_start + run->start;
    if (address - start >= run->size) {
      row_exclude(row, address, start, start + run->size);
      continue;
    }
    // Honest runs overlap only where one has a hole.
    enum lookup found = ++searched > RUN_GAP_BYTES / OPEN_RUNS
                            ? LOOKUP_BAD
                            : search_run(scan, reader, run, address, fde, row);
    if (found != LOOKUP_NONE)
      return found;
  }
  return scan->state == CFI_SCAN_COMPLETE ? LOOKUP_NONE : LOOKUP_BAD;
}
