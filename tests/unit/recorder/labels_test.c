#include "base/text.h"
#include "process/cgroup.h"
#include "profile/labels.h"
#include <criterion/criterion.h>

#define ID "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

Test(labels, a_cgroup_gives_its_container_and_its_unit) {
  static const char *const cases[][3] = {
      {"", "", ""},
      {"/system.slice", "", ""},
      {"/system.slice/nginx.service", "", "nginx.service"},
      {"/system.slice/system-getty.slice/getty@tty1.service/below.scope", "", "getty@tty1.service"},
      {"/user.slice/user-1000.slice/user@1000.service/app.slice/web.service", "", "web.service"},
      {"/docker/" ID, ID, ""},
      {"/docker/" ID "/system.slice/inner.service", ID, ""},
      {"/system.slice/docker-" ID ".scope", ID, "docker-" ID ".scope"},
      {"/kubepods.slice/kubepods-pod1.slice/cri-containerd-" ID ".scope", ID,
       "cri-containerd-" ID ".scope"},
      {"/system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:" ID, ID,
       "containerd.service"},
      {"/machine.slice/libpod-conmon-" ID ".scope", "", "libpod-conmon-" ID ".scope"},
      {"/a" ID, "", ""},
  };
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    struct cgroup_labels labels = cgroup_labels(cases[i][0]);
    cr_expect_str_eq(labels.container_id, cases[i][1], "%s", cases[i][0]);
    cr_expect_str_eq(labels.unit, cases[i][2], "%s", cases[i][0]);
  }
}

Test(labels, the_unified_hierarchy_comes_first_unless_it_is_unused) {
  static const char *const cases[][2] = {
      {"0::/\n", ""},
      {"0::/a:b (deleted)\n", "/a:b"},
      {"2:memory:/m\n1:name=systemd:/s\n0::/u\n", "/u"},
      {"3:perf_event:/p\n2:memory:/m\n1:name=systemd:/s\n0::/\n", "/s"},
      {"0::/cut-short", ""},
  };
  for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
    char text[128];
    TEXT_COPY(text, cases[i][0]);
    cr_expect_str_eq(cgroup_path_parse(text), cases[i][1], "%s", cases[i][0]);
  }
}
