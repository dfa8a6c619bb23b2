probe_skeletons = []
foreach name : ['heap', 'latency']
  object = custom_target(input: name / name + '.bpf.c', output: name + '.bpf.o',
    depfile: name + '.bpf.d', command: bpf_compile)
  probe_skeletons += custom_target(input: object, output: name + '.skeleton.inc', capture: true,
    command: [bpf_generate, name])
endforeach

probe = declare_dependency(
  dependencies: profile,
  link_with: static_library('probe',
    'code_file.c', 'earning.c', 'exits.c', 'files.c', 'governor.c', 'groups.c', 'holds.c', 'links.c', 'probe.c',
    'prober.c', 'program.c', 'reach.c', 'references.c', 'setjmps.c', 'switches.c',
    'uprobe.c',
    'heap/allocators.c', 'heap/blocks.c', 'heap/events.c', 'heap/glibc.c', 'heap/heap.c',
    'heap/inspect.c', 'heap/inspections.c', 'heap/jemalloc.c', 'heap/loader.c', 'heap/reader.c',
    'heap/touches.c', 'heap/windows.c',
    'latency/callers.c', 'latency/latency.c', 'latency/load.c', 'latency/search.c',
    'latency/sites.c',
    probe_skeletons,
    dependencies: profile))
backends += probe
