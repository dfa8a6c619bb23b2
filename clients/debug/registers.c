#include "debug/registers.h"

#include <stdio.h>
#include <string.h>

void register_file_add(struct register_file *file, const struct cpu_register *added, size_t count) {
  for (size_t i = 0; i < count; i++) {
    file->leading_count +=
        added[i].set == REGISTER_SET_GENERAL && file->leading_count == file->count;
    file->all[file->count++] = added[i];
  }
}

void register_file_add_family(struct register_file *file, const struct register_family *family) {
  for (unsigned i = 0; i < family->count; i++) {
    struct cpu_register added = family->first;
    snprintf(added.name, sizeof added.name, "%.4s%u%s", family->first.name,
             (uint8_t)(family->number + i), family->suffix);
    added.offset += (uint16_t)(i * family->stride);
    added.dwarf = (uint8_t)MIN(added.dwarf + i, REGISTER_NO_DWARF);
    register_file_add(file, &added, 1);
  }
}

void register_file_init(struct register_file *file, const struct target_cpu *cpu,
                        const uint8_t *telling) {
  static const uint8_t nothing[REGISTER_SET_BYTES];
  file->cpu = cpu;
  file->count = file->leading_count = 0;
  cpu->list_registers(file, telling ? telling : nothing);
}

const struct cpu_register *register_by_name(const struct register_file *file, const char *name) {
  const struct target_cpu *cpu = file->cpu;
  const struct {
    const char *name;
    uint8_t dwarf;
  } roles[] = {{"pc", cpu->pc}, {"sp", cpu->sp}, {"fp", cpu->fp}, {"lr", cpu->link}};
  for (size_t i = 0; i < ARRAY_SIZE(roles); i++)
    if (strcasecmp(roles[i].name, name) == 0)
      return register_by_dwarf(file, roles[i].dwarf);
  for (size_t i = 0; i < file->count; i++)
    if (strcasecmp(file->all[i].name, name) == 0)
      return &file->all[i];
  return NULL;
}

const struct cpu_register *register_by_dwarf(const struct register_file *file, uint64_t number) {
  for (size_t i = 0; number != REGISTER_NO_DWARF && i < file->count; i++)
    if (file->all[i].dwarf == number)
      return &file->all[i];
  return NULL;
}

void register_load(const struct cpu_register *cpu_register, const uint8_t *set, uint8_t *value) {
  memset(value, 0, cpu_register->size);
  if (cpu_register->packing)
    cpu_register->packing->load(set, value);
  else
    memcpy(value, set + cpu_register->offset, cpu_register->stored_size);
}

void register_store(const struct cpu_register *cpu_register, uint8_t *set, const uint8_t *value) {
  if (cpu_register->packing)
    cpu_register->packing->store(set, value);
  else
    memcpy(set + cpu_register->offset, value, cpu_register->stored_size);
}

void register_describe_flags(struct buffer *xml, const char *type, const char *names) {
  buffer_printf(xml, "<flags id='%s' size='4'>", type);
  for (unsigned bit = 0; *names; bit++) {
    int length = (int)strcspn(names, ",");
    if (length)
      buffer_printf(xml, "<field name='%.*s' start='%u' end='%u'/>", length, names, bit, bit);
    names += length + 1;
  }
  buffer_append_text(xml, "</flags>");
}

static void describe_feature(const struct register_file *file,
                             const struct register_feature *feature, struct buffer *xml) {
  bool is_open = false;
  for (size_t i = 0; i < file->count; i++) {
    const struct cpu_register *described = &file->all[i];
    if (strcmp(described->feature, feature->name) != 0)
      continue;
    if (!is_open)
      buffer_printf(xml, "<feature name='org.gnu.gdb.%s.%s'>", file->cpu->gdb_feature_prefix,
                    feature->name);
    if (!is_open && feature->describe_types)
      feature->describe_types(xml);
    is_open = true;
    buffer_printf(xml, "<reg name='%s' bitsize='%u' type='%s' regnum='%zu'/>", described->name,
                  described->size * 8U, described->type, i);
  }
  buffer_append_text(xml, is_open ? "</feature>" : "");
}

void register_file_describe(const struct register_file *file, struct buffer *xml) {
  buffer_printf(xml,
                "<?xml version='1.0'?><!DOCTYPE target SYSTEM 'gdb-target.dtd'><target>"
                "<architecture>%s</architecture><osabi>GNU/Linux</osabi>",
                file->cpu->gdb_name);
  for (const struct register_feature *feature = file->cpu->features; feature->name; feature++)
    describe_feature(file, feature, xml);
  buffer_append_text(xml, "</target>");
}
