harnesses += {'proc-text': {
  'sources': files('proc_text.c', '../../clients/profile/labels.c'),
  'dependencies': process,
}}
