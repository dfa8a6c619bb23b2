// Which Ruby a file is, and where a process keeps what the file does not export.
#include "base/text.h"
#include "runtimes/file.h"
#include "runtimes/ruby/ruby.h"

// Limit: a Ruby interpreter's variables, searched for its threads. Past it: it gets native frames.
#define LIMIT_RUBY_DATA_BYTES (4 * MIB)

enum {
  FRAMES_SEARCHED = 64,
  FRAME_INDEX_ENCODINGS = 0x3b031b01, // version 1, with a table of 32-bit offsets
};

// In the order of enum ruby_field.
static const struct {
  const char *version;
  uint16_t at[RB_SINGLETON_FLAG + 1];
} layouts[] = {
    {"3.1.", {31, 40, 64, 120, 0, 0, 0x1000}},     {"3.2.", {32, 48, 64, 112, 0, 0, 0x1000}},
    {"3.3.", {33, 48, 56, 112, 152, 128, 0x1000}}, {"3.4.", {34, 48, 56, 112, 152, 128, 0x2000}},
    {"4.0.", {40, 48, 56, 112, 152, 136, 0x2000}},
};

void ruby_recognize(const struct runtime_file *file, struct runtime_build *build) {
  const struct runtime_symbol *version = &build->symbols[RB_SYMBOL_VERSION];
  runtime_file_read(file, build->version, MIN(version->size, sizeof build->version - 1),
                    version->address);
  build->is_embedded = !strstr(file->name, "ruby");
  struct ruby_layout *layout = (void *)build->layout;
  const Elf64_Phdr *index = elf_file_segment(file->elf, PT_GNU_EH_FRAME);
  const Elf64_Shdr *data = elf_file_section(file->elf, ".data");
  const Elf64_Shdr *last = file->elf->sections;
  for (size_t i = 0; i < file->elf->section_count; i++)
    if (strcmp(elf_file_section_name(file->elf, &file->elf->sections[i]), ".bss") == 0)
      last = &file->elf->sections[i];
  if (!index || !data)
    return;
  *layout =
      (struct ruby_layout){(file->bias + data->sh_addr) & ~UINT64_C(7),
                           file->bias + last->sh_addr + last->sh_size, file->bias + index->p_vaddr};
  for (size_t i = 0; i < ARRAY_SIZE(layouts); i++) {
    if (text_starts_with(build->version, layouts[i].version)) {
      memcpy(build->plan.at, layouts[i].at, sizeof layouts[i].at);
      build->is_known = layout->data_end - layout->data_start <= LIMIT_RUBY_DATA_BYTES;
    }
  }
}

static bool is_machine(uint64_t address) {
  uint64_t thread = runtime_read_word(address + RB_VM_MAIN_THREAD);
  return thread && runtime_read_word(thread + RB_THREAD_VM) == address &&
         runtime_read_word(thread + RB_THREAD_RACTOR) ==
             runtime_read_word(address + RB_VM_MAIN_RACTOR) &&
         runtime_read_word(runtime_read_word(thread) + 8) == thread;
}

// The symbol of an operator is its character.
static bool is_names(const uint16_t *at, uint64_t address) {
  char name[4];
  return ruby_read_name(at, address, '+', name, sizeof name) && strcmp(name, "+") == 0;
}

// An instruction is the address of its code, inside the interpreter's loop. 0 if none has run yet.
static uint64_t find_instruction(const uint16_t *at, uint64_t machine) {
  uint64_t thread = runtime_read_word(machine + RB_VM_MAIN_THREAD);
  uint64_t context = runtime_read_word(thread + at[RB_THREAD_CONTEXT]);
  uint64_t frame = runtime_read_word(context + RB_CONTEXT_STACK) +
                   8 * runtime_read_word(context + RB_CONTEXT_STACK_WORDS);
  for (size_t i = 0; i < FRAMES_SEARCHED; i++) {
    frame -= at[RB_FRAME_BYTES];
    uint64_t body = runtime_read_word(runtime_read_word(frame + RB_FRAME_CODE) + RB_CODE_BODY);
    if (runtime_read_word(frame + RB_FRAME_PC) && runtime_read_uint(body + RB_BODY_WORDS, 4))
      return runtime_read_word(runtime_read_word(body + RB_BODY_INSTRUCTIONS));
  }
  return 0;
}

// The index of call-frame entries has the start of every function, even in a stripped file.
static bool find_loop(struct ruby_layout *layout, uint64_t inside) {
  uint64_t index = layout->frame_index;
  if (runtime_read_uint(index, 4) != FRAME_INDEX_ENCODINGS)
    return false;
  for (uint64_t low = 0, high = runtime_read_uint(index + 8, 4); low < high;) {
    uint64_t middle = low + (high - low) / 2;
    uint64_t start = index + (uint64_t)(int32_t)runtime_read_uint(index + 12 + 8 * middle, 4);
    if (start <= inside) {
      layout->loop_start = start;
      low = middle + 1;
    } else {
      layout->loop_end = start;
      high = middle;
    }
  }
  return layout->loop_start && layout->loop_end;
}

// Neither variable is exported, so each is known by what it points to.
bool ruby_attach(struct runtime_build *build) {
  struct ruby_layout *layout = (void *)build->layout;
  const uint16_t *at = build->plan.at;
  uint64_t root = 0;
  for (uint64_t address = layout->data_end & ~UINT64_C(7);
       address > layout->data_start && !(root && layout->names);) {
    runtime_memory_renew();
    uint64_t value = runtime_read_word(address -= 8);
    bool is_outside = value < build->code_start || value >= layout->data_end;
    if (value < 64 * KIB || value % 8 || value >> 56 || !is_outside)
      continue;
    if (!root && is_machine(value))
      root = address;
    else if (!layout->names && is_names(at, value))
      layout->names = address;
  }
  uint64_t instruction = root ? find_instruction(at, runtime_read_word(root)) : 0;
  build->plan.kind = RUNTIME_RUBY;
  build->plan.root = root;
  return layout->names && instruction >= build->code_start && instruction < build->code_end &&
         find_loop(layout, instruction);
}
