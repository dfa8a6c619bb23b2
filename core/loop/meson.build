liburing = [dependency('liburing', version: '>= 2.3').partial_dependency(compile_args: true),
  cc.find_library('uring')]
loop = declare_dependency(
  dependencies: [base, liburing],
  link_with: static_library('loop', 'epoll.c', 'job.c', 'loop.c', 'timer.c', 'uring.c',
    dependencies: [base, liburing]))
