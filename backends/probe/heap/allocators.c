#include "backends/probe/heap/allocators.h"

#include "backends/probe/exits.h"
#include "elf/symbols.h"
#include "unwind/instruction.h"
#include <errno.h>
#include <sys/utsname.h>

struct function {
  const char *name;
  enum {
    PROBED,
    PROBED_IF_OWN, // the C++ library's call malloc, and need no probes of their own
    ENDS_OTHERS,   // they jump to it through a stub
    MAPS_ARENAS,
    MARKS_ALLOCATOR,
    MARKS_RUNTIME,
    MARKS_LOADER,
    MARKS_PYTHON,
  } role;
  uint8_t detail; // a signature, an allocator or a runtime
};

#define MALLOC_FAMILY(prefix)                                                                      \
  {prefix "malloc", PROBED, HEAP_MALLOC}, {prefix "free", PROBED, HEAP_FREE},                      \
      {prefix "calloc", PROBED, HEAP_CALLOC}, {prefix "realloc", PROBED, HEAP_REALLOC},            \
      {prefix "posix_memalign", PROBED, HEAP_POSIX_MEMALIGN},                                      \
      {prefix "aligned_alloc", PROBED, HEAP_MEMALIGN}, {prefix "memalign", PROBED, HEAP_MEMALIGN}, \
      {prefix "valloc", PROBED, HEAP_MALLOC}, {prefix "pvalloc", PROBED, HEAP_MALLOC},             \
      {prefix "free_sized", PROBED, HEAP_FREE}, {                                                  \
    prefix "free_aligned_sized", PROBED, HEAP_FREE                                                 \
  }
#define JEMALLOC_FAMILY(prefix)                                                                    \
  {prefix "mallocx", PROBED, HEAP_MALLOC}, {prefix "rallocx", PROBED, HEAP_REALLOC},               \
      {prefix "dallocx", PROBED, HEAP_FREE}, {prefix "sdallocx", PROBED, HEAP_FREE}, {             \
    prefix "mallctl", MARKS_ALLOCATOR, HEAP_JEMALLOC                                               \
  }
#define NEW_FAMILY(prefix)                                                                         \
  {prefix "m", PROBED_IF_OWN, HEAP_NEW}, {prefix "mSt11align_val_t", PROBED_IF_OWN, HEAP_NEW},     \
      {prefix "mRKSt9nothrow_t", PROBED_IF_OWN, HEAP_MALLOC}, {                                    \
    prefix "mSt11align_val_tRKSt9nothrow_t", PROBED_IF_OWN, HEAP_MALLOC                            \
  }
#define DELETE_FAMILY(prefix)                                                                      \
  {prefix "", PROBED_IF_OWN, HEAP_FREE}, {prefix "m", PROBED_IF_OWN, HEAP_FREE},                   \
      {prefix "RKSt9nothrow_t", PROBED_IF_OWN, HEAP_FREE},                                         \
      {prefix "St11align_val_t", PROBED_IF_OWN, HEAP_FREE},                                        \
      {prefix "mSt11align_val_t", PROBED_IF_OWN, HEAP_FREE}, {                                     \
    prefix "St11align_val_tRKSt9nothrow_t", PROBED_IF_OWN, HEAP_FREE                               \
  }

// Of two names for one address, and of two marks, the first holds.
static const struct function functions[] = {
    {"mi_malloc", MARKS_ALLOCATOR, HEAP_MIMALLOC},
    {"tc_malloc", MARKS_ALLOCATOR, HEAP_TCMALLOC},
    {"TCMallocInternalMalloc", MARKS_ALLOCATOR, HEAP_TCMALLOC},
    {"mmap", PROBED, HEAP_MMAP},
    {"mmap64", PROBED, HEAP_MMAP},
    {"__mmap", PROBED, HEAP_MMAP},
    {"mremap", PROBED, HEAP_MREMAP},
    {"__mremap", PROBED, HEAP_MREMAP},
    {"munmap", PROBED, HEAP_MUNMAP},
    {"__munmap", PROBED, HEAP_MUNMAP},
    MALLOC_FAMILY(""),
    JEMALLOC_FAMILY(""),
    MALLOC_FAMILY("je_"),
    JEMALLOC_FAMILY("je_"),
    MALLOC_FAMILY("_rjem_"), // Rust's jemallocator
    JEMALLOC_FAMILY("_rjem_"),
    MALLOC_FAMILY("tc_"),
    MALLOC_FAMILY("mi_"),
    NEW_FAMILY("_Znw"),
    NEW_FAMILY("_Zna"),
    DELETE_FAMILY("_ZdlPv"),
    DELETE_FAMILY("_ZdaPv"),
    {"mi_malloc_small", PROBED, HEAP_MALLOC},
    {"mi_malloc_aligned", PROBED, HEAP_MALLOC},
    {"mi_zalloc", PROBED, HEAP_MALLOC},
    {"mi_zalloc_small", PROBED, HEAP_MALLOC},
    {"mi_zalloc_aligned", PROBED, HEAP_MALLOC},
    {"mi_mallocn", PROBED, HEAP_CALLOC},
    {"mi_calloc_aligned", PROBED, HEAP_CALLOC},
    {"mi_realloc_aligned", PROBED, HEAP_REALLOC},
    {"mi_rezalloc", PROBED, HEAP_REALLOC},
    {"mi_reallocn", PROBED, HEAP_REALLOCARRAY},
    {"mi_reallocarray", PROBED, HEAP_REALLOCARRAY},
    {"mi_recalloc", PROBED, HEAP_REALLOCARRAY},
    {"mi_heap_malloc", PROBED, HEAP_MEMALIGN},
    {"mi_heap_zalloc", PROBED, HEAP_MEMALIGN},
    {"mi_heap_malloc_aligned", PROBED, HEAP_MEMALIGN},
    {"mi_heap_calloc", PROBED, HEAP_ARENA_CALLOC},
    {"mi_heap_realloc", PROBED, HEAP_ARENA_REALLOC},
    {"mi_free_size", PROBED, HEAP_FREE},
    {"mi_free_aligned", PROBED, HEAP_FREE},
    {"mi_free_size_aligned", PROBED, HEAP_FREE},
    {"mi_new", PROBED, HEAP_NEW},
    {"mi_new_aligned", PROBED, HEAP_NEW},

    {"_ZN8tcmalloc27allocate_full_cpp_throw_oomEm", ENDS_OTHERS, HEAP_NEW},
    {"_ZN8tcmalloc29allocate_full_cpp_nothrow_oomEm", ENDS_OTHERS, HEAP_NEW},
    {"_ZN8tcmalloc24allocate_full_malloc_oomEm", ENDS_OTHERS, HEAP_NEW},
    {"_ZN8tcmalloc11ThreadCache21FetchFromCentralCacheEjiPFPvmE", ENDS_OTHERS, HEAP_NEW},

    {"sysmalloc", MAPS_ARENAS},
    {"je_pages_map", MAPS_ARENAS},
    {"_rjem_je_pages_map", MAPS_ARENAS},
    {"pages_map", MAPS_ARENAS},
    {"_Z20TCMalloc_SystemAllocmPmm", MAPS_ARENAS},
    {"_mi_malloc_generic", MAPS_ARENAS},
    {"_mi_os_alloc_aligned", MAPS_ARENAS},
    {"_mi_os_alloc", MAPS_ARENAS},
    {"__libc_malloc_impl", MAPS_ARENAS},

    {"__libc_malloc_impl", MARKS_ALLOCATOR, HEAP_MUSL},
    {"__dls3", MARKS_ALLOCATOR, HEAP_MUSL},
    {"gnu_get_libc_version", MARKS_ALLOCATOR, HEAP_GLIBC},
    {"_int_malloc", MARKS_ALLOCATOR, HEAP_GLIBC},
    {"_rtld_global", MARKS_LOADER}, // glibc's has a private malloc, and maps only files

    {"PyObject_Malloc", MARKS_PYTHON},
    {"gHotSpotVMStructs", MARKS_RUNTIME, HEAP_RUNTIME_JVM},
    {"_ZN2v87Isolate10GetCurrentEv", MARKS_RUNTIME, HEAP_RUNTIME_V8},
    {"coreclr_initialize", MARKS_RUNTIME, HEAP_RUNTIME_DOTNET},
    {"GC_malloc", MARKS_RUNTIME, HEAP_RUNTIME_BOEHM},
    {"enif_alloc", MARKS_RUNTIME, HEAP_RUNTIME_ERLANG},
};

enum {
  FUNCTION_COUNT = ARRAY_SIZE(functions),
};

struct search {
  struct code_file code;
  struct function_shape shape;
  Elf64_Sym found[FUNCTION_COUNT];
  struct heap_file file;
  struct probe_site returns[FUNCTION_COUNT], others[LIMIT_HEAP_FILE_SITES];
  size_t return_count, other_count;
};

static void find_symbols(struct search *search, const struct elf_file *elf, uint32_t type) {
  const char *names[FUNCTION_COUNT];
  Elf64_Sym found[FUNCTION_COUNT] = {0};
  for (size_t i = 0; i < FUNCTION_COUNT; i++)
    names[i] = functions[i].name;
  uint64_t position = 0;
  while (elf &&
         elf_symbols_find(elf, type, names, FUNCTION_COUNT, &position, found) == -EINPROGRESS)
    continue;
  // A name that is listed twice may have been found for only one.
  for (size_t i = 0; i < FUNCTION_COUNT; i++)
    for (size_t j = 0; found[i].st_value && j < FUNCTION_COUNT; j++)
      if (!search->found[j].st_value && strcmp(names[i], names[j]) == 0)
        search->found[j] = found[i];
}

static bool is_probed(const struct search *search, size_t index) {
  if (ELF64_ST_TYPE(search->found[index].st_info) != STT_FUNC)
    return false;
  return functions[index].role == PROBED || functions[index].role == ENDS_OTHERS ||
         (functions[index].role == PROBED_IF_OWN && search->file.allocator >= HEAP_JEMALLOC);
}

static void add_other(struct search *search, struct probe_site site) {
  for (size_t i = 0; i < search->other_count; i++)
    if (search->others[i].offset == site.offset)
      return;
  search->others[search->other_count++] = site;
}

// The kernel steps most instructions, which takes a second and much slower trap, but on x86-64 it
// emulates a push or a branch. A function can be probed at its first one, if its arguments and the
// stack pointer are unchanged by then. Later arguments than two can change without being named.
static uint64_t cheapest_entry(const struct search *search, uint64_t offset, uint8_t *probed) {
  enum heap_signature signature = *probed;
  enum {
    RSI = 4,
    RDI = 5,
  };
  bool has_one = signature == HEAP_FREE || signature == HEAP_MALLOC || signature == HEAP_NEW;
  bool has_two =
      signature == HEAP_MEMALIGN || signature == HEAP_CALLOC || signature == HEAP_REALLOC;
  uint64_t needed = register_bit(ARCH_SP) | register_bit(RDI) | (has_two ? register_bit(RSI) : 0);
  uint8_t code[96];
  ssize_t size = search->code.elf->header.e_machine == EM_X86_64 && (has_one || has_two)
                     ? pread(search->code.fds[0], code, sizeof code, (off_t)offset)
                     : 0;
  for (ssize_t at = 0; at < size;) {
    struct instruction next = arch_decode(cursor_make(code + at, (size_t)(size - at)));
    enum operation operation = next.operation;
    if (operation == OPERATION_BRANCH || operation == OPERATION_JUMP ||
        (operation == OPERATION_PUSH && next.source != NO_REGISTER)) {
      *probed = (uint8_t)signature;
      return offset + (uint64_t)at;
    }
    // As mimalloc does, to put its heap first.
    if (signature == HEAP_MALLOC && operation == OPERATION_MOVE && next.destination == RSI &&
        next.source == RDI && !next.offset) {
      signature = HEAP_MEMALIGN;
      needed = register_bit(ARCH_SP) | register_bit(RSI);
      next = (struct instruction){OPERATION_NOP, next.length};
    }
    if (operation == OPERATION_INVALID || operation == OPERATION_PUSH ||
        operation == OPERATION_POP || operation == OPERATION_LEAVE || operation >= OPERATION_CALL ||
        instruction_written(next) & needed)
      break;
    at += next.length;
  }
  return offset;
}

// On x86-64 a return probe costs a fraction of a stepped `ret`. But it kills a thread that has a
// shadow stack in Linux 6.6 to 6.10, and one under a seccomp filter in 6.11 to 6.13, and nothing
// but the version tells.
static bool prefers_return_probes(const struct search *search) {
  struct utsname system;
  char *end;
  if (search->code.elf->header.e_machine != EM_X86_64 || uname(&system) < 0)
    return false;
  unsigned long major = strtoul(system.release, &end, 10), minor = strtoul(end + !!*end, NULL, 10);
  return major != 6 || minor < 6 || minor > 13;
}

static void add_return_instructions(struct search *search, const Elf64_Sym *symbol,
                                    struct probe_site site) {
  const struct function_shape *shape = &search->shape;
  bool has_shape = !function_shape_find(&search->code, symbol->st_value, &search->shape) &&
                   search->other_count + shape->exit_count < LIMIT_HEAP_FILE_SITES;
  // A jump through a stub is to another function of the table.
  search->file.has_unseen_returns |= !has_shape || (shape->has_unknown_exits && !shape->stub_count);
  for (size_t i = 0; has_shape && i < shape->exit_count; i++)
    add_other(search, (struct probe_site){shape->exits[i].offset, site.cookie, site.group});
}

// A return probe changes the stack, so a function that may throw never has one.
static void add_sites(struct search *search, const Elf64_Sym *symbol,
                      const struct function *function) {
  struct elf_part part;
  if (!elf_file_part_at(search->code.elf, symbol->st_value, &part) ||
      search->other_count == LIMIT_HEAP_FILE_SITES)
    return;
  enum heap_signature signature = function->detail;
  union heap_cookie entry = {0}, end;
  entry.signature = (uint8_t)signature;
  entry.allocator = (uint8_t)search->file.allocator;
  entry.end =
      signature != HEAP_NEW && prefers_return_probes(search) ? HEAP_AFTER_RETURN : HEAP_AT_RETURN;
  end = entry;
  end.place = end.end;
  struct probe_site site = {cheapest_entry(search, part.bytes.offset, &entry.signature), end.bits,
                            signature >= HEAP_MMAP ? HEAP_GROUP_MMAP : HEAP_GROUP_MALLOC};
  bool has_result = signature != HEAP_FREE && signature != HEAP_MUNMAP;
  if (has_result && end.place == HEAP_AT_RETURN)
    add_return_instructions(search, symbol, site);
  else if (has_result)
    search->returns[search->return_count++] =
        (struct probe_site){site.offset, site.cookie, site.group, .is_return = true};
  site.cookie = entry.bits;
  if (function->role != ENDS_OTHERS)
    add_other(search, site);
}

static bool is_alias(const struct search *search, size_t index) {
  for (size_t i = 0; i < index; i++)
    if (is_probed(search, i) && search->found[i].st_value == search->found[index].st_value)
      return true;
  return false;
}

static void add_functions(struct search *search) {
  struct heap_file *file = &search->file;
  for (size_t i = 0; i < FUNCTION_COUNT; i++) {
    const Elf64_Sym *symbol = &search->found[i];
    bool is_new = is_probed(search, i) && !is_alias(search, i);
    if (is_new)
      add_sites(search, symbol, &functions[i]);
    bool is_allocator = functions[i].role == PROBED ? is_new && functions[i].detail < HEAP_MMAP
                                                    : functions[i].role <= MAPS_ARENAS;
    if (is_allocator && symbol->st_size && file->range_count < HEAP_FILE_RANGES)
      file->ranges[file->range_count++] =
          (struct heap_range){symbol->st_value, symbol->st_value + symbol->st_size};
  }
}

// Returns whether the file is to be probed.
static bool identify(struct search *search) {
  struct heap_file *file = &search->file;
  bool has_malloc = false;
  for (size_t i = 0; i < FUNCTION_COUNT; i++) {
    const struct function *function = &functions[i];
    if (!search->found[i].st_value)
      continue;
    if (function->role == MARKS_LOADER)
      return false;
    if (function->role == MARKS_ALLOCATOR && !file->allocator)
      file->allocator = function->detail;
    if (function->role == MARKS_RUNTIME)
      file->runtime = function->detail;
    file->is_python |= function->role == MARKS_PYTHON;
    has_malloc |= function->role == PROBED && function->detail == HEAP_MALLOC;
  }
  if (elf_file_section(search->code.elf, ".go.buildinfo"))
    file->runtime = HEAP_RUNTIME_GO;
  file->allocator = has_malloc ? file->allocator ?: HEAP_OTHER_ALLOCATOR : HEAP_NO_ALLOCATOR;
  const struct elf_file *elf = search->code.elf;
  for (const Elf64_Phdr *at = elf->segments; at < elf->segments + elf->segment_count; at++)
    if (at->p_type == PT_LOAD)
      file->variables = (struct heap_range){at->p_vaddr, at->p_vaddr + at->p_memsz};
  // glibc can be run, and a static program that is relocatable has no interpreter.
  uint64_t dynamic[2] = {0};
  elf_file_dynamic_values(elf, (const uint64_t[]){DT_SONAME, DT_FLAGS_1}, 2, dynamic);
  file->is_library = dynamic[0] || !(elf_file_is_program(elf) || dynamic[1] & DF_1_PIE);
  return true;
}

int heap_search_file(struct helper_data *request, struct helper_data *answer) {
  AUTO_FREE struct search *search = calloc(1, sizeof *search);
  if (!search)
    return -ENOMEM;
  int result = code_file_open(&search->code, &request->fds);
  if (result == 0) {
    find_symbols(search, search->code.elf, SHT_DYNSYM);
    find_symbols(search, search->code.elf, SHT_SYMTAB);
    find_symbols(search, search->code.debug_elf, SHT_SYMTAB);
  }
  if (result == 0 && identify(search))
    add_functions(search);
  code_file_close(&search->code);
  search->file.site_count = search->return_count + search->other_count;
  buffer_append(&answer->bytes, &search->file, sizeof search->file);
  buffer_append(&answer->bytes, search->returns, search->return_count * sizeof *search->returns);
  buffer_append(&answer->bytes, search->others, search->other_count * sizeof *search->others);
  return answer->bytes.failed ? -ENOMEM : result;
}

bool heap_file_is_allocator_at(const struct heap_file *file, uint64_t address) {
  for (size_t i = 0; i < file->range_count; i++)
    if (address >= file->ranges[i].start && address < file->ranges[i].end)
      return true;
  return false;
}

uint64_t heap_size_class(uint64_t size, uint64_t quantum, unsigned steps) {
  uint64_t power = UINT64_C(1) << (63 - __builtin_clzll(MAX(size, 2U) - 1));
  uint64_t step = MAX(power / steps, quantum);
  return (MAX(size, 1U) + step - 1) / step * step;
}

uint64_t heap_footprint(enum heap_allocator allocator, uint64_t size) {
  switch (allocator) {
  case HEAP_GLIBC:
    return MAX((size + 8 + 15) / 16 * 16, 32U);
  case HEAP_MUSL:
    return heap_size_class(size + 4, 16, 4);
  case HEAP_TCMALLOC:
    return heap_size_class(size, size <= 8 ? 8 : 16, 8);
  case HEAP_JEMALLOC:
  case HEAP_MIMALLOC:
    return heap_size_class(size, size <= 8 ? 8 : 16, 4);
  default:
    return size;
  }
}

const char *heap_runtime_notice(enum heap_runtime runtime) {
  static const char *const notices[] = {
      [HEAP_RUNTIME_GO] = "memory mode cannot see into Go's heap; use Go's own heap profile",
      [HEAP_RUNTIME_JVM] = "memory mode cannot see into the JVM's heap; use jcmd's class histogram",
      [HEAP_RUNTIME_V8] = "memory mode cannot see into V8's heap; use a heap snapshot",
      [HEAP_RUNTIME_DOTNET] = "memory mode cannot see into .NET's heap; use dotnet-gcdump",
      [HEAP_RUNTIME_BOEHM] = "memory mode cannot see into the heap of the Boehm collector",
      [HEAP_RUNTIME_ERLANG] = "memory mode cannot see into Erlang's heaps; use erlang:memory()",
  };
  return notices[runtime];
}
