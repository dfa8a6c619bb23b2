harnesses += {'client': {
  'sources': files('client.c'),
  'dependencies': [capture, declare_dependency(
    link_args: '-Wl,--wrap=transport_open,--wrap=interrupts_catch,--wrap=boot_id')],
}}
