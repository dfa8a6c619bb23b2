project('sonde', 'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>= 1.0',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=debugoptimized', 'b_pie=true'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE', '-D_FILE_OFFSET_BITS=64', '-DSONDE_VERSION="@0@"'.format(meson.project_version()),
  '-DSONDE_ARCHITECTURE="@0@"'.format(host_machine.cpu_family()),
  '-Wshadow', '-Wconversion', '-Wformat=2', '-Wundef', '-Wvla', '-Wwrite-strings',
  '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wimplicit-fallthrough',
  '-Wno-missing-field-initializers',
  '-fstack-protector-strong', '-ffunction-sections', '-fdata-sections',
  cc.get_supported_arguments('-Wno-format-truncation'),
  language: 'c')
# An enumerator is an int in C, and our constants are enumerators. Newer clang applies C++'s rule.
if cc.get_id() == 'clang' and cc.version().version_compare('>= 18')
  add_project_arguments('-Wno-enum-float-conversion', '-Wno-enum-enum-conversion',
    '-Wno-enum-compare-conditional', language: 'c')
endif
add_project_link_arguments('-Wl,--gc-sections', '-Wl,-z,relro,-z,now', language: 'c')
if get_option('fuzz')
  add_project_arguments('-fsanitize=fuzzer-no-link', language: 'c')
  # It gives each variable a section group, which the protocol harness cannot gather into one section.
  if cc.version().version_compare('>= 15') and get_option('b_sanitize').contains('address')
    add_project_arguments('-fno-sanitize-address-globals-dead-stripping', language: 'c')
  endif
endif
is_musl = not cc.has_header_symbol('features.h', '__GLIBC__')
if is_musl
  add_project_arguments('-include', meson.project_source_root() / 'packaging/musl/glibc.h',
    language: 'c')
endif

# nanopb has no pkg-config file, and from 0.4.8 keeps its headers in a folder of their own.
nanopb_flags = []
foreach prefix : cc.has_header('pb.h') ? [] : [get_option('prefix'), '/usr/local', '/usr']
  flag = '-isystem' + meson.get_external_property('sys_root', '') + prefix / 'include/nanopb'
  if nanopb_flags == [] and cc.has_header('pb.h', args: flag)
    nanopb_flags = [flag]
  endif
endforeach
add_project_arguments(nanopb_flags, language: 'c')

includes = include_directories('.', 'core', 'core/include', 'clients')
# The agent's libraries are linked by name and not by path, so that its static link finds archives.
zlib = [dependency('zlib').partial_dependency(compile_args: true), cc.find_library('z')]
zstd = [dependency('libzstd').partial_dependency(compile_args: true), cc.find_library('zstd')]
# Turns its inputs into a list of bytes for C to include.
list_bytes = ['sh', '-c', 'od -An -v -tu1 "$@" | sed -E "s/[0-9]+/&,/g"', 'sh', '@INPUT@']

subdir('core/base')
subdir('proto')
subdir('core/budget')
subdir('core/loop')
subdir('core/session')
subdir('core/elf')
subdir('core/unwind')
subdir('core/process')
subdir('core/ebpf')
subdir('core/helper')
subdir('core/stream')
subdir('core/modules')
subdir('core/runtimes')
subdir('core/profile')
subdir('backends')
subdir('core/daemon')
subdir('core/include')

# Side by side, as when installed: the client looks for its private agent next to itself.
sonded = executable('sonded', sonded_sources, dependencies: [session, profile, backends], install: true)
sonde_executor = executable('sonde-executor', kwargs: jit_executor, install: true)

# What `sonde --deploy` copies: the same objects, with stand-ins for what needs shared libraries.
# They are not in libdir: the client finds them from bin, and some are for other architectures.
static_agent_folder = 'lib' / 'sonde'
static_agent = []
static_link = ['-static-pie', '-luring', '-lz', '-lzstd', '-lprotobuf-nanopb']
if get_option('static_agent').require(
    get_option('b_sanitize') == 'none' and not get_option('fuzz') and
    cc.links('int main(void) { return 0; }', args: static_link, name: 'a static agent'),
    error_message: 'it needs the archives of libc, liburing, zlib and zstd, and no sanitizer').allowed()
  static_agent = executable('sonded-' + host_machine.cpu_family(), static_agent_sources,
    objects: sonded.extract_objects(agent_sources),
    dependencies: [session, profile, backends],
    link_args: ['-static-pie', '-s', static_agent_wraps],
    install: true, install_dir: static_agent_folder)
endif

if not get_option('client')
  subdir_done()
endif

subdir('clients/symbols')
subdir('clients/lib')
subdir('clients/run')
subdir('clients/profile')
subdir('clients/viewer')
subdir('clients/formats')
subdir('clients/heap')
subdir('clients/capture')
subdir('clients/cli')
subdir('clients/top')
subdir('clients/recorder')
subdir('clients/latency')
subdir('clients/bench')
subdir('clients/check')
subdir('clients/trace')
subdir('clients/debug')
subdir('clients/jit')
subdir('clients/bridges/gdb')
subdir('clients/bridges/http')
subdir('clients/bridges/llvm')

sonde = executable('sonde', sonde_sources, dependencies: sonde_dependencies, install: true)
sonde_http = executable('sonde-http', sonde_http_sources, dependencies: http_bridge, install: true)
sonde_epc = executable('sonde-epc', sonde_epc_sources, dependencies: llvm_bridge, install: true)

exports = meson.project_source_root() / 'clients/lib/libsonde.map'
shared_libsonde = shared_library('sonde', link_whole: [client_library, jit_library], dependencies: proto,
  link_args: '-Wl,--version-script=' + exports, link_depends: exports,
  version: '1.0.0', install: true)
executable('jit-lazy-example', 'clients/examples/lazy.c', dependencies: libsonde_jit)
executable('call-example', 'clients/examples/call.c', dependencies: libsonde)

subdir('packaging')
alias_target('installable', sonde, sonded, sonde_epc, sonde_executor, sonde_http, static_agent,
  shared_libsonde, manual)

if get_option('tests')
  subdir('tests')
  # The agent's own objects, with an allocator that tests can make fail.
  executable('sonded-faulty', 'tests/fixtures/faults/allocator.c', c_args: '-fno-builtin',
    objects: sonded.extract_all_objects(recursive: false), dependencies: [session, profile, backends])
endif
if get_option('fuzz')
  subdir('fuzz')
endif
