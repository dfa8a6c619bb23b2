// A backend for the parts of the backend interface that no built-in one uses to the full.
#pragma once

#include "sonde/backend.h"

extern const struct sonde_backend specimen_backend;

// Offers the registry a descriptor with the flaws that `flaws` has bits for, and checks its answer.
void specimen_register_flawed(uint8_t flaws);
