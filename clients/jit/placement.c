#include "jit/placement.h"

#include "base/array.h"
#include <string.h>

#define ANY_OBJECT SIZE_MAX

// A place at which a piece fits, and no larger one does.
struct claim {
  const struct piece *piece;
  size_t offset;
  bool is_contested; // another function of the same size fits there too
  bool is_shared;    // a copy of the same function does
};

struct search {
  const struct objects *objects;
  uint64_t address;
  const uint8_t *code;
  size_t size;
  uint32_t *claim_at; // for each byte, an index into `claims` plus one
  struct claim *claims, *placed;
  size_t claim_count, claim_capacity, placed_count;
  bool *is_placed; // for each piece
  bool failed;
};

static void search_free(struct search *search) {
  free(search->claim_at);
  free(search->claims);
  free(search->placed);
  free(search->is_placed);
}

static bool piece_fits(const struct search *search, const struct piece *piece, uint64_t offset) {
  if (offset > search->size || piece->size > search->size - offset ||
      (search->address + offset) % piece->alignment)
    return false;
  for (size_t i = 0; i < piece->size; i++)
    if (!piece->is_open[i] && piece->bytes[i] != search->code[offset + i])
      return false;
  return true;
}

// As with the copies of an inline function in several objects.
static bool pieces_have_same_names(const struct piece *a, const struct piece *b) {
  if (a->function_count != b->function_count)
    return false;
  for (size_t i = 0; i < a->function_count; i++)
    if (a->functions[i].name != b->functions[i].name ||
        a->functions[i].offset != b->functions[i].offset)
      return false;
  return true;
}

// Larger pieces came first, so a claim that overlaps this one holds its first or last byte.
static void claim_make(struct search *search, const struct piece *piece, size_t offset) {
  uint32_t rivals[] = {search->claim_at[offset], search->claim_at[offset + piece->size - 1]};
  for (size_t i = 0; i < ARRAY_SIZE(rivals); i++) {
    struct claim *rival = rivals[i] ? &search->claims[rivals[i] - 1] : NULL;
    if (rival && rival->piece->size == piece->size &&
        (rival->offset != offset || !pieces_have_same_names(rival->piece, piece)))
      rival->is_contested = true;
    else if (rival && rival->piece->size == piece->size)
      rival->is_shared = true;
  }
  if (rivals[0] || rivals[1])
    return;
  if (ARRAY_RESERVE(search->claims, search->claim_capacity, search->claim_count + 1) < 0) {
    search->failed = true;
    return;
  }
  search->claims[search->claim_count++] = (struct claim){piece, offset};
  for (size_t i = 0; i < piece->size; i++)
    search->claim_at[offset + i] = (uint32_t)search->claim_count;
}

// The longest run of bytes that the linker leaves alone. Returns its size.
static size_t piece_anchor(const struct piece *piece, size_t *start) {
  size_t longest = 0;
  for (size_t end = 0, size = 0; end < piece->size; end++) {
    size = piece->is_open[end] ? 0 : size + 1;
    if (size > longest) {
      longest = size;
      *start = end + 1 - size;
    }
  }
  return longest;
}

static void piece_seek(struct search *search, const struct piece *piece) {
  size_t anchor = 0, anchor_size = piece->size > search->size ? 0 : piece_anchor(piece, &anchor);
  if (!anchor_size)
    return;
  size_t first_claim = search->claim_count, last = search->size - piece->size;
  for (size_t offset = 0; offset <= last; offset++) {
    const uint8_t *found = memmem(search->code + offset + anchor, last - offset + anchor_size,
                                  piece->bytes + anchor, anchor_size);
    if (!found)
      break;
    offset = (size_t)(found - search->code) - anchor;
    uint32_t holder = search->claims ? search->claim_at[offset] : 0;
    if ((!holder || search->claims[holder - 1].piece->size == piece->size) &&
        piece_fits(search, piece, offset))
      claim_make(search, piece, offset);
  }
  // It can be in only one of them.
  for (size_t i = first_claim; search->claim_count > first_claim + 1 && i < search->claim_count;
       i++)
    search->claims[i].is_contested = true;
}

static void place(struct search *search, const struct piece *piece, size_t offset) {
  search->is_placed[piece - search->objects->pieces] = true;
  search->placed[search->placed_count++] = (struct claim){piece, offset};
}

static uint32_t field_at(const struct search *search, uint64_t offset) {
  uint32_t field;
  memcpy(&field, search->code + offset, sizeof field);
  return field;
}

// Where a reference in the piece at `start` leads, as an offset in the code.
static uint64_t reference_follow(const struct search *search, size_t start,
                                 const struct piece_reference *reference) {
  uint64_t at = start + reference->offset;
  uint32_t field = field_at(search, at);
  if (reference->form == REFERENCE_DISTANCE)
    return at + (uint64_t)(int32_t)field;
  if (reference->form == REFERENCE_BRANCH)
    return at + (uint64_t)((int32_t)(field << 6) >> 4);
  uint32_t adrp = field_at(search, start + reference->page_offset);
  int32_t pages = (int32_t)((adrp >> 5 << 2 | (adrp >> 29 & 3)) << 11) >> 11;
  uint64_t page = ((search->address + start + reference->page_offset) >> 12) + (uint64_t)pages;
  return (page << 12 | (field >> 10 & 0xfff)) - search->address;
}

static void references_follow(struct search *search, struct claim from) {
  for (size_t i = 0; i < from.piece->reference_count; i++) {
    const struct piece_reference *reference = &from.piece->references[i];
    if (reference->form == REFERENCE_PAGE)
      continue;
    const struct piece *target = &search->objects->pieces[reference->target];
    uint64_t offset =
        reference_follow(search, from.offset, reference) - (uint64_t)reference->distance;
    if (!search->is_placed[reference->target] && piece_fits(search, target, offset))
      place(search, target, offset);
  }
}

static int compare_larger_first(const void *left, const void *right) {
  const struct piece *a = *(const struct piece *const *)left,
                     *b = *(const struct piece *const *)right;
  return (a->size < b->size) - (a->size > b->size);
}

// A later name replaces an earlier one, so of aliases the global one comes last.
static int compare_functions(const void *left, const void *right) {
  const struct placed_function *a = left, *b = right;
  return a->address != b->address ? (a->address > b->address) - (a->address < b->address)
                                  : (a->is_global - b->is_global) ?: strcmp(b->name, a->name);
}

static void claims_make(struct search *search, const struct piece **order, size_t object) {
  memset(search->claim_at, 0, search->size * sizeof *search->claim_at);
  search->claim_count = 0;
  for (size_t i = 0; i < search->objects->count; i++)
    if (object == ANY_OBJECT || order[i]->object == object)
      piece_seek(search, order[i]);
}

// The object of the largest piece that is beyond doubt, if there is one.
static size_t claims_object(const struct search *search) {
  for (size_t i = 0; i < search->claim_count; i++)
    if (!search->claims[i].is_contested && !search->claims[i].is_shared)
      return search->claims[i].piece->object;
  return ANY_OBJECT;
}

void placement_find(const struct objects *objects, uint64_t address, const uint8_t *code,
                    size_t size, struct buffer *functions) {
  CLEANUP(search_free)
  struct search search = {objects,
                          address,
                          code,
                          size,
                          .claim_at = calloc(size + 1, sizeof(uint32_t)),
                          .placed = calloc(objects->count + 1, sizeof(struct claim)),
                          .is_placed = calloc(objects->count + 1, sizeof(bool))};
  AUTO_FREE const struct piece **order = calloc(objects->count + 1, sizeof(struct piece *));
  if (!order || !search.claim_at || !search.placed || !search.is_placed) {
    functions->failed = true;
    return;
  }
  for (size_t i = 0; i < objects->count; i++)
    order[i] = &objects->pieces[i];
  qsort(order, objects->count, sizeof(struct piece *), compare_larger_first);
  // Once the object is known, look-alikes in the others no longer count.
  claims_make(&search, order, ANY_OBJECT);
  if (objects->object_count > 1)
    claims_make(&search, order, claims_object(&search));
  functions->failed |= search.failed;
  for (size_t i = 0; i < search.claim_count; i++)
    if (!search.claims[i].is_contested)
      place(&search, search.claims[i].piece, search.claims[i].offset);

  size_t start = functions->size;
  for (size_t i = 0; i < search.placed_count; i++) {
    struct claim claim = search.placed[i];
    references_follow(&search, claim);
    for (size_t j = 0; j < claim.piece->function_count; j++) {
      const struct piece_function *function = &claim.piece->functions[j];
      struct placed_function placed = {address + claim.offset + function->offset, function->size,
                                       function->name, function->is_global, claim.piece};
      buffer_append(functions, &placed, sizeof placed);
    }
  }
  if (functions->size > start)
    qsort(functions->data + start, (functions->size - start) / sizeof(struct placed_function),
          sizeof(struct placed_function), compare_functions);
}
