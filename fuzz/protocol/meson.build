target_image = custom_target('fuzz-target',
  input: 'kernel/target.S',
  output: 'target.elf',
  command: [cc.cmd_array(), '-nostdlib', '-static', '-Wl,--build-id,--eh-frame-hdr,-z,separate-code',
            '@INPUT@', '-o', '@OUTPUT@'])

protocol_headers = declare_dependency(include_directories: includes, sources: schema_headers)

# Only the agent's coverage should guide the fuzzer.
protocol_harness = static_library('protocol-harness',
  'accounts.c', 'agent.c', 'oracle.c', 'messages.c', 'mutator.c', 'peer.c', 'rights.c', 'script.c',
  'specimen.c',
  'kernel/descriptors.c', 'kernel/executor.c', 'kernel/files.c', 'kernel/helpers.c',
  'kernel/kernel.c', 'kernel/machine.c', 'kernel/memory.c', 'kernel/perf.c', 'kernel/programs.c',
  'kernel/queues.c', 'kernel/ring.c', 'kernel/tasks.c', 'kernel/tracing.c', target_image,
  c_args: ['-fno-sanitize=fuzzer-no-link', '-DTARGET_IMAGE="@0@"'.format(target_image.full_path())],
  dependencies: protocol_headers)

protocol_daemon = static_library('protocol-daemon',
  '../../core/daemon/agent_service.c', '../../core/daemon/backends.c',
  '../../core/daemon/connection.c', '../../core/daemon/process_list.c',
  '../../core/daemon/runtime_query.c',
  dependencies: protocol_headers)

pressure_folder = meson.project_source_root() / 'backends/examples/pressure'
protocol_plugin = static_library('protocol-plugin',
  '../../backends/examples/pressure/pressure.c',
  custom_target('pressure.pb',
    input: '../../backends/examples/pressure/pressure.proto',
    output: ['pressure.pb.c', 'pressure.pb.h'],
    command: [nanopb_generator, '--quiet', '-I', pressure_folder, '-D', '@OUTDIR@',
              pressure_folder / 'pressure.proto']),
  include_directories: includes)

# sonded stands for all of the agent's libraries.
sealed_agent = custom_target('sealed-agent',
  input: protocol_plugin,
  output: 'sealed-agent.o',
  depends: [sonded, protocol_harness, protocol_daemon],
  depend_files: 'allowed_imports.txt',
  command: [find_program('seal.py'), meson.project_build_root(), '@OUTPUT@', '@INPUT@'])

harnesses += {'protocol': {
  'sources': sealed_agent,
  'dependencies': declare_dependency(link_whole: protocol_harness, dependencies: [zlib, zstd]),
}}

# The test compiles these itself. They are here for the compiler's warnings and for clang-tidy.
static_library('protocol-faulty', 'test/faulty.c', 'test/stand_ins.c',
  dependencies: protocol_headers)

if get_option('b_sanitize') == 'address,undefined'
  test('protocol-harness', find_program('test/harness_test.py'),
    args: meson.project_build_root(), suite: 'fuzz', timeout: 300)
endif
