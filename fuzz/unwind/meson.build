harnesses += {
  'call-frames': {'sources': files('call_frames.c', 'module.c'), 'dependencies': unwind},
  'stack-walk': {'sources': files('walk.c', 'module.c'), 'dependencies': unwind},
}
