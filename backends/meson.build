backends = []
subdir('launcher')
subdir('sampler')
subdir('symbols')
foreach name : ['interrupter', 'perftool', 'trace', 'gator', 'debug', 'jit']
  if fs.exists(name / 'meson.build')
    subdir(name)
  endif
endforeach
