// Calls a method with an empty request, and writes its reply and its stream to standard output.
// Ctrl-C ends a stream in order. Runs on the agent that SONDE_HOST names, or on a private one.
//
//   cc call.c $(pkg-config --cflags --libs sonde)
//   ./a.out agent 1 | protoc -I "$(pkg-config --variable=protodir sonde)" proto/agent.proto
//     --decode=sonde.AgentStatus
#include <errno.h>
#include <signal.h>
#include <sonde/client.h>
#include <stdio.h>
#include <stdlib.h>

static volatile sig_atomic_t is_interrupted;

static void interrupt(int number) {
  is_interrupted = number;
}

static int receive(void *out, enum sonde_part part, const uint8_t *bytes, size_t size) {
  if ((part == SONDE_PART_REPLY || part == SONDE_PART_DATA) && fwrite(bytes, 1, size, out) != size)
    return -errno;
  return is_interrupted ? SONDE_STOP : 0;
}

int main(int argc, char **argv) {
  if (argc != 3) {
    fprintf(stderr, "Usage: %s SERVICE METHOD_NUMBER (libsonde %s)\n", argv[0], sonde_version());
    return 2;
  }
  struct sonde_client *client;
  struct sonde_error error;
  int result =
      sonde_client_connect(getenv("SONDE_HOST"), getenv("SONDE_TOKEN_FILE"), &client, &error);
  signal(SIGINT, interrupt);
  if (result == 0)
    result = sonde_client_call(client, argv[1], (uint16_t)strtoul(argv[2], NULL, 10), NULL, 0,
                               receive, stdout, &error);
  if (result < 0)
    fprintf(stderr, "%s\n", error.message);
  sonde_client_close(client);
  return result < 0;
}
