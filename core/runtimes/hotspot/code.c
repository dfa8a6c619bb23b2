// What is at an address in the JVM's code cache: its frame, and the methods inlined there.
#include "base/text.h"
#include "runtimes/hotspot/hotspot.h"
#include "runtimes/memory.h"

enum {
  FREE_SEGMENT = 0xff,
  MOST_SEGMENT_HOPS = 64 * KIB,
  MOST_FRAME_WORDS = MIB,
  // How far the code is followed to the next instruction whose methods were recorded.
  MOST_FOLLOWED_INSTRUCTIONS = 400,
};

struct blob {
  const struct hotspot_layout *layout;
  uint64_t address, code, end;
  uint32_t frame_bytes;
  // Of a compiled method.
  uint64_t pcs, pc_count, scopes, metadata;
};

// Each byte of the segment map says how many segments to go back. Returns 0 in free space.
static uint64_t find_block(const struct hotspot_layout *layout, uint64_t pc) {
  const struct hotspot_heap *heap = hotspot_heap_of(layout, pc);
  uint64_t segment = heap ? (pc - heap->range.start) >> heap->segment_shift : 0;
  for (size_t i = 0; heap && i < MOST_SEGMENT_HOPS; i++) {
    uint8_t back;
    if (runtime_read(&back, 1, heap->segment_map + segment) != 0 || back == FREE_SEGMENT ||
        back > segment)
      return 0;
    if (!back)
      return heap->range.start + (segment << heap->segment_shift);
    segment -= back;
  }
  return 0;
}

// Versions differ in whether such a field is an address, or an offset from `base`.
static uint64_t read_place(const struct blob *blob, enum hotspot_field field, uint64_t base) {
  uint64_t value = hotspot_read(blob->layout, blob->address, field);
  return blob->layout->fields[field].size == 8 ? value : base + value;
}

static void find_debug_information(struct blob *blob) {
  const struct hotspot_layout *layout = blob->layout;
  uint64_t apart = hotspot_read(layout, blob->address, NMETHOD_IMMUTABLE_DATA);
  bool is_apart = layout->fields[NMETHOD_IMMUTABLE_DATA].size;
  uint64_t base = is_apart ? apart : blob->address;
  blob->pcs = read_place(blob, NMETHOD_PCS, base);
  blob->scopes = read_place(blob, NMETHOD_SCOPES, base);
  uint64_t end = is_apart ? blob->scopes : read_place(blob, NMETHOD_DEPENDENCIES, base);
  blob->pc_count = end > blob->pcs ? (end - blob->pcs) / MAX(layout->fields[PC_SIZE].offset, 1) : 0;
  if (layout->fields[BLOB_MUTABLE_DATA].size)
    blob->metadata =
        read_place(blob, BLOB_RELOCATION_BYTES, read_place(blob, BLOB_MUTABLE_DATA, 0));
  else
    blob->metadata = read_place(blob, NMETHOD_METADATA,
                                is_apart ? read_place(blob, BLOB_DATA, blob->address) : base);
}

struct recorded_pc {
  uint64_t pc;
  uint32_t scope; // 0 for none
};

// The first instruction from `pc` on for which the compiler recorded its methods.
static struct recorded_pc next_recorded(const struct blob *blob, uint64_t pc) {
  const struct hotspot_layout *layout = blob->layout;
  struct recorded_pc found = {UINT64_MAX};
  for (uint64_t low = 0, high = blob->pc_count; low < high;) {
    uint64_t middle = low + (high - low) / 2;
    uint64_t row = blob->pcs + middle * layout->fields[PC_SIZE].offset;
    uint64_t at = blob->code + (uint64_t)(int32_t)hotspot_read(layout, row, PC_OFFSET);
    if (at < pc) {
      low = middle + 1;
    } else {
      high = middle;
      found = (struct recorded_pc){at, (uint32_t)hotspot_read(layout, row, PC_SCOPE)};
    }
  }
  return found;
}

// With default flags only calls and safepoint polls are recorded, so any other instruction belongs
// to the next of those that it leads to. A call is recorded at its return address.
static uint32_t scope_ahead(const struct blob *blob, uint64_t pc) {
  uint64_t target;
  struct recorded_pc next = next_recorded(blob, pc + machine_follows_call(pc, &target));
  for (size_t i = 0; i < MOST_FOLLOWED_INSTRUCTIONS && pc < next.pc; i++) {
    struct instruction instruction = machine_decode(pc);
    pc += instruction.length;
    if (instruction.operation == OPERATION_RETURN)
      return 0;
    if (instruction.operation == OPERATION_JUMP && pc < next.pc) {
      pc += (uint64_t)(int64_t)instruction.offset;
      if (pc < blob->code || pc >= blob->end)
        return 0;
      next = next_recorded(blob, pc + machine_follows_call(pc, &target));
    } else if (instruction_ends_path(instruction)) {
      break;
    }
  }
  return next.scope;
}

static bool add_scopes(const struct blob *blob, uint32_t scope, struct runtime_answer *answer) {
  const struct hotspot_layout *layout = blob->layout;
  uint64_t own = hotspot_read(layout, blob->address, NMETHOD_METHOD), method = 0;
  if (!scope)
    return hotspot_add_method(layout, own, 0, answer);
  for (size_t depth = 0; scope && depth < LIMIT_RUNTIME_INLINED_FUNCTIONS; depth++) {
    uint64_t at = blob->scopes + scope;
    scope = hotspot_take_number(layout, &at);
    method = runtime_read_word(blob->metadata + 8 * (hotspot_take_number(layout, &at) - 1ULL));
    int32_t index = (int32_t)(hotspot_take_number(layout, &at) - 1);
    if (!hotspot_add_method(layout, method, index, answer))
      return false;
  }
  // The outermost scope is the compiled method itself, unless that is being unloaded.
  return !scope && (method == own || !own);
}

static struct machine_rule rule_at_edge(const struct blob *blob, uint64_t pc) {
  uint64_t entry = read_place(blob, NMETHOD_VERIFIED_ENTRY, blob->code);
  // Before the entry, a call's receiver is checked. After the code, calls are passed on.
  if (pc < entry || pc >= read_place(blob, NMETHOD_STUBS, blob->address))
    return machine_prologue_rule(pc, pc, 0);
  uint64_t loop_entry = read_place(blob, NMETHOD_OSR_ENTRY, 0);
  struct machine_rule rule = machine_prologue_rule(
      loop_entry > entry && loop_entry <= pc ? loop_entry : entry, pc, blob->frame_bytes);
  if (rule.is_known)
    return rule;
  rule = machine_epilogue_rule(pc);
  rule.is_known &= rule.bytes < blob->frame_bytes || rule.keeps_fp;
  return rule;
}

static bool describe_compiled(struct blob *blob, uint64_t pc, bool is_return,
                              struct hotspot_code *code, struct runtime_answer *answer) {
  const struct hotspot_layout *layout = blob->layout;
  runtime_answer_guard(answer, blob->address + layout->fields[NMETHOD_COMPILE_ID].offset - 4);
  if (pc == read_place(blob, NMETHOD_DEOPT_HANDLER, blob->address) ||
      pc == read_place(blob, NMETHOD_DEOPT_MH_HANDLER, blob->address)) {
    uint64_t offset = hotspot_read(layout, blob->address, NMETHOD_ORIGINAL_PC);
    code->kind = HOTSPOT_DEOPTIMIZED;
    code->original_pc_offset = (uint16_t)offset;
    code->is_return_site = true;
    return offset <= UINT16_MAX;
  }
  find_debug_information(blob);
  code->kind = HOTSPOT_COMPILED;
  struct machine_rule edge = is_return ? (struct machine_rule){0} : rule_at_edge(blob, pc);
  code->rule = edge.is_known ? edge : (struct machine_rule){blob->frame_bytes, true};
  if (edge.is_known)
    return pc >= read_place(blob, NMETHOD_STUBS, blob->address) || add_scopes(blob, 0, answer);
  struct recorded_pc exact = next_recorded(blob, pc);
  bool is_exact = is_return && exact.pc == pc;
  code->is_return_site |= is_exact;
  return add_scopes(blob, is_exact ? exact.scope : scope_ahead(blob, pc), answer);
}

static void describe_stub(const struct blob *blob, uint64_t pc, bool is_return, const char *name,
                          struct hotspot_code *code) {
  bool dispatches = strstr(name, "vtable") || strcasestr(name, "adapters") ||
                    strcmp(name, "InlineCacheBuffer") == 0;
  code->kind = dispatches ? HOTSPOT_DISPATCH : HOTSPOT_STUB;
  uint64_t complete = hotspot_read(blob->layout, blob->address, BLOB_FRAME_COMPLETE);
  if (!is_return && !dispatches) {
    code->rule = machine_epilogue_rule(pc);
    if (!code->rule.is_known && blob->frame_bytes)
      code->rule = machine_prologue_rule(blob->code, pc, blob->frame_bytes);
  }
  if (!code->rule.is_known && blob->frame_bytes && (is_return || pc >= blob->code + complete))
    code->rule = (struct machine_rule){blob->frame_bytes, true};
}

bool hotspot_answer_code(const struct hotspot_layout *layout, uint64_t pc, bool is_return,
                         struct runtime_answer *answer) {
  uint64_t block = find_block(layout, pc);
  struct blob blob = {layout, block + layout->fields[BLOCK_SIZE].offset};
  blob.code = read_place(&blob, BLOB_CODE, blob.address);
  blob.end = blob.address + hotspot_read(layout, blob.address, BLOB_BYTES);
  uint64_t frame_words = hotspot_read(layout, blob.address, BLOB_FRAME_WORDS), target;
  blob.frame_bytes = frame_words < MOST_FRAME_WORDS ? (uint32_t)frame_words * 8 : 0;
  char name[64];
  if (!block || !hotspot_read(layout, block, BLOCK_USED) || pc < blob.code || pc >= blob.end ||
      !runtime_read_string(name, sizeof name, hotspot_read(layout, blob.address, BLOB_NAME)))
    return false;

  struct hotspot_code code = {(int32_t)(blob.code - pc), (int32_t)(blob.end - pc)};
  code.is_return_site = is_return && machine_follows_call(pc, &target);
  if (code.is_return_site && target && hotspot_heap_of(layout, target))
    code.call_target = (int32_t)(target - pc);
  runtime_answer_guard(answer, block + layout->fields[BLOCK_USED].offset / 8 * UINT64_C(8));
  if (text_ends_with(name, "nmethod")) {
    if (!describe_compiled(&blob, pc, is_return, &code, answer))
      return false;
  } else {
    runtime_answer_guard(answer, blob.address + layout->fields[BLOB_NAME].offset);
    describe_stub(&blob, pc, is_return, name, &code);
    runtime_answer_function(answer, name, "", 0, 0);
  }
  buffer_append(&answer->payload, &code, sizeof code);
  return true;
}
