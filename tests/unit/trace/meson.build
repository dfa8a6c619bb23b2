unit_tests += {'trace': {
  'sources': files('decoder_test.c', 'example.c', 'fifo_test.c'),
  'dependencies': [trace_decoder, driver_pump],
}}
