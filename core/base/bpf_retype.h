// Loads a skeleton's program as a uprobe's, whatever it was compiled as. A program can only jump to
// one of its own type, and a second copy of each would be a tenth of the agent. For a helper.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Until it is called with NULL, the programs whose names begin so are loaded for this attach type.
void bpf_retype_programs(const char *name, uint32_t attach_type);
// The same for any type of program that needs no attach type.
void bpf_retype_programs_as(const char *name, uint32_t type);
// Changes the data of a skeleton's loader.
void bpf_retype_apply(uint8_t *data, size_t size);
