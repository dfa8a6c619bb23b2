// The parts of the JIT harness, each in a file with its own stand-ins.
#pragma once

#include "fuzz/harness.h"

void run_eh_frame(const uint8_t *data, size_t size);
void run_linker(const uint8_t *data, size_t size);
void run_objects(const uint8_t *data, size_t size);
void run_relay(const uint8_t *data, size_t size);
