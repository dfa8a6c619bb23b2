// The modules that a session has been told of, and may therefore read. They stay open until the
// session closes, because a client finishes naming after its capture has ended.
#pragma once

#include "modules/module.h"
#include "sonde/backend.h"

struct grants;

// A new reference to the grants of an open session, or NULL when out of memory.
struct grants *grants_for_session(const struct sonde_session *session);
void grants_unref(struct grants *grants);
// Drops the session's own reference.
void grants_session_closed(const struct sonde_session *session);

// Replaces any other module with the same id.
int grants_add(struct grants *grants, struct module *module);
struct module *grants_find(const struct sonde_session *session, uint32_t module_id);
