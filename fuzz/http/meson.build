harnesses += {'http': {
  'sources': files('request.c'),
  'dependencies': [http_bridge, declare_dependency(link_args: '-Wl,' + ','.join([
    '--wrap=MHD_get_connection_values_n',
    '--wrap=MHD_lookup_connection_value',
    '--wrap=MHD_basic_auth_get_username_password',
    '--wrap=MHD_free',
    '--wrap=MHD_get_connection_info',
    '--wrap=peer_find_user',
  ]))],
}}
