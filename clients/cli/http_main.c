// sonde-http: the commands of `sonde` that need the HTTP and TLS libraries.
#include "cli/command.h"

extern const struct command serve_command, push_command;

int main(int argc, char **argv) {
  static const struct command *const commands[] = {&serve_command, &push_command};
  return command_main(commands, ARRAY_SIZE(commands), argc, argv);
}
