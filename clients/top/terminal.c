#include "top/terminal.h"

#include "base/file.h"
#include "base/text.h"
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>

// The alternate screen, with no cursor and no wrapping of lines; and the reverse.
#define TAKE_SCREEN "\033[?1049h\033[?25l\033[?7l"
#define RETURN_SCREEN "\033[m\033[?7h\033[?25h\033[?1049l"

// SIGINT, SIGTERM and SIGHUP end the capture in order, and so need nothing here.
static const int caught[] = {SIGTSTP, SIGQUIT, SIGABRT, SIGSEGV, SIGBUS,  SIGFPE,
                             SIGILL,  SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGTRAP};

static struct {
  int fd, error_fd; // what standard output and standard error were
  bool is_entered, has_keys;
  struct termios original;
  struct sigaction actions[ARRAY_SIZE(caught)];
  volatile sig_atomic_t was_resumed;
  struct terminal_size size;
  char typed[64];
  size_t typed_at;
} terminal;

void terminal_disconnect_streams(int first_fd) {
  AUTO_CLOSE int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
  for (int fd = first_fd; nothing >= 0 && fd <= STDERR_FILENO; fd++)
    if (isatty(fd))
      dup2(nothing, fd);
}

static void screen_take(void) {
  struct termios raw = terminal.original;
  raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
  raw.c_oflag |= OPOST | ONLCR;
  raw.c_cc[VMIN] = 1;
  raw.c_cc[VTIME] = 0;
  tcsetattr(terminal.fd, TCSANOW, &raw);
  file_write_all(terminal.fd, TAKE_SCREEN, strlen(TAKE_SCREEN));
}

static void screen_return(void) {
  file_write_all(terminal.fd, RETURN_SCREEN, strlen(RETURN_SCREEN));
  tcsetattr(terminal.fd, TCSANOW, &terminal.original);
}

// Lets the signal do what it would have done, with the terminal as the shell expects it.
static void on_signal(int number) {
  int saved_errno = errno;
  size_t index = 0;
  while (caught[index] != number)
    index++;
  screen_return();
  struct sigaction ours;
  sigaction(number, &terminal.actions[index], &ours);
  raise(number);
  sigaction(number, &ours, NULL);
  screen_take();
  terminal.was_resumed = 1;
  errno = saved_errno;
}

int terminal_enter(void) {
  AUTO_CLOSE int fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
  AUTO_CLOSE int error_fd = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
  if (fd < 0 || error_fd < 0 || tcgetattr(fd, &terminal.original) < 0)
    return -errno;
  terminal.fd = fd_take(&fd);
  terminal.error_fd = fd_take(&error_fd);
  terminal.is_entered = true;
  terminal.has_keys = isatty(STDIN_FILENO);
  terminal_disconnect_streams(STDOUT_FILENO);
  struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_NODEFER | SA_RESTART};
  for (size_t i = 0; i < ARRAY_SIZE(caught); i++)
    sigaction(caught[i], &action, &terminal.actions[i]);
  screen_take();
  return 0;
}

void terminal_leave(void) {
  if (!terminal.is_entered)
    return;
  terminal.is_entered = false;
  screen_return();
  for (size_t i = 0; i < ARRAY_SIZE(caught); i++)
    sigaction(caught[i], &terminal.actions[i], NULL);
  dup2(terminal.fd, STDOUT_FILENO);
  dup2(terminal.error_fd, STDERR_FILENO);
  fd_close(&terminal.fd);
  fd_close(&terminal.error_fd);
}

struct terminal_size terminal_size(void) {
  struct winsize size = {0};
  ioctl(terminal.is_entered ? terminal.fd : STDOUT_FILENO, TIOCGWINSZ, &size);
  return (struct terminal_size){size.ws_row ? size.ws_row : 24U, size.ws_col ? size.ws_col : 80U};
}

bool terminal_needs_redraw(void) {
  struct terminal_size size = terminal_size();
  bool has_changed = terminal.was_resumed || size.rows != terminal.size.rows ||
                     size.columns != terminal.size.columns;
  terminal.was_resumed = 0;
  terminal.size = size;
  return has_changed;
}

void terminal_draw(const struct buffer *lines) {
  // A line break on the last row would scroll the screen.
  size_t size = 0;
  for (size_t rows = terminal_size().rows; size < lines->size; size++)
    if (lines->data[size] == '\n' && --rows == 0)
      break;
  AUTO_BUFFER struct buffer frame = {0};
  buffer_append_text(&frame, "\033[H");
  buffer_append(&frame, lines->data, size);
  buffer_append_text(&frame, size == lines->size ? "\033[J" : "");
  file_write_all(terminal.fd, frame.data, frame.size);
}

int terminal_key_fd(void) {
  return terminal.is_entered && terminal.has_keys ? STDIN_FILENO : -1;
}

void terminal_read(void) {
  ssize_t got = read(STDIN_FILENO, terminal.typed, sizeof terminal.typed - 1);
  terminal.has_keys = got > 0 || (got < 0 && (errno == EINTR || errno == EAGAIN));
  terminal.typed[MAX(got, 0)] = 0;
  terminal.typed_at = 0;
}

int terminal_next_key(void) {
  static const struct {
    const char *ending;
    int key;
  } sequences[] = {{"A", KEY_UP},         {"B", KEY_DOWN}, {"5~", KEY_PAGE_UP},
                   {"6~", KEY_PAGE_DOWN}, {"H", KEY_HOME}, {"1~", KEY_HOME}};
  const char *text = terminal.typed + terminal.typed_at;
  if (text[0] != '\033' || (text[1] != '[' && text[1] != 'O')) {
    terminal.typed_at += text[0] != 0;
    return (unsigned char)text[0];
  }
  // The last letter of a sequence that means nothing here must not pass for a key.
  size_t length = 2 + strspn(text + 2, "0123456789;");
  terminal.typed_at += length + (text[length] != 0);
  for (size_t i = 0; i < ARRAY_SIZE(sequences); i++)
    if (text_starts_with(text + 2, sequences[i].ending))
      return sequences[i].key;
  return '\033';
}
