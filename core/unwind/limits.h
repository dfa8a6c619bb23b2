// Limits of the unwinder.
#pragma once

#include "base/macros.h"

// The cache of compact rules, 16 bytes each.
#define LIMIT_UNWIND_RULE_CACHE_BYTES (512 * KIB)
// Full rows kept for the frames that compact rules cannot describe.
#define LIMIT_UNWIND_ROW_CACHE_COUNT 256U
// The span of one module's code.
#define LIMIT_UNWIND_CODE_SPAN_BYTES UINT32_MAX
// The rules of one function (an FDE).
#define LIMIT_UNWIND_FDE_BYTES (128 * KIB)
// The rules that functions share (a CIE).
#define LIMIT_UNWIND_CIE_BYTES 256U
// Nesting of DW_CFA_remember_state.
#define LIMIT_UNWIND_REMEMBERED_ROW_COUNT 16U
// All DWARF expressions that apply at one address, other than a register plus an offset.
#define LIMIT_UNWIND_EXPRESSION_BYTES 160U
// Operations in one run of a DWARF expression.
#define LIMIT_UNWIND_EXPRESSION_STEPS 256U
// Values on a DWARF expression's stack.
#define LIMIT_UNWIND_EXPRESSION_VALUE_COUNT 32U
// Entries of a module's .eh_frame_hdr that are remembered to shorten later searches.
#define LIMIT_UNWIND_SEARCH_MEMO_COUNT 1024U
// The index built for a section of rules that has none.
#define LIMIT_UNWIND_INDEX_BYTES (384 * KIB)
// How much of a section is inflated or indexed in one turn of the loop.
#define LIMIT_UNWIND_INDEX_SLICE_BYTES (64 * KIB)
// A compressed .debug_frame, once inflated.
#define LIMIT_UNWIND_INFLATED_BYTES (32 * MIB)
// Instructions followed in one analysis of code that has no rules.
#define LIMIT_UNWIND_ANALYSIS_STEPS 8192U
// Branches that such an analysis has yet to follow.
#define LIMIT_UNWIND_ANALYSIS_PATH_COUNT 192U
// How far before an address the start of its function is looked for.
#define LIMIT_UNWIND_PROLOGUE_SEARCH_BYTES (4 * KIB)
// The largest frame that is searched for callers that a frame pointer would skip.
#define LIMIT_UNWIND_FRAME_CHECK_BYTES (4 * KIB)
// Bytes of rules interpreted in one walk, or as much other work, before the loop gets a turn.
#define LIMIT_UNWIND_WALK_WORK_BYTES (128 * KIB)
