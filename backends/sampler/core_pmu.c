#include "backends/sampler/core_pmu.h"

#include "base/file.h"
#include "base/text.h"
#include "process/procfs.h"
#include <dirent.h>

// Limit: kinds of core in one machine. Past it: the others get no hardware events.
#define LIMIT_CORE_PMUS 8U

#define PMU_FOLDER "/sys/bus/event_source/devices"

static struct core_pmu {
  int type;
  struct cpu_list cpus;
} pmus[LIMIT_CORE_PMUS];
static size_t pmu_count;
static bool is_listed;

static bool pmu_read(const char *name, struct core_pmu *pmu) {
  char text[LIMIT_CPUS * sizeof "9999"];
  if (file_read_text(text, sizeof text, PMU_FOLDER "/%s/cpus", name) < 0)
    return false;
  if (cpu_list_parse(text, &pmu->cpus) < 0) // it is empty while they are all offline
    pmu->cpus = (struct cpu_list){0};
  if (file_read_text(text, sizeof text, PMU_FOLDER "/%s/type", name) <= 0)
    return false;
  pmu->type = (int)strtol(text, NULL, 10);
  return pmu->type > 0;
}

static void pmus_list(void) {
  DIR *folder = opendir(PMU_FOLDER);
  if (!folder)
    return;
  is_listed = true;
  pmu_count = 0;
  for (const struct dirent *entry; pmu_count < LIMIT_CORE_PMUS && (entry = readdir(folder));)
    pmu_count += pmu_read(entry->d_name, &pmus[pmu_count]);
  closedir(folder);
}

static int pmu_find(unsigned cpu) {
  if (pmu_count < 2)
    return -ENOENT;
  for (size_t i = 0; i < pmu_count; i++)
    if (cpu_list_has(&pmus[i].cpus, cpu))
      return pmus[i].type;
  return -ENODEV;
}

int core_pmu_of(unsigned cpu) {
  if (!is_listed || pmu_find(cpu) == -ENODEV)
    pmus_list();
  return pmu_find(cpu);
}
