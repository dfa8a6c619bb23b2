#include "debug/variables.h"

#include "debug/places.h"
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

static bool scope_find(Dwarf_Die *scope, const char *name, unsigned depth, Dwarf_Die *found) {
  Dwarf_Die child;
  for (DWARF_CHILDREN(child, scope)) {
    int tag = dwarf_tag(&child);
    if ((tag == DW_TAG_variable || tag == DW_TAG_formal_parameter) &&
        !dwarf_hasattr(&child, DW_AT_declaration) && dwarf_is_named(&child, name)) {
      *found = child;
      return true;
    }
    if (tag == DW_TAG_namespace && depth < LIMIT_DEBUG_SCOPES &&
        scope_find(&child, name, depth + 1, found))
      return true;
  }
  return false;
}

// An inlined copy leaves out what was optimized away, which still hides an outer namesake.
static bool local_find(struct scopes *scopes, const char *name, Dwarf_Die *found) {
  for (size_t i = scopes->count; i-- > 0;) {
    Dwarf_Attribute attribute;
    Dwarf_Die origin;
    if (scope_find(&scopes->dies[i], name, 0, found) ||
        (dwarf_formref_die(dwarf_attr(&scopes->dies[i], DW_AT_abstract_origin, &attribute),
                           &origin) &&
         scope_find(&origin, name, 0, found)))
      return true;
  }
  return false;
}

static bool global_find(struct lookup *lookup, struct debug_module *module, const char *name,
                        Dwarf_Die *found) {
  Dwarf_Die root;
  Dwarf *dwarf = module && module->is_loaded ? debug_module_dwarf(module) : NULL;
  lookup->module = module;
  for (Dwarf_CU *unit = NULL; dwarf_next_root(dwarf, &unit, &root);)
    if (scope_find(&root, name, 0, found))
      return true;
  return false;
}

static bool lookup_find(struct lookup *lookup, const char *name, Dwarf_Die *found) {
  const struct debugger *debugger = lookup->viewer->debugger;
  const struct debug_frame *frame = &lookup->viewer->frame;
  scopes_at(frame->module, frame->address, &lookup->scopes);
  lookup->module = frame->module;
  if (local_find(&lookup->scopes, name, found) ||
      global_find(lookup, debugger_program(debugger), name, found) ||
      global_find(lookup, frame->module, name, found))
    return true;
  for (size_t i = 0; i < debugger->module_count; i++)
    if (global_find(lookup, debugger->modules[i], name, found))
      return true;
  return false;
}

static bool type_of(Dwarf_Die *die, Dwarf_Die *type) {
  Dwarf_Attribute attribute;
  return dwarf_formref_die(dwarf_attr_integrate(die, DW_AT_type, &attribute), type) &&
         dwarf_peel_type(type, type) == 0;
}

static bool scalar_type_of(Dwarf_Die *variable, struct scalar_type *scalar) {
  Dwarf_Die type;
  Dwarf_Attribute attribute;
  Dwarf_Word encoding = 0;
  if (!type_of(variable, &type) ||
      (dwarf_tag(&type) == DW_TAG_enumeration_type && !type_of(&type, &type)))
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
  Dwarf_Die die;
  if (!lookup_find(&lookup, name, &die))
    return ERROR(error, -ENOENT, "there is no variable '%s' here, or no debug info for it", name);
  if (!wants_address && !scalar_type_of(&die, &variable->type))
    return ERROR(error, -ENOTSUP,
                 "'%s' is not a number or pointer of up to 8 bytes; try `sonde gdb`", name);
  int result = lookup_locate(&lookup, &die, DW_AT_location, &variable->location);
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
  if (cpu_register->dwarf <= REGISTER_PC)
    return is_write ? debugger_set(debugger, local, bits, size)
                    : debugger_register(debugger, local.tid, local.frame, local.number, bits);
  if (viewer->frame_number)
    return ERROR(&debugger->error, -ENOENT, "%s is not saved across calls", cpu_register->name);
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
