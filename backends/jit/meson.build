jit_relay_sources = files('control.c', 'ending.c', 'jit.c', 'relay.c', 'session.c', 'settings.c')
backends += declare_dependency(
  dependencies: [process, stream],
  link_with: static_library('jit', jit_relay_sources, 'system.c', dependencies: [process, stream]))

# Sanitizers cannot live within the executor's limits, so it shares sources, not libraries.
jit_executor = {
  'sources': [schema_sources, schema_headers, files(
    'executor/blocks.c', 'executor/calls.c', 'executor/crash.c', 'executor/eh_frame.c', 'executor/frames.c',
    'executor/image.c', 'executor/image_file.c', 'executor/lazy.c', 'executor/main.c',
    'executor/memory.c', 'executor/names.c', 'executor/sandbox.c', 'executor/server.c',
    'executor/state.c',
    'executor' / host_machine.cpu_family() + '.c',
    '../../core/base/array.c', '../../core/base/buffer.c', '../../core/base/error.c',
    '../../core/base/file.c', '../../core/base/hash.c', '../../core/base/table.c',
    '../../core/base/text.c',
    '../../core/elf/block_cache.c', '../../core/elf/cfi_entry.c', '../../core/elf/elf_file.c',
    '../../core/elf/source.c', '../../core/process/confine.c')],
  'include_directories': includes,
  # Without -fPIC, `stderr` and its like are copied into the program, which is further from the
  # code's blocks than an object compiled with gcc's defaults can reach.
  'c_args': ['-fPIC', '-fasynchronous-unwind-tables',
    get_option('fuzz') ? ['-fno-sanitize=all', '-Wno-unused-command-line-argument'] : []],
  # C++ code looks for its frames in the shared unwinder, so they must be registered there.
  'link_args': '-shared-libgcc',
  'dependencies': [nanopb, dependency('dl'), dependency('threads')],
  'override_options': ['b_sanitize=none'],
}
