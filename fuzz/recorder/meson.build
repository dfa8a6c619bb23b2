harnesses += {'recorder': {
  'sources': files('recorder.c', '../../backends/recorder/blocks.c',
    '../../backends/recorder/symbol_snapshot.c'),
  'dependencies': [recorder_client, elf, zlib],
}}
