#include "formats/output.h"

#include "formats/ranking.h"
#include <inttypes.h>

void profile_print_hottest(const struct profile *profile, size_t rows, FILE *out) {
  AUTO_RANKING struct ranking ranking = {0};
  struct error error;
  if (ranking_build(&ranking, profile, NULL, &error) < 0) {
    fprintf(out, "Cannot list the functions: %s.\n", error.message);
    return;
  }
  fputs(ranking.count ? "   Self   Total  Function\n" : "No samples.\n", out);
  for (size_t i = 0; i < MIN(rows, ranking.count); i++) {
    const struct ranked_function *function = &ranking.functions[i];
    fprintf(out, "%6.1f%% %6.1f%%  %s\n", 100 * ranking_change(&ranking, function->self),
            100 * ranking_change(&ranking, function->total), function->frame->name);
  }
}
