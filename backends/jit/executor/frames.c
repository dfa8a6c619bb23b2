#include "backends/jit/executor/frames.h"

#include "backends/jit/executor/image.h"
#include "backends/jit/executor/server.h"
#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>

// libgcc's. Each takes a whole section, which it reads up to an entry of length 0.
void __register_frame(void *section);
void __deregister_frame(void *section);

static struct registration *registration_find(uint64_t address) {
  LIST_FOR_EACH (link, &frames_registrations)
    if (CONTAINER_OF(link, struct registration, link)->address == address)
      return CONTAINER_OF(link, struct registration, link);
  return NULL;
}

static void registration_mark_code(const struct registration *registration) {
  for (size_t i = 0; i < registration->section.count; i++) {
    struct block *block = memory_find(registration->section.functions[i].start);
    if (block)
      image_mark_stale(block);
  }
}

static void registration_free(struct registration *registration) {
  if (list_is_linked(&registration->link)) {
    __deregister_frame((void *)registration->address);
    registration_mark_code(registration);
  }
  list_remove(&registration->link);
  free(registration->section.functions);
  free(registration);
}

static int registration_read(struct registration *registration, struct error *error) {
  uint64_t address = registration->address, end = address + registration->size;
  struct eh_frame *section = &registration->section;
  int result = eh_frame_read(cursor_make((const void *)address, registration->size), address,
                             section, error);
  if (result < 0)
    return result;
  if (!section->is_terminated &&
      (memory_check(end, 4, PROT_READ, error) < 0 || memcmp((const void *)end, "\0\0\0", 4) != 0))
    return ERROR(error, -EINVAL, "EH frames must end with, or be followed by, four zero bytes");
  for (size_t i = 0; i < section->count; i++) {
    const struct eh_function *function = &section->functions[i];
    if (memory_check(function->start, function->size, 0, error) < 0)
      return ERROR(error, -EINVAL,
                   "the EH frame entry at offset %" PRIu64 " describes code at 0x%" PRIx64
                   ", which is not inside a reserved block",
                   function->entry - address, function->start);
    registration->code_start = MIN(registration->code_start, function->start);
    registration->code_end = MAX(registration->code_end, function->start + function->size);
  }
  return 0;
}

int frames_register(uint64_t address, uint64_t size, struct error *error) {
  int result = memory_check(address, size, PROT_READ, error);
  if (result < 0)
    return result;
  if (registration_find(address))
    return ERROR(error, -EEXIST, "EH frames at 0x%" PRIx64 " are already registered", address);
  struct registration *registration = malloc(sizeof *registration);
  if (!registration)
    return ERROR(error, -ENOMEM, "the executor has no memory left for EH frames");
  *registration = (struct registration){.address = address, .size = size, .code_start = UINT64_MAX};
  result = registration_read(registration, error);
  if (result < 0) {
    registration_free(registration);
    return result;
  }
  __register_frame((void *)address);
  list_append(&frames_registrations, &registration->link);
  registration_mark_code(registration);
  return 0;
}

void frames_forget(const struct block *block) {
  LIST_FOR_EACH (link, &frames_registrations) {
    struct registration *registration = CONTAINER_OF(link, struct registration, link);
    if (registration->address - block->start < block->mapped_size)
      registration_free(registration);
  }
}

int serve_register_eh_frames(const void *message, union jit_reply *reply UNUSED,
                             struct error *error) {
  const sonde_JitRange *range = message;
  return frames_register(range->address, range->size, error);
}

int serve_deregister_eh_frames(const void *message, union jit_reply *reply UNUSED,
                               struct error *error) {
  const sonde_JitRange *range = message;
  struct registration *registration = registration_find(range->address);
  if (!registration)
    return ERROR(error, -ENOENT, "no EH frames are registered at 0x%" PRIx64, range->address);
  registration_free(registration);
  return 0;
}
