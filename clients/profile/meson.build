client_profile_dependencies = [libsonde, symbols, cc.find_library('m')]
client_profile = declare_dependency(
  dependencies: client_profile_dependencies,
  link_with: static_library('client-profile',
    'aggregate.c', 'amount.c', 'call_frames.c', 'call_tree.c', 'calls.c', 'comparison.c', 'copier.c',
    'decoder.c', 'filter.c', 'fold.c', 'function_detail.c', 'heap_profile.c', 'labels.c', 'memory_limit.c', 'merge.c',
    'profile.c', 'ranking.c', 'recording.c', 'resymbolizer.c', 'sample_table.c', 'sample_totals.c',
    'sources.c', 'spelling.c', 'symbolizer.c',
    'meanwhile.c', 'stack_frames.c', 'wait_groups.c', 'wait_kind.c', 'wait_table.c',
    dependencies: client_profile_dependencies))
