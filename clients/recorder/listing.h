// Recorders, for people and as JSON.
#pragma once

#include "formats/json_builder.h"
#include "proto/recorder.pb.h"
#include <stdio.h>

void recorder_print(const sonde_Recorder *recorder, FILE *out);
// Appends an object to the array at the builder's root.
void recorder_add_json(const sonde_Recorder *recorder, struct json_builder *json);
