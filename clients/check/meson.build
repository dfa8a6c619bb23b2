sonde_dependencies += declare_dependency(
  dependencies: libsonde,
  link_with: static_library('check', 'call_rules.c', 'check.c', 'frame_rules.c', 'frames.c', 'hello_rules.c',
    'peer.c', 'requests.c', 'stream_rules.c', 'stress_rules.c', 'trial.c', dependencies: libsonde))
