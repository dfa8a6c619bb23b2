#include "debug/registers.h"

#include <string.h>

enum {
  // In the FXSAVE area.
  STATUS_OFFSET = 2,
  TAG_OFFSET = 4,
  STACK_OFFSET = 32,
  XMM_OFFSET = 160,
  FEATURES_OFFSET = 464,
  // XSAVE components, which are also the numbers of their sets.
  SET_YMM_HIGH = 2,
  SET_MASKS = 5,
  SET_ZMM_HIGH = 6,
  SET_ZMM_UPPER_16 = 7,
  SET_KEYS = 9,

  DWARF_XMM0 = 17,
  NONE = REGISTER_NO_DWARF,
};

enum tag {
  TAG_VALID,
  TAG_ZERO,
  TAG_SPECIAL,
  TAG_EMPTY,
};

// FXSAVE keeps only whether each register is empty. The rest of its tag follows from its value.
static enum tag tag_of(const uint8_t *set, unsigned number) {
  if (!(set[TAG_OFFSET] >> number & 1))
    return TAG_EMPTY;
  unsigned top = set[STATUS_OFFSET + 1] >> 3 & 7;
  const uint8_t *value = set + STACK_OFFSET + 16 * ((number - top) % 8);
  uint64_t significand;
  memcpy(&significand, value, sizeof significand);
  unsigned exponent = (value[8] | value[9] << 8) & 0x7fff;
  if (!exponent && !significand)
    return TAG_ZERO;
  return exponent && exponent != 0x7fff && significand >> 63 ? TAG_VALID : TAG_SPECIAL;
}

static void tags_load(const uint8_t *set, uint8_t *value) {
  for (unsigned i = 0; i < 8; i++)
    value[i / 4] |= (uint8_t)(tag_of(set, i) << i % 4 * 2);
}

static void tags_store(uint8_t *set, const uint8_t *value) {
  set[TAG_OFFSET] = 0;
  for (unsigned i = 0; i < 8; i++)
    set[TAG_OFFSET] |= (uint8_t)(((value[i / 4] >> i % 4 * 2 & 3) != TAG_EMPTY) << i);
}

static const struct register_packing tags = {tags_load, tags_store};

// GENERAL's `slot` is the place in the kernel's user_regs_struct.
#define GENERAL(name, type, dwarf, size, slot)                                                     \
  { name, "core", type, 0, dwarf, size, size, 8 * (slot) }
#define CONTROL(name, stored_size, offset)                                                         \
  { name, "core", "int", 1, NONE, 4, stored_size, offset }

static const struct cpu_register general[] = {
    GENERAL("rax", "int64", 0, 8, 10),     GENERAL("rbx", "int64", 3, 8, 5),
    GENERAL("rcx", "int64", 2, 8, 11),     GENERAL("rdx", "int64", 1, 8, 12),
    GENERAL("rsi", "int64", 4, 8, 13),     GENERAL("rdi", "int64", 5, 8, 14),
    GENERAL("rbp", "data_ptr", 6, 8, 4),   GENERAL("rsp", "data_ptr", 7, 8, 19),
    GENERAL("r8", "int64", 8, 8, 9),       GENERAL("r9", "int64", 9, 8, 8),
    GENERAL("r10", "int64", 10, 8, 7),     GENERAL("r11", "int64", 11, 8, 6),
    GENERAL("r12", "int64", 12, 8, 3),     GENERAL("r13", "int64", 13, 8, 2),
    GENERAL("r14", "int64", 14, 8, 1),     GENERAL("r15", "int64", 15, 8, 0),
    GENERAL("rip", "code_ptr", 16, 8, 16), GENERAL("eflags", "eflags", NONE, 4, 18),
    GENERAL("cs", "int32", NONE, 4, 17),   GENERAL("ss", "int32", NONE, 4, 20),
    GENERAL("ds", "int32", NONE, 4, 23),   GENERAL("es", "int32", NONE, 4, 24),
    GENERAL("fs", "int32", NONE, 4, 25),   GENERAL("gs", "int32", NONE, 4, 26),
};

static const struct cpu_register control[] = {
    CONTROL("fctrl", 2, 0),
    CONTROL("fstat", 2, STATUS_OFFSET),
    {"ftag", "core", "int", 1, NONE, 4, .packing = &tags},
    CONTROL("fiseg", 4, 12),
    CONTROL("fioff", 4, 8),
    CONTROL("foseg", 4, 20),
    CONTROL("fooff", 4, 16),
    CONTROL("fop", 2, 6),
};

static const struct cpu_register last[] = {
    {"mxcsr", "sse", "mxcsr", 1, NONE, 4, 4, 24},
    {"orig_rax", "linux", "int", 0, NONE, 8, 8, 8 * 15},
    {"fs_base", "segments", "int", 0, NONE, 8, 8, 8 * 21},
    {"gs_base", "segments", "int", 0, NONE, 8, 8, 8 * 22},
};

// Every CPU has the first two.
static const struct register_family families[] = {
    {{"st", "core", "i387_ext", 1, NONE, 10, 10, STACK_OFFSET}, "", 0, 8, 16},
    {{"xmm", "sse", "vec128", 1, DWARF_XMM0, 16, 16, XMM_OFFSET}, "", 0, 16, 16},
    {{"ymm", "avx", "uint128", SET_YMM_HIGH, NONE, 16, 16, 0}, "h", 0, 16, 16},
    {{"xmm", "avx512", "vec128", SET_ZMM_UPPER_16, NONE, 16, 16, 0}, "", 16, 16, 64},
    {{"ymm", "avx512", "uint128", SET_ZMM_UPPER_16, NONE, 16, 16, 16}, "h", 16, 16, 64},
    {{"k", "avx512", "uint64", SET_MASKS, NONE, 8, 8, 0}, "", 0, 8, 8},
    {{"zmm", "avx512", "v2ui128", SET_ZMM_HIGH, NONE, 32, 32, 0}, "h", 0, 16, 32},
    {{"zmm", "avx512", "v2ui128", SET_ZMM_UPPER_16, NONE, 32, 32, 32}, "h", 16, 16, 64},
};

static void list_registers(struct register_file *file, const uint8_t *floating) {
  uint64_t sets;
  memcpy(&sets, floating + FEATURES_OFFSET, sizeof sets);
  register_file_add(file, general, ARRAY_SIZE(general));
  register_file_add_family(file, &families[0]);
  register_file_add(file, control, ARRAY_SIZE(control));
  register_file_add_family(file, &families[1]);
  register_file_add(file, last, ARRAY_SIZE(last));
  for (size_t i = 2; i < ARRAY_SIZE(families); i++)
    if (sets >> families[i].first.set & 1)
      register_file_add_family(file, &families[i]);
  if (sets >> SET_KEYS & 1)
    register_file_add(file, &(struct cpu_register){"pkru", "pkeys", "uint32", SET_KEYS, NONE, 4, 4},
                      1);
}

static void describe_core_types(struct buffer *xml) {
  register_describe_flags(xml, "eflags",
                          "CF,,PF,,AF,,ZF,SF,TF,IF,DF,OF,,,NT,,RF,VM,AC,VIF,VIP,ID,");
}

static void describe_vectors(struct buffer *xml) {
  static const struct {
    const char *name, *element;
    unsigned count;
  } views[] = {{"v4_float", "ieee_single", 4}, {"v2_double", "ieee_double", 2},
               {"v16_int8", "int8", 16},       {"v8_int16", "int16", 8},
               {"v4_int32", "int32", 4},       {"v2_int64", "int64", 2}};
  register_describe_flags(xml, "mxcsr", "IE,DE,ZE,OE,UE,PE,DAZ,IM,DM,ZM,OM,UM,PM,,,FZ,");
  buffer_append_text(xml, "<vector id='v2ui128' type='uint128' count='2'/>");
  for (size_t i = 0; i < ARRAY_SIZE(views); i++)
    buffer_printf(xml, "<vector id='%s' type='%s' count='%u'/>", views[i].name, views[i].element,
                  views[i].count);
  buffer_append_text(xml, "<union id='vec128'>");
  for (size_t i = 0; i < ARRAY_SIZE(views); i++)
    buffer_printf(xml, "<field name='%s' type='%s'/>", views[i].name, views[i].name);
  buffer_append_text(xml, "<field name='uint128' type='uint128'/></union>");
}

static const struct register_feature features[] = {
    {"core", describe_core_types},
    {"sse", describe_vectors},
    {"linux"},
    {"segments"},
    {"avx"},
    {"avx512", describe_vectors},
    {"pkeys"},
    {NULL},
};

const struct target_cpu target_x86_64 = {
    .name = "x86_64",
    .gdb_name = "i386:x86-64",
    .gdb_feature_prefix = "i386",
    .features = features,
    .fp = 6,
    .sp = 7,
    .pc = 16,
    .link = NONE,
    .telling_set = REGISTER_SET_FLOATING,
    .list_registers = list_registers,
    .thread_pointer = "fs_base",
};
