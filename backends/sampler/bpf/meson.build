bpf_skeletons = []
# A skeleton's name, its source, and flags.
bpf_objects = []
foreach name : ['faults', 'layout', 'sampler', 'waits']
  bpf_objects += [[name, name, []]]
endforeach
foreach name : ['php', 'python', 'ruby', 'v8']
  bpf_objects += [[name, 'runtimes', ['-DRUNTIME_KIND=RUNTIME_' + name.to_upper()]]]
endforeach
foreach each : bpf_objects
  name = each[0]
  object = custom_target(input: 'programs' / each[1] + '.bpf.c', output: name + '.bpf.o',
    depfile: name + '.bpf.d', command: bpf_compile + each[2])
  bpf_skeletons += custom_target(input: object, output: name + '.skeleton.inc', capture: true,
    command: [bpf_generate, name])
endforeach

bpf_sources = files('decoder.c', 'events.c', 'feed.c', 'loader.c', 'members.c', 'ring.c',
  'runtime_loader.c', 'sizing.c', 'source.c', 'wait_programs.c', 'waits.c') + bpf_skeletons
