harnesses += {'trace': {
  'sources': files('trace_stream.c', '../../tests/unit/trace/example.c'),
  'dependencies': trace_decoder,
}}
