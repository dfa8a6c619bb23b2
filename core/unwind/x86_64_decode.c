#include "unwind/instruction.h"

enum {
  INSTRUCTION_MAX_BYTES = 15,
  REX_B = 1,
  REX_X = 2,
  REX_R = 4,
  REX_W = 8,
  MAP_0F = 0x100,
  MAP_0F38 = 0x200,
  MAP_0F3A = 0x300,
};

// Each opcode has a letter for the operands that follow it, sixteen to a line:
//   .  none       m  ModRM             b  8-bit immediate    z  16 or 32 bits    w  16 bits
//   !  invalid    B  ModRM and 8 bits  Z  ModRM and 16 or 32 bits               d  32 bits
//   v  16, 32 or 64 bits               a  an address         e  24 bits
static const char plain_operands[] = "mmmmbz!!mmmmbz!!"
                                     "mmmmbz!!mmmmbz!!"
                                     "mmmmbz!!mmmmbz!!"
                                     "mmmmbz!!mmmmbz!!"
                                     "!!!!!!!!!!!!!!!!"
                                     "................"
                                     "!!!m!!!!zZbB...."
                                     "bbbbbbbbbbbbbbbb"
                                     "BZ!Bmmmmmmmmmmmm"
                                     "..........!....."
                                     "aaaa....bz......"
                                     "bbbbbbbbvvvvvvvv"
                                     "BBw.!!BZe.w..b!."
                                     "mmmm!!!.mmmmmmmm"
                                     "bbbbbbbbdd!b...."
                                     "!.!!..mm......mm";
static const char escaped_operands[] = "mmmm!.....!.!m.B"
                                       "mmmmmmmmmmmmmmmm"
                                       "mmmm!!!!mmmmmmmm"
                                       "......!.!!!!!!!!"
                                       "mmmmmmmmmmmmmmmm"
                                       "mmmmmmmmmmmmmmmm"
                                       "mmmmmmmmmmmmmmmm"
                                       "BBBBmmm.mm!!mmmm"
                                       "dddddddddddddddd"
                                       "mmmmmmmmmmmmmmmm"
                                       "...mBm!!...mBmmm"
                                       "mmmmmmmmmmBmmmmm"
                                       "mmBmBBBm........"
                                       "mmmmmmmmmmmmmmmm"
                                       "mmmmmmmmmmmmmmmm"
                                       "mmmmmmmmmmmmmmmm";

// An instruction's fields. Registers have the numbers of the encoding.
struct fields {
  unsigned opcode; // with its MAP_
  uint8_t rex, repeat_prefix;
  bool is_16_bit, has_32_bit_address, has_segment, is_vector;
  uint8_t vector_register;
  uint8_t reg, extension;
  uint8_t rm;   // NO_REGISTER if the operand is in memory
  uint8_t base; // set if the address is no more than a register plus the displacement
  bool is_pc_relative;
  int32_t displacement, immediate;
};

static uint8_t dwarf_number(uint8_t number) {
  static const uint8_t first_eight[] = {0, 2, 1, 3, 7, 6, 4, 5};
  return number < 8 ? first_eight[number] : number;
}

static int32_t read_signed(struct cursor *bytes, size_t size) {
  if (size == 1)
    return (cursor_u8(bytes) ^ 0x80) - 0x80;
  return (int32_t)cursor_uint(bytes, size);
}

// VEX and EVEX, which hold REX's bits, mostly inverted.
static void read_vector_prefix(struct cursor *bytes, uint8_t first, struct fields *fields) {
  unsigned head = cursor_u8(bytes), tail = first == 0xc5 ? head & 0x7f : cursor_u8(bytes);
  unsigned map = first == 0xc5 ? 1 : head & 7;
  fields->rex = (uint8_t)(((~head >> 5) & (first == 0xc5 ? REX_R : 7)) | (tail >> 7 ? REX_W : 0));
  fields->vector_register = (~tail >> 3) & 15;
  fields->repeat_prefix = (tail & 3) == 2 ? 0xf3 : 0;
  fields->is_vector = true;
  if (first == 0x62)
    cursor_u8(bytes);
  if (map == 0)
    cursor_fail(bytes);
  fields->opcode = map << 8 | cursor_u8(bytes);
}

static void read_opcode(struct cursor *bytes, struct fields *fields) {
  uint8_t byte = cursor_u8(bytes);
  for (;; byte = cursor_u8(bytes)) {
    if (byte == 0x66)
      fields->is_16_bit = true;
    else if (byte == 0x67)
      fields->has_32_bit_address = true;
    else if (byte == 0x64 || byte == 0x65)
      fields->has_segment = true;
    else if (byte == 0xf2 || byte == 0xf3)
      fields->repeat_prefix = byte;
    else if ((byte & 0xf0) != 0x40 && byte != 0xf0 && (byte & 0xe7) != 0x26)
      break;
    fields->rex = (byte & 0xf0) == 0x40 ? byte : 0;
  }
  fields->opcode = byte;
  if (byte == 0xc4 || byte == 0xc5 || byte == 0x62) {
    read_vector_prefix(bytes, byte, fields);
  } else if (byte == 0x0f) {
    byte = cursor_u8(bytes);
    fields->opcode = byte == 0x38   ? MAP_0F38 | cursor_u8(bytes)
                     : byte == 0x3a ? MAP_0F3A | cursor_u8(bytes)
                                    : MAP_0F | byte;
  }
  if (fields->rex & REX_W)
    fields->is_16_bit = false;
}

static void read_modrm(struct cursor *bytes, struct fields *fields) {
  uint8_t byte = cursor_u8(bytes), mode = byte >> 6, low = byte & 7;
  uint8_t high_bit = fields->rex & REX_B ? 8 : 0;
  fields->extension = (byte >> 3) & 7;
  fields->reg = fields->extension | (fields->rex & REX_R ? 8 : 0);
  if (mode == 3) {
    fields->rm = low | high_bit;
    return;
  }
  bool has_index = false;
  fields->is_pc_relative = mode == 0 && low == 5;
  if (low == 4) {
    uint8_t scaled = cursor_u8(bytes);
    has_index = ((scaled >> 3) & 7) != 4 || (fields->rex & REX_X);
    low = scaled & 7;
  }
  bool has_base = mode != 0 || low != 5;
  if (mode != 0 || !has_base)
    fields->displacement = read_signed(bytes, mode == 1 ? 1 : 4);
  if (has_base && !has_index && !fields->has_segment && !fields->has_32_bit_address)
    fields->base = low | high_bit;
}

static void read_operands(struct cursor *bytes, struct fields *fields) {
  unsigned map = fields->opcode & ~0xffU, opcode = fields->opcode & 0xff;
  int letter = map == 0          ? plain_operands[opcode]
               : map == MAP_0F   ? escaped_operands[opcode]
               : map == MAP_0F3A ? 'B'
                                 : 'm';
  if (map == MAP_0F && fields->is_vector && letter == '!')
    letter = 'm';
  if (letter == 'm' || letter == 'B' || letter == 'Z')
    read_modrm(bytes, fields);
  if ((fields->opcode == 0xf6 || fields->opcode == 0xf7) && fields->extension < 2)
    letter = fields->opcode == 0xf6 ? 'B' : 'Z';
  size_t usual = fields->is_16_bit ? 2 : 4, size = 0;
  if (letter == '!')
    cursor_fail(bytes);
  else if (letter == 'b' || letter == 'B')
    size = 1;
  else if (letter == 'z' || letter == 'Z')
    size = usual;
  else if (letter == 'v')
    size = fields->rex & REX_W ? 8 : usual;
  else if (letter == 'a')
    size = fields->has_32_bit_address ? 4 : 8;
  else if (letter == 'w' || letter == 'e' || letter == 'd')
    size = letter == 'w' ? 2 : letter == 'e' ? 3 : 4;
  if (size)
    fields->immediate = read_signed(bytes, size);
}

static unsigned bit(uint8_t number) {
  return number == NO_REGISTER ? 0 : 1U << dwarf_number(number);
}

// Without REX, byte registers 4 to 7 are the second bytes of registers 0 to 3.
static unsigned byte_bit(const struct fields *fields, uint8_t number) {
  return bit(!fields->rex && number < 8 ? number & 3 : number);
}

static uint8_t opcode_register(const struct fields *fields) {
  return (uint8_t)((fields->opcode & 7) | (fields->rex & REX_B ? 8 : 0));
}

// The general registers that an instruction names and writes. Those written implicitly are left
// out: calls preserve none of them but rbx, which is saved before cpuid is run.
static unsigned written_registers(const struct fields *fields) {
  unsigned opcode = fields->opcode, reg = bit(fields->reg), rm = bit(fields->rm);
  unsigned sized_reg = opcode & 1 ? reg : byte_bit(fields, fields->reg);
  unsigned sized_rm = opcode & 1 ? rm : byte_bit(fields, fields->rm);
  switch (opcode) {
  case 0x00 ... 0x37:
    return opcode & 4 ? 0 : opcode & 2 ? sized_reg : sized_rm;
  case 0x80 ... 0x83:
    return fields->extension == 7 ? 0 : sized_rm;
  case 0x86 ... 0x87:
  case MAP_0F + 0xc0 ... MAP_0F + 0xc1:
    return sized_reg | sized_rm;
  case 0x88 ... 0x89:
  case 0xc0 ... 0xc1:
  case 0xc6 ... 0xc7:
  case 0xd0 ... 0xd3:
  case MAP_0F + 0xb0 ... MAP_0F + 0xb1:
    return sized_rm;
  case 0x8a ... 0x8b:
    return sized_reg;
  case 0x90 ... 0x97:
  case 0xb8 ... 0xbf:
  case MAP_0F + 0xc8 ... MAP_0F + 0xcf:
    return bit(opcode_register(fields));
  case 0xb0 ... 0xb7:
    return byte_bit(fields, opcode_register(fields));
  case 0xc8: // enter
    return 1U << ARCH_SP | 1U << ARCH_FP;
  case 0xf6 ... 0xf7:
    return fields->extension == 2 || fields->extension == 3 ? sized_rm : 0;
  case 0xfe ... 0xff:
    return fields->extension < 2 ? sized_rm : 0;
  case MAP_0F + 0x40 ... MAP_0F + 0x4f:
    return fields->is_vector ? 0 : reg;
  case MAP_0F + 0x90 ... MAP_0F + 0x9f:
    return !fields->is_vector ? byte_bit(fields, fields->rm) : opcode == MAP_0F + 0x93 ? reg : 0;
  case MAP_0F + 0x7e:
    return fields->repeat_prefix ? 0 : rm;
  case MAP_0F + 0xa4 ... MAP_0F + 0xa5:
  case MAP_0F + 0xab ... MAP_0F + 0xad:
  case MAP_0F + 0xb3:
  case MAP_0F + 0xbb:
  case MAP_0F + 0xc7:
  case MAP_0F3A + 0x14 ... MAP_0F3A + 0x17:
    return rm;
  case MAP_0F + 0xba:
    return fields->extension == 4 ? 0 : rm;
  case MAP_0F38 + 0xf3:
    return bit(fields->vector_register);
  case MAP_0F38 + 0xf6:
    return reg | (fields->is_vector ? bit(fields->vector_register) : 0);
  case 0x63:
  case 0x69:
  case 0x6b:
  case 0x8d:
  case MAP_0F + 0x2c ... MAP_0F + 0x2d:
  case MAP_0F + 0x50:
  case MAP_0F + 0xaf:
  case MAP_0F + 0xb6 ... MAP_0F + 0xb8:
  case MAP_0F + 0xbc ... MAP_0F + 0xbf:
  case MAP_0F + 0xc5:
  case MAP_0F + 0xd7:
  case MAP_0F38 + 0xf0 ... MAP_0F38 + 0xf2:
  case MAP_0F38 + 0xf5:
  case MAP_0F38 + 0xf7:
  case MAP_0F3A + 0xf0:
    return reg;
  default:
    return 0;
  }
}

static struct instruction make(enum operation operation, uint8_t destination, uint8_t source,
                               int32_t offset) {
  return (struct instruction){.operation = operation,
                              .destination = dwarf_number(destination),
                              .source = dwarf_number(source),
                              .offset = offset};
}

static struct instruction make_control(enum operation operation, const struct fields *fields) {
  return make(operation, NO_REGISTER, NO_REGISTER, fields->immediate);
}

// The moves and additions of whole registers, by which frames are built and taken down.
static struct instruction classify_data(const struct fields *fields) {
  unsigned opcode = fields->opcode;
  bool is_whole = fields->rex & REX_W;
  bool has_rm = is_whole && fields->rm != NO_REGISTER;
  bool has_base = is_whole && fields->base != NO_REGISTER;
  if (opcode == 0x89 && has_rm)
    return make(OPERATION_MOVE, fields->rm, fields->reg, 0);
  if (opcode == 0x8b && has_rm)
    return make(OPERATION_MOVE, fields->reg, fields->rm, 0);
  if (opcode == 0x89 && has_base)
    return make(OPERATION_STORE, fields->base, fields->reg, fields->displacement);
  if ((opcode == 0x8b || opcode == 0x8d) && has_base)
    return make(opcode == 0x8b ? OPERATION_LOAD : OPERATION_MOVE, fields->reg, fields->base,
                fields->displacement);
  if ((opcode == 0x81 || opcode == 0x83) && has_rm && fields->immediate != INT32_MIN &&
      (fields->extension == 0 || fields->extension == 5))
    return make(OPERATION_MOVE, fields->rm, fields->rm,
                fields->extension == 0 ? fields->immediate : -fields->immediate);
  struct instruction other = make_control(OPERATION_OTHER, fields);
  other.written = (uint16_t)written_registers(fields);
  return other;
}

static struct instruction classify(const struct fields *fields) {
  switch (fields->opcode) {
  case 0x50 ... 0x57:
    return make(OPERATION_PUSH, NO_REGISTER, opcode_register(fields), 0);
  case 0x58 ... 0x5f:
    return make(OPERATION_POP, opcode_register(fields), NO_REGISTER, 0);
  case 0x68:
  case 0x6a:
  case 0x9c:
    return make_control(OPERATION_PUSH, fields);
  case 0x8f: // AMD's XOP prefix, unless the extension is 0
    return make(fields->extension ? OPERATION_INVALID : OPERATION_POP, fields->rm, 0, 0);
  case 0x9d:
    return make_control(OPERATION_POP, fields);
  case 0x70 ... 0x7f:
  case 0xe0 ... 0xe3:
  case MAP_0F + 0x80 ... MAP_0F + 0x8f:
    return make_control(OPERATION_BRANCH, fields);
  case 0xc2 ... 0xc3:
    return make_control(OPERATION_RETURN, fields);
  case 0xc9:
    return make_control(OPERATION_LEAVE, fields);
  case 0xca ... 0xcc:
  case 0xcf:
  case 0xf4:
  case MAP_0F + 0x0b:
  case MAP_0F + 0xb9:
    return make_control(OPERATION_TRAP, fields);
  case 0xe8:
    return make_control(OPERATION_CALL, fields);
  case 0xe9:
  case 0xeb:
    return make_control(OPERATION_JUMP, fields);
  case MAP_0F + 0x1f:
    return make_control(OPERATION_NOP, fields);
  case 0x90:
    return fields->rex & REX_B ? classify_data(fields) : make_control(OPERATION_NOP, fields);
  case 0xff:
    if (fields->extension == 2)
      return make_control(OPERATION_CALL_INDIRECT, fields);
    if (fields->extension == 4)
      return make_control(
          fields->is_pc_relative ? OPERATION_JUMP_IMPORTED : OPERATION_JUMP_INDIRECT, fields);
    if (fields->extension == 6)
      return make(OPERATION_PUSH, NO_REGISTER, fields->rm, 0);
    return fields->extension < 2 ? classify_data(fields) : make_control(OPERATION_TRAP, fields);
  default:
    return classify_data(fields);
  }
}

struct instruction arch_decode(struct cursor bytes) {
  bytes = cursor_slice(&bytes, MIN(cursor_left(&bytes), INSTRUCTION_MAX_BYTES));
  const uint8_t *start = bytes.at;
  struct fields fields = {.rm = NO_REGISTER, .base = NO_REGISTER};
  read_opcode(&bytes, &fields);
  read_operands(&bytes, &fields);
  if (bytes.failed)
    return (struct instruction){.operation = OPERATION_INVALID, .length = 1};
  struct instruction instruction = classify(&fields);
  instruction.length = (uint8_t)(bytes.at - start);
  instruction.has_rip_operand = fields.is_pc_relative;
  if (fields.is_pc_relative)
    instruction.offset = fields.displacement;
  return instruction;
}
