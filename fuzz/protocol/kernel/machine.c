// What is on the machine: its processes, its files, and the text of /proc and tracefs.
#include "fuzz/protocol/kernel/kernel.h"

#include "base/clock.h"
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

__asm__(".pushsection .rodata\n"
        ".globl target_image, target_image_end\n"
        "target_image: .incbin \"" TARGET_IMAGE "\"\n"
        "target_image_end:\n"
        ".popsection");

#define CGROUP "/system.slice/target.service"

struct text_file {
  const char *path, *text; // no text for a folder
};

static const struct text_file stored_files[] = {
    {"/dev/log", ""},
    {"/state", NULL},
    {TRACEFS_PATH "/instances", NULL},
    {GATOR_PATH "/version", "21\n"},
    {GATOR_PATH "/enable", "0\n"},
    {GATOR_PATH "/backtrace_depth", "0\n"},
    {GATOR_PATH "/tick", "0\n"},
    {GATOR_PATH "/live_rate", "0\n"},
};

static const char pressure[] = "some avg10=0.00 total=12\nfull avg10=0.00 total=3\n";

static const struct text_file fixed_files[] = {
    {"", NULL},
    {"/tmp", NULL},
    {"/bin", NULL},
    {"/bin/perf", ""},
    {"/bin/sonde-executor", ""},
    {"/tmp/perf-10.map", "500000 100 compiled\n"},
    {"/proc/kallsyms", "ffffffff81000000 T _stext\nffffffff81000100 T schedule\n"},
    {"/proc/loadavg", "0.00 0.00 0.00 1/6 20\n"},
    {"/proc/pressure/cpu", pressure},
    {"/proc/pressure/memory", pressure},
    {"/proc/pressure/io", pressure},
    {"/proc/sys/kernel/random/boot_id", "01234567-0123-0123-0123-0123456789ab\n"},
    {"/proc/sys/kernel/perf_event_paranoid", "2\n"},
    {"/sys/devices/system/cpu/online", "0-1\n"},
    {"/sys/devices/system/cpu/present", "0-1\n"},
    {"/sys/bus/event_source/devices/cpu/type", "4\n"},
    {"/sys/fs/cgroup", NULL},
    {"/sys/fs/cgroup/system.slice", NULL},
    {"/sys/fs/cgroup" CGROUP, NULL},
    {"/sys/fs/cgroup" CGROUP "/cgroup.procs", "10\n"},
    {"/sys/fs/cgroup" CGROUP "/cgroup.threads", "10\n11\n12\n"},
    {GATOR_PATH, NULL},
    {GATOR_PATH "/cpu_cores", "2\n"},
    {GATOR_PATH "/buffer_size", "4096\n"},
    {GATOR_PATH "/buffer", ""},
    {GATOR_PATH "/response_type", "0\n"},
    {TRACEFS_PATH, NULL},
};

// By their last component. Any other name in tracefs is an empty file that takes every write.
static const struct text_file tracefs_files[] = {
    {"available_events", "sched:sched_switch\nsched:sched_wakeup\ntask:task_newtask\n"
                         "task:task_rename\nsyscalls:sys_enter_write\n"},
    {"format", "name: event\nID: 1\nformat:\n\tfield:__data_loc char[] __buf_val;\n"},
    {"header_page", "\tfield: char data;\toffset:16;\tsize:4080;\n"},
    {"printk_formats", "0xffffffff81000000 : \"text\"\n"},
    {"buffer_size_kb", "1024\n"},
    {"stats", "entries: 1\noverrun: 2\ncommit overrun: 0\ndropped events: 3\n"},
};

void machine_populate(void) {
  for (size_t i = 0; i < ARRAY_SIZE(stored_files); i++)
    node_store(stored_files[i].path, stored_files[i].text);
  kernel.current = kernel.agent = task_new(AGENT_PID, NULL, PROGRAM_AGENT, "sonded");
  for (int fd = 0; fd <= STDERR_FILENO; fd++)
    path_open(AT_FDCWD, "/dev/log", O_RDWR);
  struct task *busy = task_new(BUSY_PID, NULL, PROGRAM_TARGET, "target");
  task_new(BUSY_PID + 1, busy, PROGRAM_TARGET, "worker");
  task_new(BUSY_PID + 2, busy, PROGRAM_TARGET, "a) (\nb")->is_sleeping = true;
  task_new(IDLE_PID, NULL, PROGRAM_TARGET, "idle")->is_sleeping = true;
}

static int task_state(const struct task *task) {
  return task->life == TASK_ZOMBIE ? 'Z'
         : task->is_stopped        ? 't'
         : task->is_stalled        ? 'D'
         : task->is_sleeping       ? 'S'
                                   : 'R';
}

static void list_tasks(struct node *node, const struct task *leader) {
  node->is_folder = true;
  for (const struct task *task = kernel.tasks; task < kernel.tasks + kernel.task_count; task++)
    if (task->life != TASK_GONE && task->leader == (leader ? leader : task))
      bytes_printf(&node->content, "%d\n", task->tid);
}

static void describe_program(struct node *node) {
  node->inode = PROGRAM_INODE;
  bytes_append(&node->content, target_image, (size_t)(target_image_end - target_image));
}

static void describe_maps(struct bytes *out) {
  for (unsigned at = 0; at < IMAGE_BYTES; at += PAGE_BYTES)
    bytes_printf(out, "%x-%x r-%cp %08x 00:%02x %d  " PROGRAM_PATH "\n", IMAGE_START + at,
                 IMAGE_START + at + PAGE_BYTES, IMAGE_START + at == CODE_START ? 'x' : '-', at,
                 KERNEL_DEVICE, PROGRAM_INODE);
  bytes_printf(out, "%x-%x rw-p 00000000 00:00 0  [stack]\n", STACK_START,
               STACK_START + PAGE_BYTES);
  bytes_printf(out, "500000-501000 rwxp 00000000 00:00 0 \n");
}

static bool describe_task(struct node *node, const struct task *task, const char *name) {
  static const uint64_t auxiliary[] = {3, IMAGE_START + 64, 9, CODE_START, 0, 0};
  struct bytes *out = &node->content;
  const struct task *process = task->leader;
  int parent = process->parent ? process->parent->tid : 1;
  unsigned long long run_ns = task->is_sleeping ? NS_PER_S : kernel.now_ns;
  if (!name[0] || strcmp(name, "/fd") == 0)
    node->is_folder = true;
  else if (strcmp(name, "/task") == 0)
    list_tasks(node, process);
  else if (strcmp(name, "/stat") == 0)
    bytes_printf(out, "%d (%s) %c %d 1 1 0 -1 %d 0 0 0 0 %llu 0 0 0 20 0 %zu 0 100 4096 9 0\n",
                 task->tid, task->comm, task_state(task), parent, process->awaits_exec ? 0x40 : 0,
                 run_ns / (10 * NS_PER_MS), task_threads(process));
  else if (strcmp(name, "/status") == 0)
    bytes_printf(out,
                 "Name:\tx\nTgid:\t%d\nPPid:\t%d\nTracerPid:\t%d\nUid:\t0\t0\t0\t0\nNSpid:\t%d\n"
                 "NStgid:\t%d\nVmHWM:\t900 kB\nVmRSS:\t800 kB\nRssAnon:\t400 kB\n",
                 process->tid, parent, task->tracer ? task->tracer->tid : 0, task->tid,
                 process->tid);
  else if (strcmp(name, "/comm") == 0 || strcmp(name, "/cmdline") == 0)
    bytes_printf(out, "%s\n", task->comm);
  else if (strcmp(name, "/cgroup") == 0)
    bytes_printf(out, "0::%s\n", process->tid == BUSY_PID ? CGROUP : "/");
  else if (strcmp(name, "/schedstat") == 0)
    bytes_printf(out, "%llu 0 %llu\n", run_ns, run_ns / NS_PER_MS);
  else if (strcmp(name, "/syscall") == 0 && task_state(task) == 'R')
    bytes_printf(out, "running\n");
  else if (strcmp(name, "/syscall") == 0)
    bytes_printf(out, "7 0x0 0x0 0x0 0x0 0x0 0x0 0x%llx 0x%llx\n", task->registers.rsp,
                 task->registers.rip);
  else if (strcmp(name, "/auxv") == 0)
    bytes_append(out, auxiliary, sizeof auxiliary);
  else if (strcmp(name, "/exe") == 0)
    describe_program(node);
  else if (strcmp(name, "/maps") == 0 && task->life == TASK_ALIVE)
    describe_maps(out);
  else
    return strcmp(name, "/mem") == 0 || strcmp(name, "/maps") == 0;
  return true;
}

static bool generate_proc(struct node *node, char *rest) {
  const struct task *task = kernel.current;
  if (strncmp(rest, "self/", strlen("self/")) == 0)
    rest += strlen("self");
  else
    task = task_find((int)strtol(rest, &rest, 10));
  if (task && strncmp(rest, "/task/", strlen("/task/")) == 0) {
    const struct task *thread = task_find((int)strtol(rest + strlen("/task/"), &rest, 10));
    task = thread && thread->leader == task->leader ? thread : NULL;
  }
  return task && describe_task(node, task, rest);
}

static bool generate_from(struct node *node, const char *name, const struct text_file *files,
                          size_t count) {
  for (size_t i = 0; i < count; i++)
    if (is_same_path(files[i].path, name)) {
      node->is_folder = !files[i].text;
      if (files[i].text)
        bytes_append(&node->content, files[i].text, strlen(files[i].text));
      return true;
    }
  return false;
}

bool machine_generate(struct node *node) {
  char *path = node->path;
  if (generate_from(node, path, fixed_files, ARRAY_SIZE(fixed_files)))
    return true;
  if (strncmp(path, "/proc/", strlen("/proc/")) == 0)
    return generate_proc(node, path + strlen("/proc/"));
  if (strcmp(path, "/proc") == 0)
    list_tasks(node, NULL);
  else if (strcmp(path, PROGRAM_PATH) == 0)
    describe_program(node);
  else if (strncmp(path, TRACEFS_PATH "/", sizeof TRACEFS_PATH) == 0)
    generate_from(node, strrchr(path, '/') + 1, tracefs_files, ARRAY_SIZE(tracefs_files));
  else
    return false;
  return true;
}
