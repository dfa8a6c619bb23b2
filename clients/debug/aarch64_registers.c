#include "debug/registers.h"

#include <string.h>

enum {
  SET_THREAD_POINTER = 2,
  SET_SIGNATURE_MASKS = 3,

  DWARF_FP = 29,
  DWARF_LINK = 30,
  DWARF_SP = 31,
  DWARF_PC = 32,
  DWARF_V0 = 64,
  NONE = REGISTER_NO_DWARF,
};

static const struct register_family numbered = {{"x", "core", "int", 0, 0, 8, 8, 0}, "", 0, 31, 8};

static const struct cpu_register special[] = {
    {"sp", "core", "data_ptr", 0, DWARF_SP, 8, 8, 8 * 31},
    {"pc", "core", "code_ptr", 0, DWARF_PC, 8, 8, 8 * 32},
    {"cpsr", "core", "cpsr", 0, NONE, 4, 4, 8 * 33},
};

static const struct register_family vectors = {
    {"v", "fpu", "vector", 1, DWARF_V0, 16, 16, 0}, "", 0, 32, 16};

static const struct cpu_register control[] = {
    {"fpsr", "fpu", "fpsr", 1, NONE, 4, 4, 16 * 32},
    {"fpcr", "fpu", "int", 1, NONE, 4, 4, 16 * 32 + 4},
    {"tpidr", "tls", "data_ptr", SET_THREAD_POINTER, NONE, 8, 8, 0},
};

// The bits of a pointer that hold its signature. gdb needs them to read a signed return address.
static const struct cpu_register masks[] = {
    {"pauth_dmask", "pauth", "int", SET_SIGNATURE_MASKS, NONE, 8, 8, 0},
    {"pauth_cmask", "pauth", "int", SET_SIGNATURE_MASKS, NONE, 8, 8, 8},
};

static void list_registers(struct register_file *file, const uint8_t *signature_masks) {
  uint64_t mask;
  memcpy(&mask, signature_masks, sizeof mask);
  register_file_add_family(file, &numbered);
  register_file_add(file, special, ARRAY_SIZE(special));
  register_file_add_family(file, &vectors);
  register_file_add(file, control, ARRAY_SIZE(control));
  if (mask)
    register_file_add(file, masks, ARRAY_SIZE(masks));
}

static void describe_core_types(struct buffer *xml) {
  register_describe_flags(xml, "cpsr",
                          ",,,,,,F,I,A,D,,,SSBS,,,,,,,,IL,SS,PAN,UAO,DIT,TCO,,,V,C,Z,N,");
}

// gdb's users expect $v0.d.f[1] and the like: a width, then signed, unsigned or floating.
static void describe_vectors(struct buffer *xml) {
  static const struct {
    char name;
    unsigned bits;
    const char *floating;
  } widths[] = {{'d', 64, "ieee_double"},
                {'s', 32, "ieee_single"},
                {'h', 16, "ieee_half"},
                {'b', 8},
                {'q', 128}};
  register_describe_flags(xml, "fpsr", "IOC,DZC,OFC,UFC,IXC,,,IDC,,,,,,,,,,,,,,,,,,,,QC,V,C,Z,N,");
  for (size_t i = 0; i < ARRAY_SIZE(widths); i++) {
    char name = widths[i].name;
    unsigned bits = widths[i].bits, count = 128 / bits;
    if (widths[i].floating)
      buffer_printf(xml, "<vector id='%cf' type='%s' count='%u'/>", name, widths[i].floating,
                    count);
    buffer_printf(xml, "<vector id='%cu' type='uint%u' count='%u'/>", name, bits, count);
    buffer_printf(xml, "<vector id='%cs' type='int%u' count='%u'/>", name, bits, count);
    buffer_printf(xml, "<union id='lanes_%c'>", name);
    for (const char *kind = widths[i].floating ? "fus" : "us"; *kind; kind++)
      buffer_printf(xml, "<field name='%c' type='%c%c'/>", *kind, name, *kind);
    buffer_append_text(xml, "</union>");
  }
  buffer_append_text(xml, "<union id='vector'>");
  for (size_t i = 0; i < ARRAY_SIZE(widths); i++)
    buffer_printf(xml, "<field name='%c' type='lanes_%c'/>", widths[i].name, widths[i].name);
  buffer_append_text(xml, "</union>");
}

static const struct register_feature features[] = {
    {"core", describe_core_types}, {"fpu", describe_vectors}, {"tls"}, {"pauth"}, {NULL},
};

const struct target_cpu target_aarch64 = {
    .name = "aarch64",
    .gdb_name = "aarch64",
    .gdb_feature_prefix = "aarch64",
    .features = features,
    .fp = DWARF_FP,
    .sp = DWARF_SP,
    .pc = DWARF_PC,
    .link = DWARF_LINK,
    .telling_set = SET_SIGNATURE_MASKS,
    .list_registers = list_registers,
    .thread_pointer = "tpidr",
    .thread_header_bytes = 16,
};
