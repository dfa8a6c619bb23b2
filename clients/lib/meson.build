client_library = static_library('client',
  'client.c', 'deploy.c', 'processes.c', 'public.c', 'raw_message.c', 'static_agent.c',
  'transport.c',
  custom_target(input: 'deploy.sh', output: 'deploy_sh.inc', capture: true, command: list_bytes),
  c_args: '-DSTATIC_AGENT_FOLDER="@0@"'.format(get_option('prefix') / static_agent_folder),
  dependencies: [elf, proto])
libsonde = declare_dependency(dependencies: [elf, proto], link_with: client_library)
