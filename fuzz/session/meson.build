harnesses += {'session': {
  'sources': files('session.c', '../../tests/unit/session/rig.c'),
  'dependencies': session,
}}
