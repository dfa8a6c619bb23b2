#include "debug/variables.h"

#include "debug/variable_search.h"
#include <dwarf.h>
#include <errno.h>

struct lookup {
  const struct viewer *viewer;
  struct debug_module *module; // of the variable
  struct scopes scopes;
  bool is_finding_base;
};

static int lookup_locate(struct lookup *lookup, Dwarf_Die *die, unsigned name,
                         struct location *location);

static int read_register(void *context, uint64_t number, uint64_t *value) {
  const struct viewer *viewer = ((const struct lookup *)context)->viewer;
  return debugger_register(viewer->debugger, viewer->tid, viewer->frame_number, (uint32_t)number,
                           value);
}

static int read_memory(void *context, uint64_t address, void *out, size_t size) {
  return debugger_read(((const struct lookup *)context)->viewer->debugger, address, out, size);
}

static int frame_address(void *context, uint64_t *cfa) {
  const struct viewer *viewer = ((const struct lookup *)context)->viewer;
  return debugger_frame_address(viewer->debugger, viewer->tid, viewer->frame_number, cfa);
}

static int frame_base(void *context, uint64_t *base) {
  struct lookup *lookup = context;
  Dwarf_Die *function = scopes_function(&lookup->scopes);
  if (!function || lookup->is_finding_base)
    return ERROR(&lookup->viewer->debugger->error, -ENODATA, "its DWARF is malformed");
  if (!lookup->viewer->frame_number &&
      place_is_in_prologue(function, lookup->viewer->frame.address))
    return ERROR(&lookup->viewer->debugger->error, -ENODATA,
                 "the function has not set up its frame yet; use `next`");
  struct location location;
  lookup->is_finding_base = true;
  int result = lookup_locate(lookup, function, DW_AT_frame_base, &location);
  lookup->is_finding_base = false;
  if (result != 0)
    return result;
  *base = location.number;
  return location.kind == LOCATION_REGISTER ? read_register(lookup, location.number, base) : 0;
}

static int lookup_locate(struct lookup *lookup, Dwarf_Die *die, unsigned name,
                         struct location *location) {
  Dwarf_Attribute attribute;
  Dwarf_Op *operations = NULL;
  size_t count = 0;
  Dwarf_Word constant;
  if (dwarf_formudata(dwarf_attr_integrate(die, DW_AT_const_value, &attribute), &constant) == 0) {
    *location = (struct location){LOCATION_VALUE, constant};
    return 0;
  }
  if (dwarf_getlocation_addr(dwarf_attr_integrate(die, name, &attribute),
                             lookup->viewer->frame.address, &operations, &count, 1) <= 0)
    count = 0;
  struct location_frame frame = {lookup->module->described.bias,
                                 read_register,
                                 read_memory,
                                 frame_address,
                                 frame_base,
                                 lookup};
  return location_evaluate(operations, count, &attribute, &frame, location,
                           &lookup->viewer->debugger->error);
}

// A program that uses a library's variable has its own copy, which the library then uses too.
static uint64_t exported_address(const struct debugger *debugger, struct found_variable *found) {
  Dwarf_Attribute attribute;
  const char *symbol =
      dwarf_formstring(dwarf_attr_integrate(&found->die, DW_AT_linkage_name, &attribute));
  symbol = symbol ? symbol : dwarf_diename(&found->die);
  uint64_t own = dwarf_hasattr_integrate(&found->die, DW_AT_external)
                     ? debug_module_export(found->module, symbol)
                     : 0;
  uint64_t copy = own ? debug_module_export(debugger_program(debugger), symbol) : 0;
  return copy ? copy : own;
}

static int member_locate(struct lookup *lookup, struct found_variable *found,
                         struct location *location) {
  struct location object;
  int result = lookup_locate(lookup, &found->object, DW_AT_location, &object);
  if (result != 0)
    return result;
  uint64_t address = object.number;
  if (object.kind == LOCATION_REGISTER)
    result = read_register(lookup, object.number, &address);
  else if (object.kind == LOCATION_MEMORY)
    result = read_memory(lookup, object.number, &address, sizeof address);
  *location = (struct location){LOCATION_MEMORY, address + found->offset};
  return result;
}

static int found_locate(struct lookup *lookup, struct found_variable *found,
                        struct location *location) {
  lookup->module = found->module;
  if (found->is_member)
    return member_locate(lookup, found, location);
  *location = (struct location){LOCATION_MEMORY, exported_address(lookup->viewer->debugger, found)};
  return location->number ? 0 : lookup_locate(lookup, &found->die, DW_AT_location, location);
}

static bool scalar_type_of(Dwarf_Die *variable, struct scalar_type *scalar) {
  Dwarf_Die type;
  Dwarf_Attribute attribute;
  Dwarf_Word encoding = 0;
  if (!dwarf_type_of(variable, &type) ||
      (dwarf_tag(&type) == DW_TAG_enumeration_type && !dwarf_type_of(&type, &type)))
    return false;
  int tag = dwarf_tag(&type), size = dwarf_bytesize(&type);
  if (tag == DW_TAG_pointer_type || tag == DW_TAG_reference_type) {
    *scalar = (struct scalar_type){SCALAR_POINTER, sizeof(uint64_t)};
    return true;
  }
  dwarf_formudata(dwarf_attr(&type, DW_AT_encoding, &attribute), &encoding);
  *scalar = (struct scalar_type){SCALAR_UNSIGNED, (unsigned)size};
  if (encoding == DW_ATE_signed || encoding == DW_ATE_signed_char)
    scalar->kind = SCALAR_SIGNED;
  else if (encoding == DW_ATE_boolean)
    scalar->kind = SCALAR_BOOLEAN;
  else if (encoding == DW_ATE_float && (size == sizeof(float) || size == sizeof(double)))
    scalar->kind = SCALAR_FLOAT;
  else if (encoding != DW_ATE_unsigned && encoding != DW_ATE_unsigned_char &&
           encoding != DW_ATE_UTF)
    return false;
  return tag == DW_TAG_base_type && size >= 1 && size <= 8;
}

int variable_find(const struct viewer *viewer, const char *name, struct variable *variable) {
  struct error *error = &viewer->debugger->error;
  if (name[0] == '$') {
    const struct cpu_register *found = register_by_name(viewer->registers, name + 1);
    if (!found || found->size > sizeof(uint64_t))
      return ERROR(error, -ENOENT, "%s is not a register of up to 8 bytes", name);
    *variable = (struct variable){{SCALAR_POINTER, found->size}, {LOCATION_REGISTER}, found};
    return 0;
  }
  bool wants_address = name[0] == '&';
  name += wants_address;
  struct lookup lookup = {viewer};
  struct found_variable found;
  scopes_at(viewer->frame.module, viewer->frame.address, &lookup.scopes);
  int result = variable_search(viewer->debugger, &viewer->frame, &lookup.scopes, name, &found);
  if (result != 0)
    return result;
  if (dwarf_hasattr(&found.die, DW_AT_bit_size))
    return ERROR(error, -ENOTSUP, "'%s' is a bit-field; try `sonde gdb`", name);
  if (!wants_address && !scalar_type_of(&found.die, &variable->type))
    return ERROR(error, -ENOTSUP,
                 "'%s' is not a number or pointer of up to 8 bytes; try `sonde gdb`", name);
  result = found_locate(&lookup, &found, &variable->location);
  if (result != 0)
    return ERROR(error, result, "cannot find '%s': %s", name, error->message);
  if (wants_address) {
    if (variable->location.kind != LOCATION_MEMORY)
      return ERROR(error, -EINVAL, "'%s' is not in memory", name);
    variable->type = (struct scalar_type){SCALAR_POINTER, sizeof(uint64_t)};
    variable->location.kind = LOCATION_VALUE;
  }
  bool is_in_register = variable->location.kind == LOCATION_REGISTER;
  variable->cpu_register =
      is_in_register ? register_by_dwarf(viewer->registers, variable->location.number) : NULL;
  if (is_in_register && !variable->cpu_register)
    return ERROR(error, -ENOTSUP, "'%s' is in a register that sonde cannot read", name);
  return 0;
}

// The agent recovers the general registers of any frame. The others are read as part of their set.
static int register_access(const struct viewer *viewer, const struct variable *variable,
                           uint64_t *bits, bool is_write) {
  const struct cpu_register *cpu_register = variable->cpu_register;
  struct debugger *debugger = viewer->debugger;
  size_t size = variable->type.size;
  struct local local = {sonde_DebugLocalKind_DEBUG_REGISTER, viewer->tid, viewer->frame_number,
                        cpu_register->dwarf};
  if (cpu_register->dwarf <= debugger->cpu->pc)
    return is_write ? debugger_set(debugger, local, bits, size)
                    : debugger_register(debugger, local.tid, local.frame, local.number, bits);
  if (viewer->frame_number)
    return ERROR(&debugger->error, -ENOENT, "%s is known only in the innermost frame",
                 cpu_register->name);
  local.kind = sonde_DebugLocalKind_DEBUG_REGISTER_SET;
  local.number = cpu_register->set;
  uint8_t set[REGISTER_SET_BYTES] = {0}, value[UINT8_MAX];
  ssize_t got = debugger_get(debugger, local, set, sizeof set);
  if (got < 0)
    return (int)got;
  register_load(cpu_register, set, value);
  if (!is_write) {
    memcpy(bits, value, size);
    return 0;
  }
  memcpy(value, bits, size);
  register_store(cpu_register, set, value);
  return debugger_set(debugger, local, set, (size_t)got);
}

int variable_read(const struct viewer *viewer, const struct variable *variable, uint64_t *bits) {
  const struct location *location = &variable->location;
  *bits = location->kind == LOCATION_VALUE ? location->number : 0;
  if (location->kind == LOCATION_MEMORY)
    return debugger_read(viewer->debugger, location->number, bits, variable->type.size);
  return location->kind == LOCATION_VALUE ? 0 : register_access(viewer, variable, bits, false);
}

int variable_write(const struct viewer *viewer, const struct variable *variable, uint64_t bits) {
  const struct location *location = &variable->location;
  if (location->kind == LOCATION_VALUE)
    return ERROR(&viewer->debugger->error, -EINVAL,
                 "the compiler keeps that value nowhere, so it cannot be changed");
  if (location->kind == LOCATION_REGISTER)
    return register_access(viewer, variable, &bits, true);
  return debugger_set(viewer->debugger, (struct local){.address = location->number}, &bits,
                      variable->type.size);
}
