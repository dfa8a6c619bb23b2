stream = declare_dependency(
  dependencies: [proto, helper],
  link_with: static_library('stream', 'pump.c', dependencies: proto))

driver_pump = declare_dependency(
  dependencies: helper,
  link_with: static_library('driver_pump', 'driver_helper.c', 'driver_pump.c', 'fifo.c',
    dependencies: helper))
