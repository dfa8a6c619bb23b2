harnesses += {
  'elf-file': {'sources': files('elf_file.c'), 'dependencies': elf},
  'unwind': {'sources': files('walk.c'), 'dependencies': unwind},
}
