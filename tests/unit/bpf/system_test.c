#include "backends/sampler/bpf/sizing.h"
#include "ebpf/system.h"

#include <criterion/criterion.h>

static uint64_t total_bytes(struct bpf_wishes wishes) {
  struct bpf_sizes sizes = bpf_sizes_choose(&wishes);
  cr_expect_eq(sizes.ring_bytes & (sizes.ring_bytes - 1), 0);
  cr_expect_eq(sizes.workspace_count & (sizes.workspace_count - 1), 0);
  return sizes.ring_bytes + sizes.map_bytes;
}

Test(sizing, buffers_leave_room_for_the_agent_on_2_and_on_256_cpus) {
  cr_expect_leq(total_bytes((struct bpf_wishes){2, 999, UINT64_MAX}), 2 * MIB);
  cr_expect_leq(total_bytes((struct bpf_wishes){256, 999, UINT64_MAX}), 12 * MIB);
  cr_expect_leq(total_bytes((struct bpf_wishes){256, 99999, UINT64_MAX}), 12 * MIB);
}

Test(sizing, the_ring_grows_with_the_rate) {
  struct bpf_sizes slow = bpf_sizes_choose(&(struct bpf_wishes){1, 1, UINT64_MAX});
  cr_expect_geq(slow.ring_bytes, MIB);
  cr_expect_gt(bpf_sizes_choose(&(struct bpf_wishes){2, 9999, UINT64_MAX}).ring_bytes,
               slow.ring_bytes);
}

Test(sizing, any_budget_above_the_least_is_kept) {
  for (uint32_t cpus = 1; cpus <= 1024; cpus *= 4) {
    uint64_t least = total_bytes((struct bpf_wishes){cpus, 999, 0});
    for (uint64_t most = least; most < 32 * MIB; most += 100 * KIB)
      cr_expect_leq(total_bytes((struct bpf_wishes){cpus, 999, most}), most);
  }
}

Test(version, kernels_that_are_too_old_or_can_deadlock_are_refused) {
  static const struct {
    const char *release, *version;
    bool is_accepted;
  } kernels[] = {
      {"5.15.0-91-generic", "#101-Ubuntu SMP", false},
      {"6.1.0-9-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.27-1 (2023-05-08)", false},
      {"6.1.0-10-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.38-1 (2023-07-14)", true},
      {"6.1.35", "#1 SMP", false},
      {"6.1.36+", "#1 SMP", true},
      {"6.2.0-39-generic", "#40-Ubuntu SMP", false},
      {"6.12.9+deb13-arm64", "#1 SMP Debian 6.12.9-1", true},
      {"7.0-rc1", "#1", true},
      {"", "", false},
  };
  for (size_t i = 0; i < ARRAY_SIZE(kernels); i++) {
    struct error error;
    cr_expect_eq(bpf_system_check_version(kernels[i].release, kernels[i].version, &error) == 0,
                 kernels[i].is_accepted, "%s", kernels[i].release);
  }
}
