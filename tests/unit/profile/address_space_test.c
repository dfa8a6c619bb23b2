#include "profile/address_space.h"
#include <criterion/criterion.h>

// A file that does not exist still makes a module, which is all that these tests need.
static void map(struct address_space **space, uint64_t start, uint64_t end, const char *path) {
  struct proc_mapping mapping = {start, end, .inode = (uint64_t)path[0] ? (uint64_t)path[1] : 0,
                                 .path = path};
  helper_calls_run_in_place();
  cr_assert_eq(address_space_map(space, &(struct fs_view){0}, &mapping), 0);
}

static const char *path_at(struct address_space *space, uint64_t address) {
  const struct region *region = address_space_find(space, address);
  return !region ? "nothing" : region->module ? region->module->path : "anonymous";
}

Test(address_space, a_mapping_splits_what_it_lands_in_and_keeps_the_offsets) {
  struct address_space *space = NULL;
  map(&space, 0x1000, 0x9000, "/a-missing");
  map(&space, 0x3000, 0x4000, "");
  cr_assert_str_eq(path_at(space, 0x2fff), "/a-missing");
  cr_assert_str_eq(path_at(space, 0x3000), "anonymous");
  cr_assert_str_eq(path_at(space, 0x4000), "/a-missing");
  cr_assert_eq(address_space_find(space, 0x4000)->offset, 0x3000);
  cr_assert_str_eq(path_at(space, 0x9000), "nothing");

  map(&space, 0x2000, 0x8000, "/b-missing");
  cr_assert_str_eq(path_at(space, 0x3000), "/b-missing");
  cr_assert_eq(address_space_find(space, 0x8000)->offset, 0x7000);
  address_space_unref(space);
  cr_assert_eq(module_count(), 0);
}

Test(address_space, a_childs_change_does_not_reach_its_parent) {
  struct address_space *parent = NULL;
  map(&parent, 0x1000, 0x2000, "/a-missing");
  struct address_space *child = address_space_ref(parent);
  map(&child, 0x1000, 0x2000, "/b-missing");
  cr_assert_str_eq(path_at(parent, 0x1000), "/a-missing");
  cr_assert_str_eq(path_at(child, 0x1000), "/b-missing");
  address_space_unref(parent);
  address_space_unref(child);
}

Test(address_space, a_maps_line_keeps_the_spaces_in_its_path) {
  char line[] = "7f00-8f00 r-xp 00002000 fe:01 42      /opt/my app (deleted)";
  struct proc_mapping mapping;
  cr_assert(proc_mapping_parse(line, &mapping));
  cr_assert(mapping.executable && mapping.offset == 0x2000 && mapping.inode == 42);
  cr_assert_str_eq(mapping.path, "/opt/my app (deleted)");
  cr_assert_not(proc_mapping_parse((char[]){"7f00-8f00 r-"}, &mapping));
}
