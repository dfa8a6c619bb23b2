sonde_sources = files(
  'diff.c',
  'doctor.c',
  'main.c',
  'ps.c',
  'query.c',
  'record.c',
  'report.c',
  'status.c',
)
sonde_dependencies = [capture]
