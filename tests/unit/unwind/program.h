// Builds the workout fixture in a folder of the test's own.
#pragma once

// Runs `command` with the fixture's sources in $SOURCES, in a folder where it must leave a file
// called `program`. Returns that file's path.
const char *program_build(const char *command);

// The path of another file in that folder, valid until the next call.
const char *program_neighbour(const char *name);

void program_remove(void);
