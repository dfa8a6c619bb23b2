harnesses += {
  'capture-file': {'sources': files('capture_file_fuzzer.c'), 'dependencies': formats},
  'profile': {'sources': files('profile_fuzzer.c'), 'dependencies': formats},
}
