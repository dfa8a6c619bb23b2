#include "backends/probe/exits.h"

#include "elf/symbols.h"
#include "modules/locate.h"
#include "unwind/instruction.h"
#include <errno.h>

// Limit: functions that one can reach by jumps. Past it: as for too many return instructions.
#define LIMIT_PROBE_FUNCTION_PARTS 64U

enum {
  PROLOGUE_INSTRUCTIONS = 8,
  GROWTH_INSTRUCTIONS = 80, // Go saves and restores the arguments around its call of morestack
  GO_FLAG_ASSEMBLY = 4,
  X86_CALL = 0xe8,
  SCAN_BYTES = 256 * KIB,
  MARK_START = 1,
  MARK_TARGET = 2,
  MARK_LOOP = 4, // the target of a jump backwards
  MARK_REACHED = 8,
  MARK_OPERAND = 16, // an instruction reads it, or takes its address
};

// One function's bytes.
struct part {
  uint64_t start, end, offset;
  bool is_go;
  uint8_t go_flags;
  bool has_hidden_paths; // by a table of jumps, or to an exception's landing pad
  bool is_walked;        // those paths too
  uint8_t *bytes, *marks;
};

struct search {
  struct code_file *file;
  struct function_shape *shape;
  struct part parts[LIMIT_PROBE_FUNCTION_PARTS];
  size_t count;
  struct buffer unwalked; // addresses that control reaches
};

int code_file_open_sources(struct code_file *file, struct elf_source *source,
                           struct elf_source *debug) {
  int result = elf_file_open_source(source, &file->elf);
  if (result < 0)
    return result;
  if (debug)
    elf_file_open_source(debug, &file->debug_elf);
  file->reader.blocks = block_cache_new();
  return (file->table = unwind_table_new(file->elf, file->debug_elf)) ? 0 : -ENOMEM;
}

int code_file_open(struct code_file *file, const struct helper_fds *fds) {
  for (size_t i = 0; i < MIN(fds->count, ARRAY_SIZE(file->fds)); i++)
    file->sources[i] = fd_source_make(file->fds[i] = locate_reopen(fds->all[i]));
  return file->fds[0] <= 0
             ? -EBADF
             : code_file_open_sources(file, &file->sources[0].source,
                                      file->fds[1] > 0 ? &file->sources[1].source : NULL);
}

void code_file_close(struct code_file *file) {
  unwind_table_free(file->table);
  block_cache_free(file->reader.blocks);
  elf_file_free(file->elf);
  elf_file_free(file->debug_elf);
  for (size_t i = 0; i < ARRAY_SIZE(file->fds); i++)
    if (file->fds[i] > 0)
      close(file->fds[i]);
}

static bool take_symbol(void *context, const Elf64_Sym *symbol, const char *name UNUSED) {
  struct part *part = context;
  if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC ||
      part->start - symbol->st_value >= symbol->st_size)
    return true;
  *part = (struct part){symbol->st_value, symbol->st_value + symbol->st_size};
  return false;
}

static bool find_symbol(const struct elf_file *elf, uint32_t type, struct part *part) {
  struct elf_symbols symbols;
  uint64_t position = 0;
  int result = elf_symbols_open(elf, type, &symbols);
  if (result == 0)
    while ((result = elf_symbols_visit(&symbols, &position, take_symbol, part)) == -EINPROGRESS)
      continue;
  return result == 1;
}

static bool is_in_plt(const struct elf_file *elf, uint64_t address) {
  for (size_t i = 0; i < elf->section_count; i++)
    if (address - elf->sections[i].sh_addr < elf->sections[i].sh_size &&
        strstr(elf_file_section_name(elf, &elf->sections[i]), "plt"))
      return true;
  return false;
}

static bool find_bounds(struct code_file *file, uint64_t address, struct part *part) {
  *part = (struct part){address};
  if (!table_covers(file->table, address) || is_in_plt(file->elf, address))
    return false;
  if (table_find_fde_range(file->table, &file->reader, address, &part->start, &part->end))
    return true;
  struct go_function function;
  if (file->table->go.function_count &&
      go_table_function(&file->table->go, file->reader.blocks, address, &function) == 0) {
    *part = (struct part){function.start, function.end, .is_go = true, .go_flags = function.flags};
    return true;
  }
  return find_symbol(file->elf, SHT_SYMTAB, part) ||
         find_symbol(file->debug_elf, SHT_SYMTAB, part) || find_symbol(file->elf, SHT_DYNSYM, part);
}

static struct instruction decode(const struct part *part, uint64_t address) {
  return arch_decode(cursor_make(part->bytes + (address - part->start), part->end - address));
}

static bool holds(const struct part *part, uint64_t address) {
  return address >= part->start && address < part->end;
}

static bool is_direct_jump(struct instruction instruction) {
  return instruction.operation == OPERATION_JUMP || instruction.operation == OPERATION_BRANCH;
}

static uint64_t target_of(uint64_t address, struct instruction instruction) {
  return address + instruction.length + (uint64_t)instruction.offset;
}

// A probe inside an instruction, or in data, would change the program. So the whole function must
// decode, and each of its jumps must agree on where instructions start.
static bool part_is_sound(struct part *part) {
  for (uint64_t at = part->start; at < part->end;) {
    struct instruction instruction = decode(part, at);
    if (instruction.operation == OPERATION_INVALID && !ARCH_HAS_LINK_REGISTER)
      return false;
    part->marks[at - part->start] |= MARK_START;
    // glibc jumps over the prefix `lock` where there is one thread.
    if (!ARCH_HAS_LINK_REGISTER && part->bytes[at - part->start] == 0xf0)
      part->marks[at + 1 - part->start] |= MARK_START;
    if (is_direct_jump(instruction) && holds(part, target_of(at, instruction)))
      part->marks[target_of(at, instruction) - part->start] |=
          instruction.offset < 0 ? MARK_TARGET | MARK_LOOP : MARK_TARGET;
    if (instruction.has_rip_operand && holds(part, target_of(at, instruction)))
      part->marks[target_of(at, instruction) - part->start] |= MARK_OPERAND;
    at += MAX(instruction.length, (unsigned)ARCH_INSTRUCTION_ALIGNMENT);
  }
  for (size_t i = 0; i < part->end - part->start; i++)
    if (part->marks[i] & MARK_TARGET && !(part->marks[i] & MARK_START))
      return false;
  return true;
}

// Returns NULL, or why not.
static const char *part_add(struct search *search, uint64_t address) {
  struct part *part = &search->parts[search->count];
  struct elf_part place;
  if (search->count == ARRAY_SIZE(search->parts) || !find_bounds(search->file, address, part) ||
      !elf_file_part_at(search->file->elf, part->start, &place))
    return "the file does not say where it ends";
  size_t size = part->end - part->start;
  if (size > LIMIT_PROBE_FUNCTION_BYTES)
    return "it is too large";
  part->offset = place.bytes.offset;
  if (!(part->bytes = calloc(2, size + 1)))
    return "the agent ran out of memory";
  part->marks = part->bytes + size;
  if (file_range_read(&place.bytes, 0, part->bytes, size) < 0 || !part_is_sound(part) ||
      !(part->marks[address - part->start] & MARK_START)) {
    free(part->bytes);
    return "its code has data or unknown instructions in it, which a probe could damage";
  }
  search->count++;
  return NULL;
}

static void follow_jump(struct search *search, uint64_t target) {
  struct function_shape *shape = search->shape;
  for (struct part *part = search->parts; part < search->parts + search->count; part++)
    if (holds(part, target)) {
      part->marks[target - part->start] |= MARK_TARGET;
      return;
    }
  if (!part_add(search, target))
    return;
  shape->has_unknown_exits = true;
  if (shape->stub_count < SHAPE_STUBS && is_in_plt(search->file->elf, target))
    shape->stubs[shape->stub_count++] = target;
}

// Compilers jump through a table of a `switch` by adding to its address, or by indexing it. A wrong
// guess costs only a probe, or has calls counted as lost.
static bool is_switch(const struct part *part, uint64_t previous, uint64_t at) {
  const uint8_t *before = part->bytes + (previous - part->start);
  const uint8_t *jump = part->bytes + (at - part->start);
  if (ARCH_HAS_LINK_REGISTER)
    return before[3] == 0x8b;
  return jump[0] == 0x3e || (jump[0] == 0xff && jump[1] == 0x24 && (jump[2] & 0xc7) == 0xc5) ||
         ((before[0] & 0xf8) == 0x48 && before[1] == 0x01);
}

static void part_search(struct search *search, const struct part *part) {
  struct function_shape *shape = search->shape;
  for (uint64_t at = part->start, previous = at; at < part->end;) {
    struct instruction instruction = decode(part, at);
    if (is_direct_jump(instruction) && !holds(part, target_of(at, instruction))) {
      follow_jump(search, target_of(at, instruction));
    } else if (instruction.operation == OPERATION_CALL && shape->call_count < SHAPE_CALLS) {
      shape->calls[shape->call_count++] = target_of(at, instruction);
    } else if (instruction.operation == OPERATION_JUMP_IMPORTED ||
               (instruction.operation == OPERATION_JUMP_INDIRECT &&
                !is_switch(part, previous, at))) {
      shape->has_unknown_exits = true;
    }
    previous = at;
    at += MAX(instruction.length, (unsigned)ARCH_INSTRUCTION_ALIGNMENT);
  }
}

static void exit_add(struct search *search, const struct part *part, uint64_t at) {
  struct function_shape *shape = search->shape;
  if (shape->exit_count == LIMIT_PROBE_EXITS)
    shape->has_unknown_exits = true;
  else
    shape->exits[shape->exit_count++] =
        (struct function_exit){part->offset + (at - part->start), part != search->parts};
}

static void walk_path(struct search *search, struct part *part, uint64_t at) {
  while (holds(part, at) &&
         (part->marks[at - part->start] & (MARK_START | MARK_REACHED)) == MARK_START) {
    struct instruction instruction = decode(part, at);
    part->marks[at - part->start] |= MARK_REACHED;
    if (instruction.operation == OPERATION_RETURN)
      exit_add(search, part, at);
    if (is_direct_jump(instruction))
      buffer_append(&search->unwalked, &(uint64_t){target_of(at, instruction)}, sizeof at);
    part->has_hidden_paths |= instruction_is_call(instruction) ||
                              instruction.operation == OPERATION_JUMP_INDIRECT ||
                              instruction.operation == OPERATION_TRAP;
    at += MAX(instruction.length, (unsigned)ARCH_INSTRUCTION_ALIGNMENT);
    // Data can follow a call that never returns.
    if (instruction.operation >= OPERATION_JUMP ||
        (instruction_is_call(instruction) && holds(part, at) &&
         part->marks[at - part->start] & MARK_OPERAND))
      break;
  }
}

static void walk(struct search *search, uint64_t at) {
  for (;;) {
    struct part *part = search->parts;
    while (part < search->parts + search->count && !holds(part, at))
      part++;
    if (part < search->parts + search->count)
      walk_path(search, part, at);
    if (!search->unwalked.size)
      return;
    search->unwalked.size -= sizeof at;
    memcpy(&at, search->unwalked.data + search->unwalked.size, sizeof at);
  }
}

static bool may_hold_data(const struct part *part) {
  for (size_t i = 0; i < part->end - part->start; i++)
    if ((part->marks[i] & (MARK_OPERAND | MARK_REACHED)) == MARK_OPERAND)
      return true;
  return false;
}

// Data can decode as well as code does, so a return instruction counts only if control reaches it.
// Where paths are hidden, the rest is taken for code unless an operand points into it.
static void find_exits(struct search *search, uint64_t address) {
  walk(search, address);
  for (size_t i = 0; i < search->count;) {
    struct part *part = &search->parts[i++];
    if (!part->has_hidden_paths || part->is_walked)
      continue;
    part->is_walked = true;
    i = 0;
    if (may_hold_data(part))
      search->shape->has_unknown_exits = true;
    else
      for (uint64_t at = part->start; at < part->end; at++)
        if ((part->marks[at - part->start] & (MARK_START | MARK_REACHED)) == MARK_START)
          walk(search, at);
  }
  search->shape->has_unknown_exits |= search->unwalked.failed;
  buffer_free(&search->unwalked);
}

// Whether the kernel can be trusted to run it elsewhere. Some take vector instructions for
// branches, and on AArch64 a step between an exclusive load and its store would make the store fail
// for ever.
static bool is_steppable(const uint8_t *bytes, struct instruction instruction) {
  if (instruction.operation == OPERATION_INVALID || instruction.operation == OPERATION_TRAP)
    return false;
  if (ARCH_HAS_LINK_REGISTER)
    return (bytes[3] & 0x3f) != 0x08 && (bytes[3] != 0xd5 || bytes[2] == 0x03) && bytes[3] != 0xd4;
  bool is_system_call = bytes[0] == 0x0f && bytes[1] == 0x05;
  // Segment prefixes pad long no-ops.
  bool has_segment = (bytes[0] & 0xe7) == 0x26 || instruction.length > 9;
  return bytes[0] != 0xc4 && bytes[0] != 0xc5 && bytes[0] != 0x62 && bytes[0] != 0xf0 &&
         !is_system_call && !(has_segment && (bytes[0] == 0x66 || (bytes[0] & 0xe7) == 0x26));
}

static bool is_stack_growth(const struct part *part, uint64_t at) {
  bool has_call = false;
  for (size_t i = 0; i < GROWTH_INSTRUCTIONS && holds(part, at); i++) {
    struct instruction instruction = decode(part, at);
    if (instruction.operation >= OPERATION_BRANCH)
      return has_call && instruction.operation == OPERATION_JUMP &&
             target_of(at, instruction) == part->start;
    has_call |= instruction.operation == OPERATION_CALL;
    at += MAX(instruction.length, 1U);
  }
  return false;
}

// A Go function starts again once its stack has grown, so its calls are counted after that check.
static uint64_t skip_stack_check(const struct part *part) {
  uint64_t after = part->start, at = after;
  for (size_t i = 0; i < PROLOGUE_INSTRUCTIONS && holds(part, at); i++) {
    struct instruction instruction = decode(part, at);
    if (instruction.operation == OPERATION_BRANCH &&
        is_stack_growth(part, target_of(at, instruction)))
      after = at + instruction.length;
    else if (instruction.operation >= OPERATION_CALL ||
             instruction.operation == OPERATION_INVALID ||
             instruction.operation == OPERATION_PUSH ||
             instruction_written(instruction) & register_bit(ARCH_SP))
      break;
    at += instruction.length;
  }
  return after;
}

static bool is_emulated(struct instruction instruction) {
  return (instruction.operation == OPERATION_PUSH && instruction.source != NO_REGISTER) ||
         is_direct_jump(instruction) || instruction.operation == OPERATION_CALL;
}

// A system call, or one with the prefix of a repeated or locked instruction.
static bool may_take_long(const uint8_t *bytes, struct instruction instruction) {
  bool is_landing_pad = instruction.length == 4 && memcmp(bytes, "\xf3\x0f\x1e", 3) == 0;
  return !is_landing_pad && (bytes[0] == 0xf0 || bytes[0] == 0xf3 || bytes[0] == 0xcd ||
                             (bytes[0] == 0x0f && bytes[1] == 0x05));
}

// It stops before an instruction with one of `stop_marks`. With `keeps_frame`, no saved register
// changes on the way, nor the stack pointer.
static bool find_nearby(const struct part *part, uint64_t first, bool keeps_frame,
                        uint8_t stop_marks, struct nearby_site *site) {
  uint64_t at = first;
  int32_t frame_bytes = 0;
  *site = (struct nearby_site){0};
  for (size_t i = 0; i < PROLOGUE_INSTRUCTIONS && holds(part, at); i++) {
    const uint8_t *bytes = part->bytes + (at - part->start);
    struct instruction instruction = decode(part, at);
    if (at != first && part->marks[at - part->start] & stop_marks)
      break;
    if (is_steppable(bytes, instruction) && (!site->offset || is_emulated(instruction)))
      *site = (struct nearby_site){part->offset + (at - part->start), (uint8_t)(at - first),
                                   (uint16_t)frame_bytes};
    bool grows_frame = !keeps_frame && instruction.operation == OPERATION_MOVE &&
                       instruction.destination == ARCH_SP && instruction.source == ARCH_SP &&
                       instruction.offset < 0 && instruction.offset > frame_bytes - UINT16_MAX;
    uint64_t kept = register_bit(ARCH_SP) | (keeps_frame ? arch_preserved_registers : 0);
    if (instruction.operation == OPERATION_INVALID || instruction.operation == OPERATION_PUSH ||
        instruction.operation == OPERATION_POP || instruction.operation == OPERATION_LEAVE ||
        instruction.operation >= OPERATION_CALL || ARCH_HAS_LINK_REGISTER ||
        may_take_long(bytes, instruction) ||
        (instruction_written(instruction) & kept && !grows_frame))
      break;
    frame_bytes -= grows_frame ? instruction.offset : 0;
    at += instruction.length;
  }
  return site->offset;
}

static bool choose_entry(const struct part *part, struct function_shape *shape) {
  uint64_t first = part->is_go ? skip_stack_check(part) : part->start;
  shape->may_loop = holds(part, first) && part->marks[first - part->start] & MARK_TARGET;
  struct nearby_site site;
  bool is_found = find_nearby(part, first, true, MARK_TARGET, &site);
  shape->entry_offset = site.offset;
  return is_found && find_nearby(part, first, false, MARK_TARGET, &shape->quick_entry);
}

const char *function_shape_find(struct code_file *file, uint64_t address,
                                struct function_shape *shape) {
  struct search search = {file, shape};
  *shape = (struct function_shape){0};
  const char *problem = part_add(&search, address);
  struct part *first = search.parts;
  for (size_t i = 0; i < search.count; i++)
    part_search(&search, &search.parts[i]);
  find_exits(&search, address);
  // Assembly can have one set of unwind rules for several functions.
  struct part symbol = {address};
  if (!problem && first->start != address) {
    if ((find_symbol(file->elf, SHT_DYNSYM, &symbol) ||
         find_symbol(file->elf, SHT_SYMTAB, &symbol) ||
         find_symbol(file->debug_elf, SHT_SYMTAB, &symbol)) &&
        symbol.start == address)
      symbol = (struct part){address, first->end, first->offset + (address - first->start),
                             .bytes = first->bytes + (address - first->start),
                             .marks = first->marks + (address - first->start)};
    else
      problem = "no function starts at its address";
    first = &symbol;
  }
  shape->is_go = !problem && first->is_go;
  if (shape->is_go && first->go_flags & (GO_FLAG_ASSEMBLY | GO_FLAG_TOP_FRAME | GO_FLAG_WRITES_SP))
    problem = "it is Go assembly, which may change stacks or goroutines";
  if (!problem && !choose_entry(first, shape))
    problem = "the kernel cannot safely step its first instructions";
  for (size_t i = 0; i < search.count; i++)
    free(search.parts[i].bytes);
  return problem;
}

static bool find_resumption(struct code_file *file, uint64_t address, struct nearby_site *site) {
  struct search search = {file};
  if (part_add(&search, address))
    return false;
  const struct part *part = search.parts;
  bool follows_call = false;
  for (uint64_t at = part->start; at < address;) {
    struct instruction instruction = decode(part, at);
    follows_call = instruction_is_call(instruction);
    at += MAX(instruction.length, (unsigned)ARCH_INSTRUCTION_ALIGNMENT);
  }
  bool is_found = follows_call && find_nearby(part, address, false, MARK_LOOP, site) &&
                  (!site->frame_bytes || find_nearby(part, address, true, MARK_LOOP, site));
  free(part->bytes);
  return is_found;
}

bool code_file_find_resumption(struct code_file *file, uint64_t offset, struct nearby_site *site) {
  uint64_t bias;
  return elf_file_bias(file->elf, offset, 1, offset, &bias) &&
         find_resumption(file, offset - bias, site);
}

// Bytes that only look like the call are found out by decoding their function.
int code_file_find_callers(struct code_file *file, uint64_t address, struct nearby_site *sites,
                           size_t capacity) {
  AUTO_FREE uint8_t *bytes = malloc(SCAN_BYTES + ARCH_DIRECT_CALL_BYTES);
  size_t count = 0;
  for (size_t i = 0; i < file->elf->segment_count; i++) {
    const Elf64_Phdr *segment = &file->elf->segments[i];
    struct elf_part code = elf_segment_part(
        file->elf, segment->p_type == PT_LOAD && segment->p_flags & PF_X ? segment : NULL);
    for (uint64_t done = 0; done < code.bytes.size; done += SCAN_BYTES) {
      size_t size = MIN(code.bytes.size - done, (uint64_t)SCAN_BYTES + ARCH_DIRECT_CALL_BYTES - 1);
      if (ARCH_HAS_LINK_REGISTER || !bytes || file_range_read(&code.bytes, done, bytes, size) < 0)
        return -1;
      for (const uint8_t *at = bytes; (at = memchr(at, X86_CALL, (size_t)(bytes + size - at))) &&
                                      at + ARCH_DIRECT_CALL_BYTES <= bytes + size;
           at++) {
        int32_t distance;
        memcpy(&distance, at + 1, sizeof distance);
        uint64_t after = code.address + done + (uint64_t)(at - bytes) + ARCH_DIRECT_CALL_BYTES;
        if (after + (uint64_t)distance == address &&
            (count == capacity || !find_resumption(file, after, &sites[count++])))
          return -1;
      }
    }
  }
  return (int)count;
}
