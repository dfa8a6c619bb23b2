#include "backends/debug/frames.h"

#include "backends/debug/debug_system.h"
#include "backends/debug/events.h"
#include "backends/debug/image_scan.h"
#include "backends/debug/tracer_host.h"
#include "base/text.h"
#include "profile/walk.h"
#include "unwind/code.h"
#include "unwind/unwinder.h"
#include <errno.h>

enum {
  FIRST_COPY_BYTES = 4 * KIB,
  COPY_GROWTH = 8,
};

static struct walker *walker;
static struct unwinder *unwinder; // for whole rows, which the walker does not give
static struct buffer copy;

void frames_release(void) {
  walker_unref(walker);
  if (unwinder)
    unwinder_free(unwinder);
  walker = NULL;
  unwinder = NULL;
  buffer_free(&copy);
}

static bool sample_registers(struct invocation *thread, struct raw_sample *sample) {
  *sample = (struct raw_sample){.user_state = USER_STATE_NATIVE};
  if (thread->state != INVOCATION_STOPPED) {
    uint64_t sp, pc;
    if (!debug_blocked_at(thread->tid, &sp, &pc))
      return false;
    arch_registers_from_sp_pc(&sample->user.registers, sp, pc);
    return true;
  }
  const struct cpu_registers *registers = invocation_registers(thread);
  if (!registers_are_native(&registers->general))
    sample->user_state = USER_STATE_32_BIT;
  return arch_registers_from_user_regs(&sample->user.registers, registers, sizeof *registers);
}

// Most stacks are shallow, so the copy starts small and grows until it holds the root.
static int thread_walk(struct invocation *thread, struct raw_sample *sample, struct stack *stack) {
  struct debuggee *debuggee = thread->debuggee;
  struct tracker *tracker;
  struct thread *tracked;
  *stack = (struct stack){.truncation = TRUNCATION_UNREADABLE_STACK};
  if (images_update(debuggee) < 0)
    return -EAGAIN;
  if (!sample_registers(thread, sample) || !images_tracker(debuggee, &tracker, &tracked) ||
      (!walker && !(walker = walker_ref())))
    return 0;
  for (size_t size = FIRST_COPY_BYTES;; size = MIN(size * COPY_GROWTH, LIMIT_DEBUG_STACK_BYTES)) {
    buffer_clear(&copy);
    uint8_t *bytes = buffer_reserve(&copy, size);
    if (!bytes)
      return 0;
    sample->user.stack = bytes;
    sample->user.stack_size =
        sites_read(&debuggee->sites, arch_stack_pointer(&sample->user.registers), bytes, size);
    sample->stack_is_full = sample->user.stack_size == size;
    if (walker_walk(walker, tracker, tracked, sample, stack) < 0)
      return -EAGAIN;
    if (stack->truncation != TRUNCATION_DEEP_STACK || stack->count >= LIMIT_STACK_FRAMES ||
        size == LIMIT_DEBUG_STACK_BYTES)
      break;
  }
  // Code can be mapped without the loader's knowledge.
  return stack->truncation == TRUNCATION_NO_MAPPING && images_invalidate(debuggee) ? -EAGAIN : 0;
}

int frames_describe(struct invocation *thread, bool with_stack, sonde_DebugInvocation *out) {
  out->tid = thread->tid;
  out->is_job_stopped = thread->is_job_stopped;
  out->state = !invocation_is_suspended(thread)      ? sonde_DebugState_DEBUG_RUNNING
               : thread->state == INVOCATION_STOPPED ? sonde_DebugState_DEBUG_SUSPENDED
               : thread->state == INVOCATION_BLOCKED ? sonde_DebugState_DEBUG_BLOCKED
                                                     : sonde_DebugState_DEBUG_RUNNING;
  if (!with_stack || out->state == sonde_DebugState_DEBUG_RUNNING)
    return 0;
  struct raw_sample sample;
  struct stack stack;
  if (thread_walk(thread, &sample, &stack) < 0)
    return -EAGAIN;
  uint8_t *at = out->frames.bytes;
  const uint8_t *last = at + sizeof out->frames.bytes - 2 * VARINT_MAX_BYTES;
  size_t count = 0;
  for (; count < stack.count && at <= last; count++) {
    const struct unwind_frame *frame = &stack.frames[count];
    if (frame->module && (!count || frame->module != frame[-1].module))
      events_grant(thread->debuggee, frame->module);
    at = varint_put(varint_put(at, frame->module ? tracer_module_id(frame->module) : 0),
                    frame->address);
  }
  out->frames.size = (pb_size_t)(at - out->frames.bytes);
  if (count < stack.count)
    stack.truncation = TRUNCATION_DEEP_STACK;
  TEXT_COPY(out->truncation, stack.truncation ? truncation_name(stack.truncation) : "");
  return 0;
}

static enum lookup frame_row(const struct unwind_frame *frame, bool is_caller, struct row *row) {
  const struct module *module = frame->module;
  const struct row *found;
  enum lookup lookup = LOOKUP_NONE;
  unwinder->reader.work = 0;
  if (module && module->table && table_covers(module->table, frame->address)) {
    lookup = unwinder_row(unwinder, module->table, QUESTION_RULE, frame->address, &found);
    if (lookup == LOOKUP_NONE)
      lookup = unwinder_row(unwinder, module->table,
                            is_caller ? QUESTION_DEDUCED_CALLER_RULE : QUESTION_DEDUCED_RULE,
                            frame->address + is_caller, &found);
  }
  if (lookup == LOOKUP_FOUND)
    *row = *found;
  else
    arch_frame_pointer_row(row);
  return lookup;
}

static void homes_update(const struct row *row, const struct stack_copy *stack, uint64_t callee_sp,
                         struct frame_registers *registers) {
  registers->scratch = 0;
  for (unsigned number = 0; number < ARCH_REGISTER_COUNT; number++) {
    const struct rule *rule = &row->registers[number];
    if (rule->kind == RULE_UNSET && number != ARCH_SP)
      registers->scratch |= register_bit(number) & ~arch_preserved_registers;
    uint64_t slot = registers->values.value[ARCH_SP] + (uint64_t)rule->offset, kept;
    bool is_saved = rule->kind == RULE_CFA && rule->is_address;
    bool is_unchanged =
        rule->kind == RULE_UNSET || rule->kind == RULE_SAME ||
        (is_saved && slot < callee_sp && !(row->in_red_zone & register_bit(number)));
    if (is_saved && stack_read(stack, slot, sizeof kept, &kept))
      registers->homes[number] = slot;
    else if (!is_unchanged || number == ARCH_SP)
      registers->homes[number] = HOME_UNKNOWN;
  }
}

// Each step is believed only if it leads where the walker's did.
static int frame_step(const struct debuggee *debuggee, const struct unwind_frame *frame,
                      bool is_caller, const struct stack_copy *stack,
                      struct frame_registers *registers) {
  struct row row = {0};
  if (frame_row(frame, is_caller, &row) == LOOKUP_AGAIN)
    return -EAGAIN;
  const struct image *image = images_at(debuggee, registers->values.pc - is_caller);
  uint64_t callee_sp = registers->values.value[ARCH_SP];
  if (row_apply(&row, stack, image ? image->bias : 0, &registers->values) != STEP_DONE)
    return -ENOENT;
  homes_update(&row, stack, callee_sp, registers);
  image = images_at(debuggee, registers->values.pc - 1);
  return registers->values.pc - (image ? image->bias : 0) - frame[1].address <= 1 ? 0 : -ENOENT;
}

int frames_registers(struct invocation *thread, uint32_t frame, struct frame_registers *registers,
                     struct error *error) {
  struct raw_sample sample = {0};
  struct stack stack = {.count = 1};
  if (!frame)
    sample_registers(thread, &sample);
  else if (thread_walk(thread, &sample, &stack) < 0)
    return -EAGAIN;
  if (frame >= stack.count)
    return ERROR(error, -ENOENT, "thread %u has no frame %u", thread->tid, frame);
  if (frame && !unwinder && !(unwinder = unwinder_new()))
    return ERROR(error, -ENOMEM, "the agent ran out of memory");
  registers->values = sample.user.registers;
  for (size_t i = 0; i < ARCH_REGISTER_COUNT; i++)
    registers->homes[i] = HOME_CPU;
  struct stack_copy bytes = {sample.user.stack, arch_stack_pointer(&sample.user.registers),
                             sample.user.stack_size};
  for (uint32_t i = 0; i < frame; i++) {
    int result = frame_step(thread->debuggee, &stack.frames[i], i != 0, &bytes, registers);
    if (result < 0)
      return ERROR(error, result, "the registers of frame %u cannot be recovered", i + 1);
  }
  if (frame)
    registers->values.known &= ~registers->scratch;
  registers->values.value[ARCH_PC] = registers->values.pc;
  registers->values.known |= register_bit(ARCH_PC);
  // A caller's pc is kept as its callee's link register, and may be signed.
  if (frame && ARCH_HAS_LINK_REGISTER)
    registers->homes[ARCH_PC] = HOME_UNKNOWN;
  return 0;
}
