harnesses += {
  'elf': {'sources': files('elf.c'), 'dependencies': [elf, symbols]},
  'names': {'sources': files('names.c'), 'dependencies': capture},
}
