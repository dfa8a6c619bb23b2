#include "jit/objects.h"

#include "base/array.h"
#include <errno.h>
#include <gelf.h>
#include <string.h>

enum {
  PAGE_SEARCH_REFERENCES = 64
};

struct reader {
  struct objects *objects;
  Elf *elf;
  size_t *pieces; // for each section, its piece's index plus one
  size_t section_count;
  Elf_Data *symbols, *extended_indexes;
  size_t strings;
  bool has_constructors;
};

void objects_free(struct objects *objects) {
  for (size_t i = 0; i < objects->count; i++) {
    free(objects->pieces[i].bytes);
    free(objects->pieces[i].functions);
    free(objects->pieces[i].references);
  }
  free(objects->pieces);
  interner_free(&objects->names);
  *objects = (struct objects){0};
}

static struct piece *piece_of(const struct reader *reader, size_t section) {
  size_t number = section < reader->section_count ? reader->pieces[section] : 0;
  return number ? &reader->objects->pieces[number - 1] : NULL;
}

// Returns false if there is no such symbol. `*piece` is the one that defines it, or NULL.
static bool symbol_read(const struct reader *reader, size_t index, GElf_Sym *symbol,
                        struct piece **piece) {
  Elf32_Word extended = 0;
  *piece = NULL;
  if (index > INT32_MAX ||
      !gelf_getsymshndx(reader->symbols, reader->extended_indexes, (int)index, symbol, &extended))
    return false;
  *piece = piece_of(reader, symbol->st_shndx < SHN_LORESERVE ? symbol->st_shndx : extended);
  return true;
}

static int piece_add(struct reader *reader, Elf_Scn *section, const GElf_Shdr *header) {
  struct objects *objects = reader->objects;
  const Elf_Data *data = elf_rawdata(section, NULL);
  if (!data || !data->d_buf || !data->d_size)
    return 0;
  if (ARRAY_RESERVE(objects->pieces, objects->capacity, objects->count + 1) < 0)
    return -ENOMEM;
  uint8_t *bytes = calloc(2, data->d_size);
  if (!bytes)
    return -ENOMEM;
  memcpy(bytes, data->d_buf, data->d_size);
  objects->pieces[objects->count++] =
      (struct piece){bytes, bytes + data->d_size, data->d_size, MAX(header->sh_addralign, 1),
                     objects->object_count};
  reader->pieces[elf_ndxscn(section)] = objects->count;
  return 0;
}

static int sections_read(struct reader *reader) {
  GElf_Shdr header;
  for (Elf_Scn *section = NULL; (section = elf_nextscn(reader->elf, section));) {
    if (!gelf_getshdr(section, &header))
      return -EBADMSG;
    if (header.sh_type == SHT_SYMTAB) {
      reader->symbols = elf_getdata(section, NULL);
      reader->strings = header.sh_link;
    } else if (header.sh_type == SHT_SYMTAB_SHNDX) {
      reader->extended_indexes = elf_getdata(section, NULL);
    } else if (header.sh_type == SHT_INIT_ARRAY) {
      reader->has_constructors = true;
    } else if (header.sh_type == SHT_PROGBITS && (header.sh_flags & SHF_EXECINSTR) &&
               piece_add(reader, section, &header) < 0) {
      return -ENOMEM;
    }
  }
  return reader->symbols ? 0 : -EBADMSG;
}

static int function_add(struct piece *piece, struct piece_function function) {
  if (ARRAY_RESERVE(piece->functions, piece->function_capacity, piece->function_count + 1) < 0)
    return -ENOMEM;
  piece->functions[piece->function_count++] = function;
  return 0;
}

static int functions_read(struct reader *reader) {
  GElf_Sym symbol;
  struct piece *piece;
  for (size_t i = 0; symbol_read(reader, i, &symbol, &piece); i++) {
    const char *name = elf_strptr(reader->elf, reader->strings, symbol.st_name);
    // One with a place but no size is the assembler's label for a variable.
    if (name && GELF_ST_TYPE(symbol.st_info) == STT_TLS &&
        (symbol.st_size || symbol.st_shndx == SHN_UNDEF))
      reader->objects->tls_name = interner_text(&reader->objects->names, name);
    if (name && strcmp(name, "__gnu_lto_slim") == 0)
      reader->objects->lacks_machine_code = true;
    if (!piece || !name || !name[0] || !symbol.st_size || symbol.st_value > piece->size ||
        symbol.st_size > piece->size - symbol.st_value)
      continue;
    name = interner_text(&reader->objects->names, name);
    if (!name || function_add(piece, (struct piece_function){symbol.st_value, symbol.st_size, name,
                                                             GELF_ST_BIND(symbol.st_info) ==
                                                                 STB_GLOBAL}) < 0)
      return -ENOMEM;
  }
  return 0;
}

struct relocation_kind {
  uint8_t before, size; // the bytes that may change
  enum reference_form form;
  bool needs_pic;
};

static struct relocation_kind x86_64_kind(uint64_t type) {
  switch (type) {
  case R_X86_64_PC32:
  case R_X86_64_PLT32:
    return (struct relocation_kind){0, 4, REFERENCE_DISTANCE};
  case R_X86_64_32:
  case R_X86_64_32S:
    return (struct relocation_kind){0, 4, .needs_pic = true};
  case R_X86_64_GOTPCREL:
  case R_X86_64_GOTPCRELX:
  case R_X86_64_REX_GOTPCRELX: // the instruction may be replaced by one that needs no GOT
    return (struct relocation_kind){3, 4};
  case R_X86_64_64:
  case R_X86_64_PC64:
  case R_X86_64_GOTOFF64:
  case R_X86_64_GOT64:
  case R_X86_64_GOTPCREL64:
  case R_X86_64_GOTPC64:
  case R_X86_64_PLTOFF64:
    return (struct relocation_kind){0, 8};
  default:
    return (struct relocation_kind){0, 4};
  }
}

static struct relocation_kind aarch64_kind(uint64_t type) {
  switch (type) {
  case R_AARCH64_CALL26:
  case R_AARCH64_JUMP26:
    return (struct relocation_kind){0, 4, REFERENCE_BRANCH};
  case R_AARCH64_ADR_PREL_PG_HI21:
    return (struct relocation_kind){0, 4, REFERENCE_PAGE};
  case R_AARCH64_ADD_ABS_LO12_NC:
    return (struct relocation_kind){0, 4, REFERENCE_ADD};
  case R_AARCH64_LD64_GOTPAGE_LO15:
  case R_AARCH64_GOT_LD_PREL19:
    return (struct relocation_kind){0, 4, .needs_pic = true};
  case R_AARCH64_ABS64:
  case R_AARCH64_PREL64:
    return (struct relocation_kind){0, 8};
  default:
    return (struct relocation_kind){0, 4};
  }
}

// Any adrp for the same address will do, and a compiler keeps one close by.
static bool reference_find_page(const struct piece *piece, struct piece_reference *add) {
  for (size_t i = piece->reference_count, steps = 0; i-- && steps++ < PAGE_SEARCH_REFERENCES;) {
    const struct piece_reference *page = &piece->references[i];
    if (page->form == REFERENCE_PAGE && page->target == add->target &&
        page->distance == add->distance) {
      add->page_offset = page->offset;
      return true;
    }
  }
  return false;
}

static int relocations_read(struct reader *reader, struct piece *piece, Elf_Data *data) {
  struct objects *objects = reader->objects;
  GElf_Rela entry;
  for (int i = 0; gelf_getrela(data, i, &entry); i++) {
    struct relocation_kind kind =
        (objects->machine == EM_AARCH64 ? aarch64_kind : x86_64_kind)(GELF_R_TYPE(entry.r_info));
    objects->needs_pic |= kind.needs_pic;
    if (entry.r_offset > piece->size || kind.size > piece->size - entry.r_offset)
      continue;
    uint64_t before = MIN(kind.before, entry.r_offset);
    memset(piece->is_open + entry.r_offset - before, true, before + kind.size);
    GElf_Sym symbol;
    struct piece *target;
    if (!kind.form || !symbol_read(reader, GELF_R_SYM(entry.r_info), &symbol, &target) || !target)
      continue;
    struct piece_reference reference = {kind.form, entry.r_offset,
                                        .target = (size_t)(target - objects->pieces),
                                        (int64_t)(symbol.st_value + (uint64_t)entry.r_addend)};
    if (kind.form == REFERENCE_ADD && !reference_find_page(piece, &reference))
      continue;
    if (ARRAY_RESERVE(piece->references, piece->reference_capacity, piece->reference_count + 1) < 0)
      return -ENOMEM;
    piece->references[piece->reference_count++] = reference;
  }
  return 0;
}

static int object_read(struct objects *objects, Elf *elf, bool is_member) {
  size_t first = objects->count;
  GElf_Ehdr file;
  struct reader reader = {objects, elf};
  if (!gelf_getehdr(elf, &file) || file.e_type != ET_REL)
    return -ENOEXEC;
  if (file.e_ident[EI_CLASS] != ELFCLASS64 || file.e_ident[EI_DATA] != ELFDATA2LSB)
    return -ENOTSUP;
  if (elf_getshdrnum(elf, &reader.section_count) < 0)
    return -EBADMSG;
  objects->machine = file.e_machine;
  AUTO_FREE size_t *pieces = reader.pieces = calloc(reader.section_count + 1, sizeof *pieces);
  int result = pieces ? sections_read(&reader) ?: functions_read(&reader) : -ENOMEM;
  GElf_Shdr header;
  for (Elf_Scn *section = NULL; result == 0 && (section = elf_nextscn(elf, section));)
    if (gelf_getshdr(section, &header) && header.sh_type == SHT_RELA &&
        piece_of(&reader, header.sh_info))
      result =
          relocations_read(&reader, piece_of(&reader, header.sh_info), elf_getdata(section, NULL));
  for (size_t i = first; i < objects->count; i++)
    objects->pieces[i].needs_constructors = is_member && reader.has_constructors;
  objects->object_count++;
  return result;
}

// Only the members that something needs are linked, so the others are no reason to refuse it.
static int archive_read(struct objects *objects, Elf *archive) {
  const char *tls_name = objects->tls_name;
  int result = 0;
  Elf_Cmd command = ELF_C_READ_MMAP;
  for (Elf *member; result != -ENOMEM && (member = elf_begin(-1, command, archive));) {
    result = object_read(objects, member, true);
    command = elf_next(member);
    elf_end(member);
  }

  objects->tls_name = tls_name;
  return result == -ENOMEM ? result : 0;
}

static bool bytes_start_with(const void *bytes, size_t size, const char *magic) {
  return size >= strlen(magic) && memcmp(bytes, magic, strlen(magic)) == 0;
}

int objects_add(struct objects *objects, void *bytes, size_t size, struct error *error) {
  if (bytes_start_with(bytes, size, "BC\xc0\xde"))
    return ERROR(error, -ENOEXEC, "it is LLVM bitcode; compile it without -flto or -emit-llvm");
  if (bytes_start_with(bytes, size, "!<thin>\n"))
    return ERROR(error, -ENOEXEC, "it is a thin archive; name its objects instead");
  objects->machine = EM_NONE;
  objects->needs_pic = objects->lacks_machine_code = false;
  elf_version(EV_CURRENT);
  Elf *elf = elf_memory(bytes, size);
  int result =
      elf_kind(elf) == ELF_K_AR ? archive_read(objects, elf) : object_read(objects, elf, false);
  elf_end(elf);
  if (result == -ENOEXEC)
    return ERROR(error, result, "it is not an ELF object or archive; make one with `cc -c -fPIC`");
  if (result == -ENOTSUP)
    return ERROR(
        error, result,
        "it is not 64-bit, little-endian code; `sonde jit info` shows what to compile for");
  if (result == -EBADMSG)
    return ERROR(error, result, "it is malformed, cut short or stripped of its symbols");
  return result < 0 ? ERROR(error, result, "out of memory") : 0;
}
