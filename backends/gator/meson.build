backends += declare_dependency(
  dependencies: driver_pump,
  link_with: static_library('gator', 'driver.c', 'gator.c', dependencies: driver_pump))
