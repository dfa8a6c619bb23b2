#include "stepper.h"

#include "base/file.h"
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>

enum {
  MAX_DEPTH = 128,
  MAX_TASKS = 4,
  MAX_MODULES = 16,
};

struct module {
  struct unwind_region region;
  struct elf_file *file, *debug_file;
  int fd, debug_fd;
  char path[200];
};

struct call {
  uint64_t address; // as the unwinder should report it
  uint64_t pc, sp;  // it is over when the task is at `pc`, with no more on its stack than at `sp`
  uint64_t callee;
};

struct task {
  pid_t id;
  struct unwind_registers last; // all zero until its first step
  bool was_signalled;
  size_t depth;
  struct call calls[MAX_DEPTH];
};

struct stepper {
  const struct stepping *stepping;
  struct tally tally;
  struct unwinder *unwinder;
  struct module modules[MAX_MODULES];
  size_t module_count;
  struct task tasks[MAX_TASKS];
  uint8_t stack[24 * KIB];
};

static const struct unwind_region *find_region(void *context, uint64_t address) {
  struct stepper *stepper = context;
  for (size_t i = 0; i < stepper->module_count; i++)
    if (address >= stepper->modules[i].region.start && address < stepper->modules[i].region.end)
      return &stepper->modules[i].region;
  return NULL;
}

static ssize_t read_memory(pid_t id, uint64_t address, void *out, size_t size) {
  return process_vm_readv(id, &(struct iovec){out, size}, 1, &(struct iovec){(void *)address, size},
                          1, 0);
}

static void module_open(struct stepper *stepper, struct module *module, pid_t id, uint64_t offset) {
  struct unwind_region *region = &module->region;
  size_t size = region->end - region->start;
  region->module = module;
  region->is_jit = !module->path[0];
  module->fd = open(module->path, O_RDONLY);
  if (strcmp(module->path, "[vdso]") == 0) {
    AUTO_FREE void *bytes = malloc(size);
    module->fd = memfd_create("vdso", 0);
    if (read_memory(id, region->start, bytes, size) > 0)
      file_write_all(module->fd, bytes, size);
  }
  const char *debug_path = stepper->stepping->debug_path;
  bool is_program = strcmp(module->path, stepper->stepping->argv[0]) == 0;
  module->debug_fd = debug_path && is_program ? open(debug_path, O_RDONLY) : -1;
  elf_file_open(module->debug_fd, &module->debug_file);
  if (elf_file_open(module->fd, &module->file) == 0 &&
      elf_file_bias(module->file, region->start, size, offset, &region->bias))
    region->table = unwind_table_new(module->file, module->debug_file);
}

static void load_mappings(struct stepper *stepper, pid_t id) {
  char text[16 * KIB], *rest = text;
  file_read_text(text, sizeof text, "/proc/%d/maps", id);
  for (char *line; (line = strsep(&rest, "\n")) && stepper->module_count < MAX_MODULES;) {
    struct module *module = &stepper->modules[stepper->module_count];
    char rights[8] = "";
    uint64_t offset = 0;
    *module = (struct module){0};
    sscanf(line, "%lx-%lx %7s %lx %*s %*s %199s", &module->region.start, &module->region.end,
           rights, &offset, module->path);
    if (rights[2] != 'x' || find_region(stepper, module->region.start))
      continue;
    module_open(stepper, module, id, offset);
    stepper->module_count++;
  }
}

static void task_push(struct task *task, struct call call) {
  if (task->depth == MAX_DEPTH)
    abort();
  task->calls[task->depth++] = call;
}

static void task_observe(struct task *task, const struct unwind_registers *now, uint64_t top) {
  uint64_t link = stepper_return_address(now, top), sp = arch_stack_pointer(now);
  uint64_t last_sp = arch_stack_pointer(&task->last);
  const struct call *innermost = task->depth ? &task->calls[task->depth - 1] : NULL;
  if (task->was_signalled) {
    task_push(task, (struct call){task->last.pc, task->last.pc, last_sp});
    task_push(task, (struct call){link, link, sp, now->pc});
  } else if (stepper_saw_call(&task->last, now, top)) {
    task_push(task, (struct call){link - 1, link, last_sp, now->pc});
  } else if (innermost && now->pc == innermost->pc && sp >= innermost->sp) {
    task->depth--;
  }
  task->was_signalled = false;
  task->last = *now;
}

static uint64_t frame_address(const struct unwind_frame *frame) {
  const struct module *module = frame->module;
  return frame->address + (module ? module->region.bias : 0);
}

// Without a link register, a leaf's caller is known by its first instruction, or is marked unknown.
static bool stands_for_caller(const struct task *task, const struct unwind_frame *frame) {
  return !frame->module ||
         (task->depth > 1 && frame_address(frame) == task->calls[task->depth - 2].callee);
}

static void judge(struct stepper *stepper, const struct task *task, enum unwind_end end,
                  const struct unwind_frame *frames, size_t count) {
  struct tally *tally = &stepper->tally;
  bool lacks_link = ARCH_HAS_LINK_REGISTER && stepper->stepping->only_sp_and_pc;
  bool is_true = count > 0 && count <= task->depth + 1 && frame_address(frames) == task->last.pc;
  for (size_t i = 1; is_true && i < count; i++)
    is_true = frame_address(&frames[i]) == task->calls[task->depth - i].address ||
              (i == 1 && lacks_link && stands_for_caller(task, &frames[i]));
  tally->steps++;
  tally->whole += end == UNWIND_WHOLE;
  if (is_true && end == UNWIND_WHOLE && count == task->depth + 1) {
    tally->right++;
    return;
  }
  bool is_marked = is_true && end != UNWIND_WHOLE;
  const struct module *first = frames->module, *last = frames[count - 1].module;
  if ((is_marked ? tally->marked++ : tally->wrong++) == 0)
    snprintf(is_marked ? tally->first_marked : tally->first_wrong, sizeof tally->first_wrong,
             "from %s+%lx to %s+%lx: end %d, %zu frames of %zu", first ? first->path : "",
             frames->address, last ? last->path : "", frames[count - 1].address, end, count,
             task->depth + 1);
}

static void examine(struct stepper *stepper, struct task *task) {
  struct user_regs_struct user;
  struct iovec data = {&user, sizeof user};
  struct unwind_input input = {
      .stack = stepper->stack, .find_region = find_region, .context = stepper};
  if (ptrace(PTRACE_GETREGSET, task->id, NT_PRSTATUS, &data) < 0 ||
      !arch_registers_from_user_regs(&input.registers, &user, data.iov_len))
    return;
  uint64_t pc = input.registers.pc, sp = arch_stack_pointer(&input.registers), top = 0;
  ssize_t size = read_memory(task->id, sp, stepper->stack, sizeof stepper->stack);
  input.stack_size = (size_t)MAX(size, 0);
  memcpy(&top, stepper->stack, sizeof top);
  // A child that goes on with its parent's stack has its parent's callers.
  if (!task->last.pc && sp == arch_stack_pointer(&stepper->tasks[0].last)) {
    task->depth = stepper->tasks[0].depth;
    memcpy(task->calls, stepper->tasks[0].calls, sizeof task->calls);
  }
  bool is_first = stepper->tally.steps == 0;
  task_observe(task, &input.registers, top);
  if (!find_region(stepper, pc))
    load_mappings(stepper, task->id);
  if (stepper->stepping->only_sp_and_pc && !is_first)
    arch_registers_from_sp_pc(&input.registers, sp, pc);
  struct unwind_frame frames[MAX_DEPTH];
  size_t count;
  enum unwind_end end;
  while ((end = unwinder_walk(stepper->unwinder, &input, frames, MAX_DEPTH, &count)) ==
         UNWIND_AGAIN)
    stepper->tally.slices++;
  // The callers of main were not watched. They are taken from the first walk, and must not change.
  for (size_t i = count - 1; is_first && !stepper->stepping->from_start && i > 0; i--)
    task_push(task, (struct call){frame_address(&frames[i])});
  judge(stepper, task, end, frames, count);
}

static struct task *task_find(struct stepper *stepper, pid_t id) {
  for (size_t i = 0; i < stepper->tally.tasks; i++)
    if (stepper->tasks[i].id == id)
      return &stepper->tasks[i];
  if (stepper->tally.tasks == MAX_TASKS)
    abort();
  stepper->tasks[stepper->tally.tasks].id = id;
  return &stepper->tasks[stepper->tally.tasks++];
}

static void trace(struct stepper *stepper, pid_t child) {
  bool is_stepping = stepper->stepping->from_start;
  int status;
  for (pid_t id; (id = waitpid(-1, &status, __WALL)) > 0;) {
    if (!WIFSTOPPED(status)) {
      stepper->tally.exit_status = id == child ? status : stepper->tally.exit_status;
      continue;
    }
    if (stepper->tally.tasks == 0)
      ptrace(PTRACE_SETOPTIONS, id, 0,
             PTRACE_O_EXITKILL | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK);
    struct task *task = task_find(stepper, id);
    int number = WSTOPSIG(status);
    bool is_breakpoint = stepper_pass_breakpoint(id);
    bool is_handled = !is_breakpoint && number != SIGTRAP && number != SIGSTOP && number != SIGCHLD;
    is_stepping ^= is_breakpoint;
    if (is_stepping) {
      stepper_assist(id);
      examine(stepper, task);
    }
    task->was_signalled = is_handled;
    ptrace(is_stepping ? PTRACE_SINGLESTEP : PTRACE_CONT, id, 0, is_handled ? (long)number : 0L);
  }
}

bool stepper_can_run(void) {
  return ptrace(PTRACE_CONT, getpid(), 0, 0) < 0 && errno != ENOSYS;
}

struct tally stepper_run(const struct stepping *stepping) {
  AUTO_FREE struct stepper *stepper = calloc(1, sizeof *stepper);
  stepper->stepping = stepping;
  stepper->unwinder = unwinder_new();
  stepper->tally.exit_status = -1;
  pid_t child = fork();
  if (child == 0) {
    ptrace(PTRACE_TRACEME, 0, 0, 0);
    execve(stepping->argv[0], (char *const *)stepping->argv, (char *[]){NULL});
    _exit(127);
  }
  trace(stepper, child);
  for (struct module *module = stepper->modules; module < stepper->modules + stepper->module_count;
       module++) {
    unwind_table_free(module->region.table);
    elf_file_free(module->file);
    elf_file_free(module->debug_file);
    fd_close(&module->fd);
    fd_close(&module->debug_fd);
  }
  unwinder_free(stepper->unwinder);
  return stepper->tally;
}
