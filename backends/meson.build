backends = []
subdir('launcher')
subdir('sampler')
subdir('symbols')
