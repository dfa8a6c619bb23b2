backends += declare_dependency(
  dependencies: [process, stream],
  link_with: static_library('launcher', 'launcher.c', dependencies: [process, stream]))
