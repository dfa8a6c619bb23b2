install_headers('sonde/backend.h', 'sonde/client.h', 'sonde/jit.h', 'sonde/source.h', subdir: 'sonde')
