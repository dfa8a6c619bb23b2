// What tells a file from every other, and from its own later states.
//
// The device and inode numbers in a mapping are not enough: they repeat across btrfs subvolumes and
// the layers of an overlay. Those of the opened file are. Times only say that something happened to
// it; whether that was a rewrite, or a touch, chmod, link or rename, is decided by its content.
#pragma once

#include "elf/source.h"

struct file_identity {
  uint64_t device, inode;
  uint64_t base, size; // of the part that matters: all of it, unless it is an archive
  uint64_t modified_ns, changed_ns;
  uint64_t digest; // of its content; 0 if there is none
  uint32_t owner_uid, links;
};

// Leaves `base` and `digest` zero. Returns 0, -ENOEXEC for all but a regular file, or a negative
// errno. The first gives only what the kernel has cached, so that the loop may call it.
int identity_read_cached(int fd, struct file_identity *identity);
int identity_read(int fd, struct file_identity *identity);

// Whether nothing at all has happened to the file between the two.
bool identity_is_untouched(const struct file_identity *before, const struct file_identity *after);
// Whether they are of one file with one content. Both need their digests.
bool identity_has_same_content(const struct file_identity *before,
                               const struct file_identity *after);

// These read the file, and so are for a helper.

void identity_take_digest(int fd, struct file_identity *identity);
// Returns 0, with the times brought up to date, or -ESTALE if the file has been rewritten.
int identity_verify(int fd, struct file_identity *identity);

// The bytes of an open file from `base` on. Its reads block.
struct part_source {
  struct elf_source source;
  int fd;
  uint64_t base;
};

struct part_source part_source_make(int fd, uint64_t base);
