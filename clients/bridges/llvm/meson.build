llvm_bridge_sources = files('cpu.c', 'padding.c', 'wire.c', 'wrappers.c')
llvm_bridge = declare_dependency(
  dependencies: jit_tools,
  link_with: static_library('llvm-bridge', llvm_bridge_sources, 'bridge.c', 'linker.c', 'program.c',
    dependencies: jit_tools))
sonde_dependencies += llvm_bridge
sonde_epc_sources = files('main.c')
