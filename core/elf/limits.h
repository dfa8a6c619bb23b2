// Limits of the ELF reader.
#pragma once

#include "base/macros.h"

// Program headers in one file.
#define LIMIT_ELF_SEGMENT_COUNT 1024U
// Section headers searched for a name.
#define LIMIT_ELF_SECTION_COUNT 1024U
// The start of the table of section names that is searched.
#define LIMIT_ELF_SECTION_NAMES_BYTES (64 * KIB)
// Note segments searched for a build id.
#define LIMIT_ELF_NOTE_COUNT 16U
// The start of each note segment that is searched.
#define LIMIT_ELF_NOTE_BYTES (4 * KIB)
// File contents that a block cache holds.
#define LIMIT_BLOCK_CACHE_BYTES (512 * KIB)
