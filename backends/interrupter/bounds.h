#pragma once

#define LIMIT_INTERRUPT_IDLE_THREADS 4096U // in one agent, that each hold a descriptor
