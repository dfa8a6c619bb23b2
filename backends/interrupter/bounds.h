// The limits of the thread interrupter.
#pragma once

#define LIMIT_INTERRUPT_RATE_HZ 10000U     // ticks a second
#define LIMIT_INTERRUPT_PERIOD_MS 3600000U // between ticks
#define LIMIT_INTERRUPT_WAIT_MS 100U       // for a thread to stop
#define LIMIT_INTERRUPT_ATTACH_US 2000U    // for an exec to let a tracer attach
#define LIMIT_INTERRUPT_THREADS 256U       // of one capture, that are awaited or not yet unwound
#define LIMIT_INTERRUPT_CPU_PERCENT 50U    // of one CPU, past which a capture leaves ticks out
