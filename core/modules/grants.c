#include "modules/grants.h"

#include "base/table.h"
#include <errno.h>

struct grants {
  unsigned references;
  struct table modules;
};

static struct table by_session;

struct grants *grants_for_session(const struct sonde_session *session) {
  struct grants *grants = table_get(&by_session, (uintptr_t)session);
  if (!grants) {
    grants = calloc(1, sizeof *grants);
    if (!grants || table_put(&by_session, (uintptr_t)session, grants) < 0) {
      free(grants);
      return NULL;
    }
    grants->references = 1;
  }
  grants->references++;
  return grants;
}

void grants_unref(struct grants *grants) {
  if (!grants || --grants->references)
    return;
  TABLE_FOR_EACH (entry, &grants->modules)
    module_unref(entry->value);
  table_free(&grants->modules);
  free(grants);
}

void grants_session_closed(const struct sonde_session *session) {
  grants_unref(table_remove(&by_session, (uintptr_t)session));
  if (!by_session.count)
    table_free(&by_session);
}

int grants_add(struct grants *grants, struct module *module) {
  struct module *before = table_get(&grants->modules, module->id);
  if (before == module)
    return 0;
  if (table_put(&grants->modules, module->id, module) < 0)
    return -ENOMEM;
  module_ref(module);
  module_unref(before);
  return 0;
}

struct module *grants_find(const struct sonde_session *session, uint32_t module_id) {
  const struct grants *grants = table_get(&by_session, (uintptr_t)session);
  return grants ? table_get(&grants->modules, module_id) : NULL;
}
