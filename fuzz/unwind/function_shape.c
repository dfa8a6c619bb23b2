// The search of a function's code for the places of its probes. Each must lie in the code, and a
// return's must be a return instruction.
#include "backends/probe/exits.h"
#include "backends/probe/references.h"
#include "fuzz/harness.h"
#include "fuzz/unwind/module.h"
#include "unwind/instruction.h"
#include <assert.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 2 || size > MODULE_MOST_CODE_BYTES)
    return 0;
  // The first byte parts the code into two functions.
  struct cursor code = cursor_make(data + 1, size - 1), none = cursor_make(data, 0);
  uint32_t code_size = (uint32_t)size - 1, split = 1 + data[0] % code_size;
  AUTO_BUFFER struct buffer rules = {0};
  eh_frame_append(&rules, none, none, MODULE_CODE, split, false);
  eh_frame_append(&rules, none, none, MODULE_CODE + split, code_size - split, false);
  struct test_module module = test_module_open(
      &(struct module_parts){code, none, cursor_make(rules.data, rules.size), MODULE_EH_FRAME});
  struct fd_source source = fd_source_make(module.fd);
  struct code_file file = {0};
  static struct function_shape shape;
  struct references references;
  static struct nearby_site sites[LIMIT_PROBE_DIRECT_CALLS];
  if (code_file_open_sources(&file, &source.source, NULL) == 0 &&
      !function_shape_find(&file, MODULE_CODE, &shape)) {
    assert(shape.entry_offset - MODULE_CODE < split);
    assert(shape.quick_entry.offset - shape.quick_entry.skipped_bytes == MODULE_CODE);
    for (size_t i = 0; i < shape.exit_count; i++) {
      uint64_t offset = shape.exits[i].offset - MODULE_CODE;
      assert(offset < code_size &&
             arch_decode(cursor_make(code.at + offset, code_size - offset)).operation ==
                 OPERATION_RETURN);
    }
    references_find(&file, MODULE_CODE, false, &references, &(uint64_t){0});
    for (size_t i = code_file_find_resumptions(&file, references.returns, references.count, sites);
         i--;)
      assert(sites[i].offset - MODULE_CODE < code_size);
  }
  code_file_close(&file);
  test_module_close(&module);
  return 0;
}
