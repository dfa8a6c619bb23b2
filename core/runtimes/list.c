#include "runtimes/list.h"

#include "runtimes/descriptors.h"

static const struct runtime *const runtimes[RUNTIME_KIND_COUNT] = {
    [RUNTIME_PYTHON] = &python_runtime, [RUNTIME_HOTSPOT] = &hotspot_runtime,
    [RUNTIME_V8] = &v8_runtime,         [RUNTIME_RUBY] = &ruby_runtime,
    [RUNTIME_PHP] = &php_runtime,
};

const struct runtime *runtime_of_kind(enum runtime_kind kind) {
  return kind < RUNTIME_KIND_COUNT ? runtimes[kind] : NULL;
}
