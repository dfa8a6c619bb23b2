#include "backends/debug/site_table.h"

#include "backends/debug/debug_system.h"

static const cpu_code trap = CPU_TRAP_CODE;

static bool code_read(int memory_fd, uint64_t address, cpu_code *code) {
  return debug_memory_read(memory_fd, address, code, sizeof *code) == sizeof *code;
}

static bool code_write(int memory_fd, uint64_t address, cpu_code code) {
  return debug_memory_write(memory_fd, address, &code, sizeof code) == sizeof code;
}

// The program may have rewritten or unmapped the code, so only a trap is ever replaced.
static void site_restore(const struct site *site, int memory_fd) {
  cpu_code code;
  if (code_read(memory_fd, site->address, &code) && code == trap)
    code_write(memory_fd, site->address, site->original);
}

void site_lift(struct site *site, int memory_fd) {
  if (site->is_inserted)
    site_restore(site, memory_fd);
  site->is_inserted = false;
}

void site_insert(struct site *site, int memory_fd) {
  if (!site->is_inserted && code_read(memory_fd, site->address, &site->original))
    site->is_inserted = code_write(memory_fd, site->address, trap);
}

void site_table_restore(const struct site_table *table, int memory_fd) {
  SITES_FOR_EACH(site, table) site_restore(site, memory_fd);
}

bool site_is_writable(const struct site *site, int memory_fd) {
  return code_write(memory_fd, site->address, site->original);
}
