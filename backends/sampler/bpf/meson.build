bpf_skeletons = []
foreach name : ['layout', 'runtimes', 'sampler']
  object = custom_target(input: 'programs' / name + '.bpf.c', output: name + '.bpf.o',
    depfile: name + '.bpf.d', command: bpf_compile)
  bpf_skeletons += custom_target(input: object, output: name + '.skeleton.inc', capture: true,
    command: [bpf_generate, name])
endforeach

bpf_sources = files('decoder.c', 'events.c', 'feed.c', 'loader.c', 'members.c', 'ring.c',
  'sizing.c', 'source.c') + bpf_skeletons
