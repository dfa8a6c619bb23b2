unit_tests += {'rights': {
  'sources': [files('rights_test.c'), sonded_sources],
  'c_args': [
    '-DRIGHTS_TABLE="@0@"'.format(meson.project_source_root() / 'tests/fixtures/rights.txt'),
    # Criterion has the main function.
    '-Dmain=sonded_main', '-Wno-missing-prototypes'],
  'dependencies': [session, profile, backends,
    declare_dependency(link_args: '-Wl,--wrap=registry_add,--wrap=recorder_service_configure')],
}}
