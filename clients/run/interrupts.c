#include "run/interrupts.h"

#include "base/clock.h"
#include <errno.h>
#include <sys/eventfd.h>

enum {
  // Tools such as timeout(1) signal the process and then its group.
  SAME_REQUEST_MS = 500
};

static struct interrupts interrupts = {.fd = -1};

static void on_signal(int number, siginfo_t *info, void *context UNUSED) {
  static uint64_t first_ns;
  int saved_errno = errno;
  if (!interrupts.signal) {
    first_ns = clock_now_ns();
    interrupts.from_terminal = info->si_code == SI_KERNEL;
    interrupts.signal = number;
    eventfd_write(interrupts.fd, 1);
  } else if (clock_now_ns() - first_ns > SAME_REQUEST_MS * NS_PER_MS) {
    interrupts.insisted++;
  }
  errno = saved_errno;
}

const struct interrupts *interrupts_catch(void) {
  if (interrupts.fd >= 0)
    return &interrupts;
  interrupts.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART},
                   hangup;
  sigfillset(&action.sa_mask);
  sigaction(SIGINT, &action, NULL);
  sigaction(SIGTERM, &action, NULL);
  // nohup(1) asks for the capture to go on.
  if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN)
    sigaction(SIGHUP, &action, NULL);
  signal(SIGPIPE, SIG_IGN);
  return &interrupts;
}
