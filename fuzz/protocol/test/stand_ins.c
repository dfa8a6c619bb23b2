#include "fuzz/protocol/plugin.h"
#include <string.h>
#include <sys/statvfs.h>

STAND_IN(int, statvfs64, const char *path UNUSED, struct statvfs64 *disk) {
  *disk = (struct statvfs64){.f_bsize = 4096, .f_blocks = 100};
  return call_fails() ? -1 : 0;
}

void plugin_populate(void) {
  node_store("/etc/faulty", "on\n");
}

uint32_t plugin_rights(const char *method) {
  return strcmp(method, "Erase") == 0 ? SONDE_RIGHT_EXECUTE : SONDE_RIGHT_STATUS;
}
