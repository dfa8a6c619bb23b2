harnesses += {'proc-text': {
  'sources': files('proc_text.c', '../../clients/capture/labels.c'),
  'dependencies': process,
}}
