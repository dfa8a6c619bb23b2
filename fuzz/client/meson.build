harnesses += {'client': {
  'sources': files('client.c'),
  'dependencies': [recorder_client, declare_dependency(
    link_args: '-Wl,--wrap=transport_open,--wrap=interrupts_catch,--wrap=boot_id')],
}}
harnesses += {'heap': {'sources': files('heap.c'), 'dependencies': heap_estimate}}
