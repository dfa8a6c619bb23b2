// Each runtime's descriptor, defined in its folder.
#pragma once

#include "runtimes/runtime.h"

extern const struct runtime hotspot_runtime, php_runtime, python_runtime, ruby_runtime, v8_runtime;
