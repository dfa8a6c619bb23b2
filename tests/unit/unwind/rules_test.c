// Generated rules, in forms that no tool here writes, and malformed ones.
#include "elf/cfi_entry.h"
#include "tiny_module.h"
#include "unwind/inflater.h"
#include <criterion/criterion.h>
#include <elf.h>
#include <errno.h>
#include <zlib.h>
#include <zstd.h>

// The module has two functions: the one under test, and a root.
enum {
  FUNCTION = TINY_CODE + 0x100,
  ROOT = TINY_CODE + 0x200,
  FUNCTION_BYTES = 0x80,
  STACK_WORDS = 40,
  USUAL_ENCODING = POINTER_FROM_HERE | POINTER_SIGNED | POINTER_U32,
  USUAL_TABLE_ENCODING = POINTER_FROM_DATA | POINTER_SIGNED | POINTER_U32,
};

struct bytes {
  const char *data;
  size_t size;
};

#define BYTES(text) ((struct bytes){text, sizeof(text) - 1})

// Register numbers, and instructions and operations that have one built in.
#ifdef __x86_64__
#define SP "\x07"
#define RETURN "\x10"
#define OFFSET_RETURN "\x90"
#define RESTORE_RETURN "\xd0"
#define BREG_SP "\x77"
#define BREG_PC "\x80"
#else
#define SP "\x1f"
#define RETURN "\x1e"
#define OFFSET_RETURN "\x9e"
#define RESTORE_RETURN "\xde"
#define BREG_SP "\x8f"
#define BREG_PC "\x92\x20"
#endif

// DW_CFA_def_cfa_offset 32, which puts the return address in word 3.
#define WORD_3 BYTES("\x0e\x20")

struct form {
  bool is_debug_frame, is_wide, has_header;
  uint8_t version, encoding, table_encoding;
  size_t filler_count; // FDEs of other code that come first
};

static const struct form usual = {.has_header = true,
                                  .version = 1,
                                  .encoding = USUAL_ENCODING,
                                  .table_encoding = USUAL_TABLE_ENCODING};

static struct unwinder *unwinder;

static void set_up(void) {
  unwinder = unwinder_new();
}

static void tear_down(void) {
  unwinder_free(unwinder);
}

TestSuite(rules, .init = set_up, .fini = tear_down);

static void put(struct buffer *out, uint64_t value, size_t size) {
  buffer_append(out, &value, size);
}

static void put_number(struct buffer *out, uint8_t encoding, uint64_t value) {
  if (cfi_pointer_size(encoding))
    return put(out, value, cfi_pointer_size(encoding));
  for (int shift = 0; shift < 28; shift += 7)
    put(out, ((value >> shift) & 0x7f) | (shift < 21 ? 0x80 : 0), 1);
}

static void put_pointer(struct buffer *out, uint64_t base, uint8_t encoding, uint64_t value) {
  uint8_t relation = encoding & POINTER_BASE_MASK;
  if (encoding & POINTER_INDIRECT)
    value = TINY_POINTERS + (value - TINY_CODE) / 2;
  if (relation == POINTER_ALIGNED)
    put(out, 0, -out->size % 8);
  value -= relation == POINTER_FROM_HERE ? base + out->size : 0;
  value -= relation == POINTER_FROM_DATA && base == TINY_HEADER ? base : 0;
  put_number(out, encoding, value);
}

static size_t entry_begin(struct buffer *out, struct form form, bool is_cie) {
  if (form.is_wide)
    put(out, UINT32_MAX, 4);
  put(out, 0, form.is_wide ? 8 : 4);
  size_t start = out->size;
  if (form.is_debug_frame)
    put(out, is_cie ? UINT64_MAX : 0, form.is_wide ? 8 : 4);
  else
    put(out, is_cie ? 0 : start, 4);
  return start;
}

static void entry_end(struct buffer *out, struct form form, size_t start) {
  size_t size = form.is_wide ? 8 : 4;
  memcpy(out->data + start - size, &(uint64_t){out->size - start}, size);
}

static uint64_t put_fde(struct buffer *out, struct form form, uint64_t start,
                        struct bytes program) {
  uint64_t address = TINY_RULES + out->size;
  size_t body = entry_begin(out, form, false);
  put_pointer(out, TINY_RULES, form.encoding, start);
  put_number(out, form.encoding, FUNCTION_BYTES);
  put(out, 0, !form.is_debug_frame);
  buffer_append(out, program.data, program.size);
  entry_end(out, form, body);
  return address;
}

static struct tiny_module module_make(struct form form, struct bytes program) {
  struct tiny_module module = {.section_name = form.is_debug_frame ? ".debug_frame" : ".eh_frame"};
  struct buffer *out = &module.rules;
  size_t body = entry_begin(out, form, true);
  put(out, form.version, 1);
  buffer_append(out, form.is_debug_frame ? "" : "zR", form.is_debug_frame ? 1 : 3);
  put(out, 8, form.version == 4 ? 2 : 0);
  buffer_append(out, "\x01\x78" RETURN, 3);
  put(out, 1U | (unsigned)form.encoding << 8, form.is_debug_frame ? 0 : 2);
  buffer_append(out, "\x0c" SP "\x08" OFFSET_RETURN "\x01", 5);
  entry_end(out, form, body);
  for (size_t i = 0; i < form.filler_count; i++)
    put_fde(out, form, i % 2 ? 0 : TINY_CODE + 0x400, BYTES(""));
  uint64_t root = put_fde(out, form, ROOT, BYTES("\x07" RETURN));
  uint64_t table[] = {FUNCTION, put_fde(out, form, FUNCTION, program), ROOT, root};
  if (!form.has_header)
    return module;
  buffer_append(&module.header, (uint8_t[]){1, USUAL_ENCODING, POINTER_U32, form.table_encoding},
                4);
  put_pointer(&module.header, TINY_HEADER, USUAL_ENCODING, TINY_RULES);
  put(&module.header, 2, 4);
  for (size_t i = 0; i < ARRAY_SIZE(table) && form.table_encoding != POINTER_OMITTED; i++)
    put_pointer(&module.header, TINY_HEADER, form.table_encoding, table[i]);
  return module;
}

// Word N of the stack returns to ROOT + N + 1.
static struct tiny_walk walk_at(struct tiny_module *module, uint64_t offset) {
  uint64_t stack[STACK_WORDS];
  for (size_t i = 0; i < STACK_WORDS; i++)
    stack[i] = TINY_BIAS + ROOT + i + 1;
  return tiny_module_walk(module, unwinder, FUNCTION + offset, stack, STACK_WORDS);
}

// The word that held the return address, or minus the verdict.
static int outcome(struct tiny_walk walk) {
  return walk.end == UNWIND_WHOLE && walk.count == 2 ? (int)(walk.frames[1].address - ROOT)
                                                     : -(int)walk.end;
}

static int outcome_of(struct tiny_module module) {
  tiny_module_open(&module);
  int result = outcome(walk_at(&module, 4));
  tiny_module_close(&module);
  return result;
}

static int run(struct bytes program) {
  return outcome_of(module_make(usual, program));
}

Test(rules, every_pointer_encoding_in_an_fde) {
  const uint8_t encodings[] = {0x00, 0x01, 0x02, 0x03, 0x04, 0x09, 0x0a, 0x0b, 0x0c, 0x10,
                               0x19, 0x1a, 0x1b, 0x1c, 0x23, 0x33, 0x50, 0x83, 0x9b};
  for (size_t i = 0; i < 2 * sizeof encodings; i++) {
    struct form form = usual;
    form.encoding = encodings[i / 2];
    form.has_header = i % 2;
    cr_expect_eq(outcome_of(module_make(form, WORD_3)), 3, "encoding %#x", form.encoding);
  }
}

Test(rules, every_encoding_of_the_index_and_none) {
  const uint8_t encodings[] = {0x00, 0x03, 0x1b, 0x3a, 0x3b, 0x3c, 0x39, POINTER_OMITTED};
  for (size_t i = 0; i < sizeof encodings; i++) {
    struct form form = usual;
    form.table_encoding = encodings[i];
    cr_expect_eq(outcome_of(module_make(form, WORD_3)), 3, "encoding %#x", encodings[i]);
  }
}

Test(rules, every_version_and_width) {
  for (unsigned i = 0; i < 12; i++) {
    struct form form = {
        .is_debug_frame = i & 1, .is_wide = i & 2, .version = (uint8_t) "\1\3\4"[i / 4]};
    cr_expect_eq(outcome_of(module_make(form, WORD_3)), 3, "form %u", i);
  }
  cr_expect_eq(outcome_of(module_make((struct form){.version = 5}, WORD_3)), -UNWIND_BAD_RULE);
}

enum packing {
  PACKED_GNU,
  PACKED_ZLIB,
  PACKED_ZSTD,
  PACKING_COUNT
};

static struct tiny_module compressed_module(enum packing packing, int size_error) {
  struct tiny_module module = module_make(
      (struct form){.is_debug_frame = true, .version = 1, .filler_count = 20000}, WORD_3);
  AUTO_BUFFER struct buffer plain = module.rules;
  uint64_t stated = plain.size + (uint64_t)size_error;
  module.rules = (struct buffer){0};
  if (packing != PACKED_GNU) {
    module.section_flags = SHF_COMPRESSED;
    buffer_append(&module.rules, &(Elf64_Chdr){packing, 0, stated}, sizeof(Elf64_Chdr));
  } else {
    module.section_name = ".zdebug_frame";
    buffer_append_text(&module.rules, "ZLIB");
    put(&module.rules, __builtin_bswap64(stated), 8);
  }
  if (packing == PACKED_ZSTD) { // in two frames, as lld writes it
    for (size_t at = 0, half = (plain.size + 1) / 2; at < plain.size; at += half)
      module.rules.size += ZSTD_compress(buffer_reserve(&module.rules, half), half, plain.data + at,
                                         MIN(half, plain.size - at), 1);
    return module;
  }
  uLongf size = plain.size;
  cr_assert_eq(compress(buffer_reserve(&module.rules, size), &size, plain.data, plain.size), Z_OK);
  module.rules.size += size;
  return module;
}

Test(rules, a_large_compressed_section_is_indexed_in_slices_and_once) {
  for (enum packing packing = 0; packing < PACKING_COUNT; packing++) {
    struct tiny_module module = compressed_module(packing, 0);
    tiny_module_open(&module);
    struct tiny_walk walk = walk_at(&module, 4);
    cr_expect_eq(outcome(walk), 3);
    cr_expect_geq(walk.slices, 2 * (20000 * 24 / LIMIT_UNWIND_INDEX_SLICE_BYTES));
    cr_expect_eq(walk_at(&module, FUNCTION_BYTES - 1).slices, 0);
    tiny_module_close(&module);
  }
}

Test(rules, a_compressed_section_that_lies_about_its_size_is_bad) {
  const int errors[] = {-1, 1, LIMIT_UNWIND_INFLATED_BYTES};
  for (size_t i = 0; i < 2 * ARRAY_SIZE(errors); i++)
    cr_expect_eq(outcome_of(compressed_module(i % 2 ? PACKED_ZLIB : PACKED_ZSTD, errors[i / 2])),
                 -UNWIND_BAD_RULE);
}

Test(rules, every_instruction) {
  cr_expect_eq(run(BYTES("")), 0);
  cr_expect_eq(run(BYTES("\x44\x0e\x10\x41\x0e\x18")), 1, "advance_loc");
  cr_expect_eq(run(BYTES("\x02\x01\x03\x01\0\x04\x02\0\0\0\x0e\x10\x41\x0e\x18")), 1,
               "long advances");
  cr_expect_eq(run(BYTES("\x0c\x03\x10")), 4, "def_cfa");
  cr_expect_eq(run(BYTES("\x12\x0c\x7e")), 13, "def_cfa_sf");
  cr_expect_eq(run(BYTES("\x0d\x0a")), 10, "def_cfa_register");
  cr_expect_eq(run(BYTES("\x13\x7b")), 4, "def_cfa_offset_sf");
  cr_expect_eq(run(BYTES("\x0e\x20\x05" RETURN "\x02")), 2, "offset_extended");
  cr_expect_eq(run(BYTES("\x11" RETURN "\x7e")), 3, "offset_extended_sf");
  cr_expect_eq(run(BYTES("\x2f" RETURN "\x04")), 5, "negative_offset_extended");
  cr_expect_eq(run(BYTES("\x0e\x20" OFFSET_RETURN "\x03" RESTORE_RETURN)), 3, "restore");
  cr_expect_eq(run(BYTES("\x0e\x20" OFFSET_RETURN "\x03\x06" RETURN "\x2e\x08")), 3,
               "restore_extended, args_size");
  cr_expect_eq(run(BYTES("\x0e\x10\x0a\x0e\x18\x0a\x0e\x20\x0b")), 2, "remember_state");
  cr_expect_eq(run(BYTES("\x10" RETURN "\x02\x23\x20")), 5, "expression");
  cr_expect_eq(run(BYTES("\x16" RETURN "\x03" BREG_SP "\x30\x06")), 6, "val_expression");
  cr_expect_eq(run(BYTES("\x0e\x20\x05\x41\x02\x14\x03\x01\x15\x0c\x7f\x08\x06")), 3, "others");
  struct form absolute = usual;
  absolute.encoding = POINTER_U16;
  cr_expect_eq(outcome_of(module_make(absolute, BYTES("\x01\x04\x11\x0e\x10\x01\x05\x11\x0e\x18"))),
               1, "set_loc");
}

#ifdef __aarch64__
Test(rules, a_signed_return_address_is_stripped) {
  register uint64_t address __asm__("x17") = TINY_BIAS + ROOT + 4;
  __asm__("hint #8" : "+r"(address)); // pacia1716, which a CPU without the feature ignores
  uint64_t word = address;
  struct tiny_module module = module_make(usual, BYTES("\x2d")); // negate_ra_state
  tiny_module_open(&module);
  cr_expect_eq(outcome(tiny_module_walk(&module, unwinder, FUNCTION + 4, &word, 1)), 3);
  tiny_module_close(&module);
}
#endif

// The expression must leave the number of the word that holds the return address.
static int evaluate(struct bytes expression) {
  const struct bytes tail = BYTES("\x38\x1e" BREG_SP "\x08\x22");
  AUTO_BUFFER struct buffer program = {0};
  put(&program, 0x0f | (expression.size + tail.size) << 8, 2);
  buffer_append(&program, expression.data, expression.size);
  buffer_append(&program, tail.data, tail.size);
  return run((struct bytes){(const char *)program.data, program.size});
}

Test(rules, every_expression_operation) {
  cr_expect_eq(evaluate(BYTES("\x08\x09\x09\xfe\x22")), 7, "const1, plus");
  cr_expect_eq(evaluate(BYTES("\x0a\x09\0\x0d\xfd\xff\xff\xff\x1c")), 12,
               "const2u, const4s, minus");
  cr_expect_eq(evaluate(BYTES("\x10\x14\x11\x7c\x1b\x19")), 5, "div, abs");
  cr_expect_eq(evaluate(BYTES("\x47\x35\x1d\x20\x1f")), 4, "mod, not, neg");
  cr_expect_eq(evaluate(BYTES("\x3c\x3a\x1a\x31\x21\x33\x27")), 10, "and, or, xor");
  cr_expect_eq(evaluate(BYTES("\x33\x33\x24\x31\x25")), 12, "shl, shr");
  cr_expect_eq(evaluate(BYTES("\x09\xf0\x32\x26\x1f")), 4, "shra");
  cr_expect_eq(evaluate(BYTES("\x31\x32\x33\x17\x13")), 1, "rot, drop");
  cr_expect_eq(evaluate(BYTES("\x31\x35\x16\x1c\x12\x22")), 8, "swap, dup");
  cr_expect_eq(evaluate(BYTES("\x36\x32\x14\x15\x01\x1c\x96")), 4, "over, pick, nop");
  cr_expect_eq(evaluate(BYTES("\x09\xff\x31\x2d\x31\x31\x2a\x22\x31\x31\x2c\x22\x31\x31\x2b\x22"
                              "\x31\x31\x29\x22\x31\x31\x2e\x22")),
               4, "comparisons");
  cr_expect_eq(evaluate(BYTES("\x39\x31\x1c\x12\x33\x2b\x28\xf8\xff\x2f\x01\0\x30")), 3,
               "bra, skip");
  cr_expect_eq(evaluate(BYTES("\x92" SP "\x10\x94\x01")), 3, "bregx, deref_size");
  cr_expect_eq(evaluate(BYTES(BREG_PC "\0\x3f\x1a")), 4, "the pc, as PLTs use it");
}

Test(rules, malformed_programs_are_bad) {
  const struct bytes programs[] = {
      BYTES("\x0b"),                         // nothing remembered
      BYTES("\x0e"),                         // no operand
      BYTES("\x1d\x01"),                     // no such instruction
      BYTES("\x0e\xff\xff\xff\xff\x7f"),     // a frame of 32 GiB
      BYTES("\x0f\x7f\x30"),                 // an expression longer than its entry
      BYTES("\x0f\x03\x2f\xfd\xff"),         // an endless loop
      BYTES("\x0f\x03\x2f\x00\x80"),         // a jump out of the expression
      BYTES("\x0f\x05\x30\x12\x2f\xfc\xff"), // ever more values
      BYTES("\x0f\x01\x22"),                 // too few
      BYTES("\x0f\x03\x31\x30\x1b"),         // division by zero
      BYTES("\x0a\x0a\x0a\x0a\x0a\x0a\x0a\x0a\x0a\x0a\x0a\x0a\x0a\x0a\x0a\x0a\x0a"),
  };
  for (size_t i = 0; i < ARRAY_SIZE(programs); i++)
    cr_expect_eq(run(programs[i]), -UNWIND_BAD_RULE, "program %zu", i);
}

Test(rules, each_way_of_ending_has_its_verdict) {
  cr_expect_eq(run(BYTES("\x0e\xc0\x02")), STACK_WORDS - 1);
  cr_expect_eq(run(BYTES("\x0e\xc8\x02")), -UNWIND_STACK_CUT);
  cr_expect_eq(run(BYTES("\x09" RETURN "\x03")), -UNWIND_NO_MAPPING);
  cr_expect_eq(run(BYTES("\x0c\x40\x08")), -UNWIND_NO_RULE);
  // The return address is always the one that leads back here.
  cr_expect_eq(run(BYTES("\x16" RETURN "\x05\x0c\x05\x11\x50\0")), -UNWIND_TOO_DEEP);
}

// The frame pointer leads to a plausible frame, but its return address follows no call.
Test(rules, a_frame_pointer_alone_is_not_believed) {
  struct tiny_module module = module_make(usual, WORD_3);
  tiny_module_open(&module);
  struct tiny_walk walk = walk_at(&module, FUNCTION_BYTES);
  cr_expect(walk.end == UNWIND_NO_RULE && walk.count == 1);
  tiny_module_close(&module);
}

Test(rules, a_new_table_never_inherits_cached_rules) {
  for (int i = 0; i < 20; i++)
    cr_assert_eq(run(i % 2 ? WORD_3 : BYTES("\x0c\x03\x10")), i % 2 ? 3 : 4);
}

Test(rules, a_file_that_shrinks_while_open_spoils_only_itself) {
  for (off_t size = TINY_HEADER; size < TINY_RULES + 60; size += size < TINY_RULES ? 512 : 1) {
    struct tiny_module module = module_make(usual, WORD_3);
    tiny_module_open(&module);
    cr_assert_eq(ftruncate(module.fd, size), 0);
    cr_expect_eq(outcome(walk_at(&module, 4)), -UNWIND_BAD_RULE, "size %ld", size);
    tiny_module_close(&module);
    cr_expect_eq(run(WORD_3), 3);
  }
}

// A Go table of the same two functions. The first claims 24 bytes after 4 instructions.
static struct tiny_module go_module(uint32_t magic, uint8_t flags) {
  struct tiny_module module = {.section_name = ".gopclntab"};
  size_t words = magic == 0xfffffff0 ? 10 : 11;
  uint64_t header[] = {magic | UINT64_C(0x0801) << 48, 2, 0, TINY_CODE, 72, 72, 72, 72, 88};
  buffer_append(&module.rules, header, sizeof header);
  buffer_append(&module.rules, "\0\x02\x04\x30\x7c\0\x02\x7f\0\0\0\0\0\0\0", 16);
  uint32_t table[] = {FUNCTION - TINY_CODE, 20, ROOT - TINY_CODE, (uint32_t)(20 + words * 4),
                      ROOT + FUNCTION_BYTES - TINY_CODE};
  buffer_append(&module.rules, table, sizeof table);
  for (int is_root = 0; is_root < 2; is_root++) {
    uint32_t record[11] = {[4] = is_root ? 6 : 1};
    record[words - 1] = (is_root ? 1U : flags) << 8;
    buffer_append(&module.rules, record, words * 4);
  }
  return module;
}

Test(rules, both_layouts_of_the_go_table) {
  for (uint32_t magic = 0xfffffff0; magic <= 0xfffffff1; magic++) {
    cr_expect_eq(outcome_of(go_module(magic, 0)), ARCH_HAS_LINK_REGISTER ? 0 : 3);
    cr_expect_eq(outcome_of(go_module(magic, 2)), -UNWIND_STACK_CUT, "a function that moves sp");
  }
}

// Has each block only when it is asked for again, and never in the same walk.
struct slow_source {
  struct elf_source source;
  struct elf_source *real;
  uint8_t ages[1024];
  size_t waits;
};

static ssize_t slow_read(struct elf_source *source, void *out, size_t size, uint64_t offset) {
  struct slow_source *slow = (struct slow_source *)source;
  uint8_t *age = &slow->ages[offset / KIB % sizeof slow->ages];
  *age = MAX(*age, 1);
  return *age == 1 ? -EAGAIN : slow->real->read(slow->real, out, size, offset);
}

static void slow_deliver(struct slow_source *slow) {
  cr_assert_lt(slow->waits++, 2000);
  for (size_t i = 0; i < sizeof slow->ages; i++)
    slow->ages[i] = slow->ages[i] ? 2 : 0;
}

Test(rules, a_read_that_would_wait_spoils_no_later_answer) {
  struct tiny_module modules[] = {
      module_make(usual, WORD_3),
      module_make((struct form){.version = 1, .filler_count = 200}, WORD_3),
      compressed_module(PACKED_GNU, 0), compressed_module(PACKED_ZSTD, 0),
      go_module(0xfffffff1, 0)};
  for (struct tiny_module *module = modules; module < modules + ARRAY_SIZE(modules); module++) {
    tiny_module_open(module);
    int wanted = outcome(walk_at(module, 4));
    struct slow_source slow = {{slow_read, file_serial_next()}, module->file->source};
    AUTO_ELF_FILE struct elf_file *file = NULL;
    while (elf_file_open_source(&slow.source, &file) == -EAGAIN)
      slow_deliver(&slow);
    unwind_table_free(module->region.table);
    module->region.table = unwind_table_new(file, NULL);
    slow.waits = 0;
    struct tiny_walk walk;
    while ((walk = walk_at(module, 4)).end == UNWIND_WAIT) {
      cr_assert(walk.count && walk.frames[0].address == FUNCTION + 4);
      slow_deliver(&slow);
    }
    cr_expect(wanted >= 0 && outcome(walk) == wanted && slow.waits, "module %zd", module - modules);
    tiny_module_close(module);
  }
}
