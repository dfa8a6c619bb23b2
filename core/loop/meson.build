liburing = dependency('liburing', version: '>= 2.3')
loop = declare_dependency(
  dependencies: [base, liburing],
  link_with: static_library('loop', 'job.c', 'loop.c', 'timer.c', dependencies: [base, liburing]))
