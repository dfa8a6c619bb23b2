#include "lib/deploy.h"

#include "base/text.h"
#include "lib/client.h"
#include "lib/static_agent.h"
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>

// Limit: that a host's shell prints during a deployment. Past it: `--deploy` fails.
#define LIMIT_DEPLOY_TEXT_BYTES (1 * MIB)

#define LINE_MARK "sonde-deploy "

static const uint8_t script[] = {
#include "clients/lib/deploy_sh.inc"
};

struct dialogue {
  int fd;
  bool has_answered;
  size_t heard_bytes;
  const uint8_t *unsent;
  size_t unsent_size;
  char line[512];
};

// One byte at a time, as what follows the last line is not ours.
static int byte_read(struct dialogue *dialogue, char *byte, struct error *error) {
  for (;;) {
    struct pollfd peer = {dialogue->fd, dialogue->unsent_size ? POLLIN | POLLOUT : POLLIN};
    // Before the first answer, a person may be typing a password for ssh or sudo.
    if (poll(&peer, 1, dialogue->has_answered ? (int)LIMIT_AGENT_SILENCE_MS : -1) == 0)
      return ERROR(error, -ETIMEDOUT, "it has stopped answering");
    if (peer.revents & POLLOUT) {
      ssize_t put =
          send(dialogue->fd, dialogue->unsent, dialogue->unsent_size, MSG_DONTWAIT | MSG_NOSIGNAL);
      // After a failure, reading will find the end.
      size_t gone = put >= 0 ? (size_t)put : errno == EAGAIN ? 0 : dialogue->unsent_size;
      dialogue->unsent += gone;
      dialogue->unsent_size -= gone;
    }
    ssize_t got = recv(dialogue->fd, byte, 1, MSG_DONTWAIT);
    if (got > 0)
      return ++dialogue->heard_bytes <= LIMIT_DEPLOY_TEXT_BYTES
                 ? 0
                 : ERROR(error, -EPROTO, "it has printed over %u bytes; is it a POSIX shell?",
                         LIMIT_DEPLOY_TEXT_BYTES);
    if (got == 0 || errno != EAGAIN)
      return ERROR(error, dialogue->has_answered ? -EPIPE : -ECONNRESET, "the connection was lost");
  }
}

static int line_read(struct dialogue *dialogue, struct error *error) {
  size_t length = 0;
  for (char byte = 0; byte != '\n';) {
    int result = byte_read(dialogue, &byte, error);
    if (result < 0)
      return result;
    if (byte != '\n' && length < sizeof dialogue->line - 1)
      dialogue->line[length++] = byte;
  }
  dialogue->line[length] = 0;
  return 0;
}

// Sends the bytes, and waits for the host's next word. Other lines are a login script's.
static int exchange(struct dialogue *dialogue, const void *bytes, size_t size, const char **answer,
                    struct error *error) {
  dialogue->unsent = bytes;
  dialogue->unsent_size = size;
  *answer = dialogue->line + strlen(LINE_MARK);
  do {
    int result = line_read(dialogue, error);
    if (result < 0)
      return result;
  } while (!text_starts_with(dialogue->line, LINE_MARK) || strcmp(*answer, "progress") == 0);
  dialogue->has_answered = true;
  if (strchr(*answer, '\r'))
    return ERROR(error, -EPROTO, "a terminal would spoil the agent's bytes; ask for none (no -t)");
  text_make_printable(dialogue->line);
  if (text_starts_with(*answer, "failed "))
    return ERROR(error, -EIO, "%s", *answer + strlen("failed "));
  return 0;
}

static int exchange_for(struct dialogue *dialogue, const void *bytes, size_t size,
                        const char *expected, struct error *error) {
  const char *answer;
  int result = exchange(dialogue, bytes, size, &answer, error);
  if (result == 0 && (strcmp(answer, expected) != 0 || dialogue->unsent_size))
    return ERROR(error, -EPROTO, "it answered '%s' out of turn", answer);
  return result;
}

static int upload(struct dialogue *dialogue, const struct buffer *agent, struct error *error) {
  // So that no other user of the host can prepare a file of that name.
  uint8_t secret[12];
  char digits[2 * sizeof secret + 1], offer[64];
  if (getrandom(secret, sizeof secret, 0) != sizeof secret)
    return ERROR(error, -errno, "cannot get random bytes: %m");
  text_from_bytes_hex(digits, secret, sizeof secret);
  snprintf(offer, sizeof offer, "%zu %s\n", agent->size, digits);
  return exchange_for(dialogue, offer, strlen(offer), "send", error)
             ?: exchange_for(dialogue, agent->data, agent->size, "ready", error);
}

static int converse(struct dialogue *dialogue, struct error *error) {
  const char *answer;
  int result = exchange(dialogue, script, sizeof script, &answer, error);
  if (result < 0 || strcmp(answer, "ready") == 0)
    return result;
  if (!text_starts_with(answer, "machine "))
    return ERROR(error, -EPROTO, "it answered '%s' out of turn", answer);
  AUTO_BUFFER struct buffer agent = {0};
  return static_agent_read(answer + strlen("machine "), &agent, error)
             ?: upload(dialogue, &agent, error);
}

int deploy_agent(int fd, const char *host, struct error *error) {
  int result = converse(&(struct dialogue){fd}, error);
  return result < 0 ? ERROR(error, result, "cannot deploy to %.80s: %s", host, error->message) : 0;
}
