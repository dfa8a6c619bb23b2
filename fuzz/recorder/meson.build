harnesses += {'recorder': {
  'sources': files('recorder.c', '../../backends/recorder/blocks.c',
    '../../backends/recorder/keepsake.c'),
  'dependencies': [recorder_client, zlib],
}}
