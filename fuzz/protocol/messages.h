// Builds protobuf messages from nanopb's descriptors, with values that the script chooses.
#pragma once

#include "base/cursor.h"
#include "fuzz/protocol/kernel/kernel.h"
#include <pb.h>

// A NULL type is an empty message.
void message_build(struct bytes *out, const pb_msgdesc_t *type, struct cursor *script);
// Keeps the values of a message from the agent, such as ids, for later messages to use.
void message_remember(const uint8_t *bytes, size_t size);
void messages_forget(void);
// Whether the bytes are a message of that type.
bool message_is_sound(const pb_msgdesc_t *type, const uint8_t *bytes, size_t size);
// One byte is a small number, a boundary or a remembered value, or it says that more follow.
uint64_t script_number(struct cursor *script);
