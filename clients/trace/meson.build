trace_dependencies = [
  formats, proto, dependency('libtraceevent', version: '>= 1.5', include_type: 'system'),
]
trace_decoder = declare_dependency(
  dependencies: trace_dependencies,
  link_with: static_library('trace-decoder',
    'dat.c', 'decoder.c', 'event_type.c', 'format_choice.c', 'json_fields.c',
    'lines.c', 'page.c', 'timeline.c', 'writer.c',
    dependencies: trace_dependencies))

sonde_dependencies += trace_decoder
sonde_sources += files('driver_capture.c', 'stacks.c')
