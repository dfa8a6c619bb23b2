// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The helpers and the fields of the kernel that the programs use. The kernel finds each field by
// name in its own BTF at load time, so no headers of the target are needed.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef uint8_t __u8;
typedef uint16_t __u16, __be16;
typedef uint32_t __u32, __be32, __wsum;
typedef int32_t __s32;
typedef uint64_t __u64;
typedef int64_t __s64;

#include <bpf/bpf_helpers.h>

#include <bpf/bpf_core_read.h>

// The helpers that read memory are only for programs that the GPL allows.
char licence[] SEC("license") = "GPL";

#define INLINE static inline __attribute__((always_inline, unused))
// Verified once, however often it is called. Its pointers may be NULL for all the verifier knows.
// The loader that bpftool 7.1 generates fails with over 32 functions that are not inlined.
// A loop that is neither unrolled nor a bpf_loop has recent kernels verify the whole program twice.
// Calls may be 8 deep, and take 512 bytes of stack in all; Linux 6.1 rounds each frame up to 32.
#if __clang_major__ > 14
// Or the compiler relies on the range of its results, which the verifier does not know.
#define GLOBAL __attribute__((noinline, weak))
#else
#define GLOBAL __attribute__((noinline))
#endif
// Makes the compiler check this value and not a copy of it, which the verifier would not follow.
#define PIN(value) asm volatile("" : "+r"(value))
#define UNUSED __attribute__((unused))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// 0 if it cannot be read. The verifier's time goes by instructions, and a call has the fewest.
GLOBAL long kernel_word(uint64_t address) {
  long word;
  bpf_probe_read_kernel(&word, sizeof word, (const void *)address);
  return word;
}

// A field of the kernel's `struct type` at an address that the verifier knows nothing of.
#define FIELD(type, address, field)                                                                \
  ({                                                                                               \
    struct type *object_ = (void *)(address);                                                      \
    (__typeof__(object_->field))kernel_word((uint64_t)&object_->field);                            \
  })
#define ADDRESS(type, address, field) ((uint64_t)FIELD(type, address, field))

enum {
  BPF_MAP_TYPE_HASH = 1,
  BPF_MAP_TYPE_ARRAY = 2,
  BPF_MAP_TYPE_PROG_ARRAY = 3,
  BPF_MAP_TYPE_PERCPU_ARRAY = 6,
  BPF_MAP_TYPE_ARRAY_OF_MAPS = 12,
  BPF_MAP_TYPE_RINGBUF = 27,
  BPF_ANY = 0,
  BPF_NOEXIST = 1,
  BPF_F_NO_PREALLOC = 1,
  BPF_F_INNER_MAP = 1 << 12,
  BPF_F_USER_STACK = 1 << 8,
  BPF_RB_AVAIL_DATA = 0,
  BPF_RB_NO_WAKEUP = 1,
  BPF_RB_FORCE_WAKEUP = 2,

  PF_EXITING = 0x4,
  PF_IO_WORKER = 0x10,
  PF_FORKNOEXEC = 0x40,
  PF_KTHREAD = 0x200000,
  VM_EXEC = 0x4,
  PROT_EXEC = 0x4,
  MNT_NS_INTERNAL = -22,
  LOOP_ON = 0,
  LOOP_END = 1,
};

struct upid_words {
  uint64_t number, namespace;
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct task_struct {
  unsigned flags;
  int pid, tgid;
  unsigned in_execve : 1;
  char comm[16];
  uint64_t self_exec_id;
  struct mm_struct *mm;
  struct task_struct *real_parent, *group_leader;
  struct pid *thread_pid;
  struct fs_struct *fs;
  struct css_set *cgroups;
  unsigned long sas_ss_sp, sas_ss_size;
  struct thread_struct {
    unsigned long fsbase;
    struct {
      unsigned long tp_value;
    } uw;
  } thread;
};

struct mm_struct {
  struct maple_tree {
    void *ma_root;
  } mm_mt;
  struct seqcount {
    unsigned sequence;
  } mm_lock_seq;
  struct rw_semaphore {
    struct {
      int64_t counter;
    } count;
  } mmap_lock;
  unsigned long exec_vm, start_stack, start_brk, brk;
};

struct ma_state {
  struct maple_tree *tree;
  unsigned long index, last;
};

struct vm_area_struct {
  unsigned long vm_start, vm_end, vm_flags, vm_pgoff;
  struct mm_struct *vm_mm;
  struct file *vm_file;
  void *vm_private_data;
};

struct path {
  struct vfsmount *mnt;
  struct dentry *dentry;
};

struct fs_struct {
  struct path root;
};

struct file {
  struct path f_path;
  struct inode *f_inode;
};

struct backing_file {
  struct path user_path;
};

struct inode {
  unsigned long i_ino;
  uint32_t i_generation;
  struct super_block *i_sb;
};

struct super_block {
  uint32_t s_dev;
};

struct dentry {
  struct hlist_bl_node {
    struct hlist_bl_node **pprev;
  } d_hash;
  struct dentry *d_parent;
  struct qstr {
    const unsigned char *name;
  } d_name;
  struct inode *d_inode;
  struct super_block *d_sb;
};

struct mount {
  struct mount *mnt_parent;
  struct dentry *mnt_mountpoint;
  struct vfsmount {
    struct dentry *mnt_root;
    struct super_block *mnt_sb;
  } mnt;
  struct mnt_namespace *mnt_ns;
};

#pragma clang attribute pop

INLINE uint64_t user_word(uint64_t address) {
  uint64_t word;
  bpf_probe_read_user(&word, sizeof word, (const void *)address); // zeroes it on failure
  return word;
}

INLINE uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
  return hash ^ hash >> 29;
}
