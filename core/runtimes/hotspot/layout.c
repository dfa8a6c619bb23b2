// Reads the tables in which a JVM describes its own structures.
#include "base/text.h"
#include "runtimes/hotspot/hotspot.h"
#include "runtimes/memory.h"
#include <stdio.h>

// Limit: rows in each of a JVM's tables of its own types, and pieces of its interpreter. Past it:
// it gets native frames.
#define LIMIT_HOTSPOT_TABLE_ROWS (8 * KIB)

enum {
  FIRST_MAJOR = 8,
  LAST_MAJOR = 25,
  FEWEST_CODELETS = 200, // in an interpreter that is complete
};

enum {
  STRUCTS,
  STRUCT_STRIDE,
  STRUCT_TYPE,
  STRUCT_FIELD,
  STRUCT_FIELD_TYPE,
  STRUCT_OFFSET,
  STRUCT_ADDRESS,
  TYPES,
  TYPE_STRIDE,
  TYPE_NAME,
  TYPE_SIZE,
};

const char *const hotspot_symbols[] = {
    [STRUCTS] = "gHotSpotVMStructs",
    [STRUCT_STRIDE] = "gHotSpotVMStructEntryArrayStride",
    [STRUCT_TYPE] = "gHotSpotVMStructEntryTypeNameOffset",
    [STRUCT_FIELD] = "gHotSpotVMStructEntryFieldNameOffset",
    [STRUCT_FIELD_TYPE] = "gHotSpotVMStructEntryTypeStringOffset",
    [STRUCT_OFFSET] = "gHotSpotVMStructEntryOffsetOffset",
    [STRUCT_ADDRESS] = "gHotSpotVMStructEntryAddressOffset",
    [TYPES] = "gHotSpotVMTypes",
    [TYPE_STRIDE] = "gHotSpotVMTypeEntryArrayStride",
    [TYPE_NAME] = "gHotSpotVMTypeEntryTypeNameOffset",
    [TYPE_SIZE] = "gHotSpotVMTypeEntrySizeOffset",
    NULL,
};

// These are needed only here. A static one has its address for an offset.
enum {
  VERSION_MAJOR = HOTSPOT_FIELD_COUNT,
  VERSION_TEXT,
  ONLY_HEAP,
  HEAPS,
  ARRAY_LENGTH,
  ARRAY_DATA,
  HEAP_MEMORY,
  HEAP_SEGMENT_MAP,
  HEAP_SEGMENT_SHIFT,
  SPACE_LOW,
  SPACE_HIGH,
  INTERPRETER,
  QUEUE_BUFFER,
  QUEUE_END,
  CODELET_BYTES,
  CODELET_DESCRIPTION,
  CALL_STUB_RETURN,
  COUNTERS,
  ALL_FIELD_COUNT,
};

// A field that was renamed has a row for each name. A type alone stands for its size.
static const struct {
  unsigned field;
  const char *name;
} spellings[] = {
    {BLOCK_USED, "HeapBlock::Header::_used"},
    {BLOB_NAME, "CodeBlob::_name"},
    {BLOB_BYTES, "CodeBlob::_size"},
    {BLOB_FRAME_WORDS, "CodeBlob::_frame_size"},
    {BLOB_FRAME_COMPLETE, "CodeBlob::_frame_complete_offset"},
    {BLOB_CODE, "CodeBlob::_code_offset"},
    {BLOB_CODE, "CodeBlob::_code_begin"},
    {BLOB_DATA, "CodeBlob::_data_offset"},
    {BLOB_MUTABLE_DATA, "CodeBlob::_mutable_data"},
    {BLOB_RELOCATION_BYTES, "CodeBlob::_relocation_size"},
    {NMETHOD_METHOD, "nmethod::_method"},
    {NMETHOD_METHOD, "CompiledMethod::_method"},
    {NMETHOD_COMPILE_ID, "nmethod::_compile_id"},
    {NMETHOD_VERIFIED_ENTRY, "nmethod::_verified_entry_point"},
    {NMETHOD_VERIFIED_ENTRY, "nmethod::_verified_entry_offset"},
    {NMETHOD_OSR_ENTRY, "nmethod::_osr_entry_point"},
    {NMETHOD_STUBS, "nmethod::_stub_offset"},
    {NMETHOD_DEOPT_HANDLER, "nmethod::_deoptimize_offset"},
    {NMETHOD_DEOPT_HANDLER, "CompiledMethod::_deopt_handler_begin"},
    {NMETHOD_DEOPT_HANDLER, "nmethod::_deopt_handler_offset"},
    {NMETHOD_DEOPT_MH_HANDLER, "nmethod::_deoptimize_mh_offset"},
    {NMETHOD_DEOPT_MH_HANDLER, "CompiledMethod::_deopt_mh_handler_begin"},
    {NMETHOD_DEOPT_MH_HANDLER, "nmethod::_deopt_mh_handler_offset"},
    {NMETHOD_ORIGINAL_PC, "nmethod::_orig_pc_offset"},
    {NMETHOD_IMMUTABLE_DATA, "nmethod::_immutable_data"},
    {NMETHOD_METADATA, "nmethod::_metadata_offset"},
    {NMETHOD_SCOPES, "nmethod::_scopes_data_offset"},
    {NMETHOD_SCOPES, "CompiledMethod::_scopes_data_begin"},
    {NMETHOD_PCS, "nmethod::_scopes_pcs_offset"},
    {NMETHOD_DEPENDENCIES, "nmethod::_dependencies_offset"},
    {PC_OFFSET, "PcDesc::_pc_offset"},
    {PC_SCOPE, "PcDesc::_scope_decode_offset"},
    {METHOD_CONST, "Method::_constMethod"},
    {CONST_POOL, "ConstMethod::_constants"},
    {CONST_FLAGS, "ConstMethod::_flags"},
    {CONST_FLAGS, "ConstMethod::_flags._flags"},
    {CONST_CODE_BYTES, "ConstMethod::_code_size"},
    {CONST_NAME, "ConstMethod::_name_index"},
    {POOL_HOLDER, "ConstantPool::_pool_holder"},
    {POOL_SOURCE_FILE, "ConstantPool::_source_file_name_index"},
    {KLASS_NAME, "Klass::_name"},
    {KLASS_SOURCE_FILE, "InstanceKlass::_source_file_name_index"},
    {SYMBOL_LENGTH, "Symbol::_length"},
    {SYMBOL_BODY, "Symbol::_body"},
    {BLOCK_SIZE, "HeapBlock"},
    {PC_SIZE, "PcDesc"},
    {CONST_SIZE, "ConstMethod"},
    {POOL_SIZE, "ConstantPool"},
    {VERSION_MAJOR, "Abstract_VM_Version::_vm_major_version"},
    {VERSION_TEXT, "Abstract_VM_Version::_s_vm_release"},
    {ONLY_HEAP, "CodeCache::_heap"},
    {HEAPS, "CodeCache::_heaps"},
    {ARRAY_LENGTH, "GenericGrowableArray::_len"},
    {ARRAY_LENGTH, "GrowableArrayBase::_len"},
    {ARRAY_DATA, "GrowableArray<int>::_data"},
    {HEAP_MEMORY, "CodeHeap::_memory"},
    {HEAP_SEGMENT_MAP, "CodeHeap::_segmap"},
    {HEAP_SEGMENT_SHIFT, "CodeHeap::_log2_segment_size"},
    {SPACE_LOW, "VirtualSpace::_low_boundary"},
    {SPACE_HIGH, "VirtualSpace::_high_boundary"},
    {INTERPRETER, "AbstractInterpreter::_code"},
    {QUEUE_BUFFER, "StubQueue::_stub_buffer"},
    {QUEUE_END, "StubQueue::_queue_end"},
    {CODELET_BYTES, "InterpreterCodelet::_size"},
    {CODELET_DESCRIPTION, "InterpreterCodelet::_description"},
    {CALL_STUB_RETURN, "StubRoutines::_call_stub_return_address"},
    {COUNTERS, "PerfMemory::_start"},
};

// Those that some version lacks.
static const unsigned optional_fields[] = {
    BLOB_MUTABLE_DATA,
    BLOB_RELOCATION_BYTES,
    NMETHOD_DEOPT_MH_HANDLER,
    NMETHOD_IMMUTABLE_DATA,
    NMETHOD_METADATA,
    NMETHOD_DEPENDENCIES,
    POOL_SOURCE_FILE,
    KLASS_SOURCE_FILE,
    ONLY_HEAP,
    HEAPS,
    COUNTERS,
};

struct tables {
  uint64_t value[TYPE_SIZE + 1]; // of each symbol
  uint64_t offset[ALL_FIELD_COUNT];
  uint16_t size[ALL_FIELD_COUNT];
};

static unsigned field_named(const char *name) {
  for (size_t i = 0; i < ARRAY_SIZE(spellings); i++)
    if (strcmp(spellings[i].name, name) == 0)
      return spellings[i].field;
  return ALL_FIELD_COUNT;
}

static uint16_t size_of_type(uint64_t name_address) {
  char type[64] = "";
  runtime_read_string(type, sizeof type, name_address);
  if (text_ends_with(type, "*") || strcmp(type, "address") == 0)
    return 8;
  if (strcmp(type, "bool") == 0)
    return 1;
  return strcmp(type, "u2") == 0 || strstr(type, "16_t") || strstr(type, "short") ? 2 : 4;
}

static void read_structs(struct tables *tables) {
  const uint64_t *value = tables->value;
  for (size_t i = 0; i < LIMIT_HOTSPOT_TABLE_ROWS; i++) {
    uint64_t row = value[STRUCTS] + i * value[STRUCT_STRIDE];
    char type[64], member[64], name[130];
    if (!runtime_read_string(type, sizeof type, runtime_read_word(row + value[STRUCT_TYPE])) ||
        !runtime_read_string(member, sizeof member, runtime_read_word(row + value[STRUCT_FIELD])))
      return;
    snprintf(name, sizeof name, "%s::%s", type, member);
    unsigned field = field_named(name);
    if (field == ALL_FIELD_COUNT)
      continue;
    uint64_t address = runtime_read_word(row + value[STRUCT_ADDRESS]);
    tables->offset[field] = address ? address : runtime_read_word(row + value[STRUCT_OFFSET]);
    tables->size[field] = size_of_type(runtime_read_word(row + value[STRUCT_FIELD_TYPE]));
  }
}

static void read_types(struct tables *tables) {
  const uint64_t *value = tables->value;
  for (size_t i = 0; i < LIMIT_HOTSPOT_TABLE_ROWS; i++) {
    uint64_t row = value[TYPES] + i * value[TYPE_STRIDE];
    char name[64];
    if (!runtime_read_string(name, sizeof name, runtime_read_word(row + value[TYPE_NAME])))
      return;
    unsigned field = field_named(name);
    if (field == ALL_FIELD_COUNT)
      continue;
    tables->offset[field] = runtime_read_word(row + value[TYPE_SIZE]);
    tables->size[field] = tables->offset[field] != 0;
  }
}

static uint64_t word_of(const struct tables *tables, uint64_t object, unsigned field) {
  return runtime_read_word(object + tables->offset[field]);
}

static uint32_t int_of(const struct tables *tables, uint64_t object, unsigned field) {
  return (uint32_t)runtime_read_uint(object + tables->offset[field], 4);
}

static void read_heaps(const struct tables *tables, struct hotspot_layout *layout) {
  uint64_t list = tables->offset[ONLY_HEAP], count = 1;
  if (!list) {
    uint64_t array = word_of(tables, 0, HEAPS);
    list = word_of(tables, array, ARRAY_DATA);
    count = int_of(tables, array, ARRAY_LENGTH);
  }
  for (size_t i = 0; i < MIN(count, HOTSPOT_MOST_HEAPS); i++) {
    uint64_t heap = runtime_read_word(list + 8 * i), memory = heap + tables->offset[HEAP_MEMORY];
    layout->heaps[i] = (struct hotspot_heap){
        {word_of(tables, memory, SPACE_LOW), word_of(tables, memory, SPACE_HIGH)},
        word_of(tables, heap + tables->offset[HEAP_SEGMENT_MAP], SPACE_LOW),
        int_of(tables, heap, HEAP_SEGMENT_SHIFT) % 32};
  }
}

static bool read_interpreter(const struct tables *tables, struct hotspot_layout *layout) {
  uint64_t queue = word_of(tables, 0, INTERPRETER), at = word_of(tables, queue, QUEUE_BUFFER);
  uint64_t end = at + int_of(tables, queue, QUEUE_END);
  struct hotspot_range *entries = &layout->method_entries;
  layout->interpreter = (struct hotspot_range){at, end};
  size_t count = 0;
  for (; at < end && count < LIMIT_HOTSPOT_TABLE_ROWS; count++) {
    uint64_t next = at + int_of(tables, at, CODELET_BYTES);
    char description[32] = "";
    runtime_read_string(description, sizeof description, word_of(tables, at, CODELET_DESCRIPTION));
    if (strstr(description, "method entry point"))
      *entries = (struct hotspot_range){entries->start ? entries->start : at, next};
    at = next;
  }
  return count >= FEWEST_CODELETS && entries->start;
}

// One of those that jstat shows. Returns its address, or 0.
static uint64_t find_counter(const struct tables *tables, const char *wanted) {
  enum {
    FIRST_ENTRY = 24,
    ENTRY_COUNT = 28,
    ENTRY_NAME = 4,
    ENTRY_DATA = 16,
  };
  uint64_t start = word_of(tables, 0, COUNTERS), count = runtime_read_uint(start + ENTRY_COUNT, 4);
  uint64_t entry = start + runtime_read_uint(start + FIRST_ENTRY, 4);
  char name[32];
  for (size_t i = 0; i < MIN(count, LIMIT_HOTSPOT_TABLE_ROWS);
       i++, entry += runtime_read_uint(entry, 4))
    if (runtime_read_string(name, sizeof name, entry + runtime_read_uint(entry + ENTRY_NAME, 4)) &&
        strcmp(name, wanted) == 0)
      return entry + runtime_read_uint(entry + ENTRY_DATA, 4);
  return 0;
}

static bool has_all_fields(const struct tables *tables) {
  size_t optional = 0;
  for (unsigned field = 0; field < ALL_FIELD_COUNT; field++) {
    if (optional < ARRAY_SIZE(optional_fields) && optional_fields[optional] == field)
      optional++;
    else if (!tables->size[field])
      return false;
  }
  return tables->size[NMETHOD_METADATA] || tables->size[BLOB_MUTABLE_DATA];
}

bool hotspot_attach(struct runtime_build *build) {
  struct hotspot_layout *layout = (void *)build->layout;
  struct tables tables = {0};
  for (size_t i = 0; i < ARRAY_SIZE(tables.value); i++)
    tables.value[i] = runtime_read_word(build->symbols[i].address);
  read_structs(&tables);
  read_types(&tables);
  // Before Java 9 this is HotSpot's own version, and there is one heap of code.
  uint32_t major = int_of(&tables, 0, VERSION_MAJOR);
  if (!major)
    return false;
  layout->major = tables.size[ONLY_HEAP] ? (major == 25 ? 8 : 7) : major;
  snprintf(build->version, sizeof build->version, "%u", layout->major);
  if (!tables.size[ONLY_HEAP])
    runtime_read_string(build->version, sizeof build->version, word_of(&tables, 0, VERSION_TEXT));
  build->version[strcspn(build->version, "+-")] = 0;
  build->is_known =
      layout->major >= FIRST_MAJOR && layout->major <= LAST_MAJOR && has_all_fields(&tables);
  if (!build->is_known)
    return true;
  for (size_t i = 0; i < HOTSPOT_FIELD_COUNT; i++)
    layout->fields[i] = (struct hotspot_member){(uint16_t)tables.offset[i], tables.size[i]};
  read_heaps(&tables, layout);
  build->frees.address = find_counter(&tables, "java.cls.unloadedClasses");
  build->frees.value = runtime_read_word(build->frees.address);
  layout->call_stub_return = word_of(&tables, 0, CALL_STUB_RETURN);
  return read_interpreter(&tables, layout) && hotspot_heap_of(layout, layout->call_stub_return);
}

uint64_t hotspot_read(const struct hotspot_layout *layout, uint64_t object,
                      enum hotspot_field field) {
  return runtime_read_uint(object + layout->fields[field].offset, layout->fields[field].size);
}
