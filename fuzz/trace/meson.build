harnesses += {'trace': {
  'sources': files('dat_check.c', 'trace_stream.c', '../../tests/unit/trace/example.c'),
  'dependencies': [trace_decoder,
    declare_dependency(link_args: '-Wl,--wrap=stream_file_open_scratch')],
}}
