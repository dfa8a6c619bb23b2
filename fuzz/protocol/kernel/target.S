// The program of every process on the made-up machine. It is read and unwound, and never run.
// Each function takes 16 bytes, which the addresses in tasks.c count on.
#define BEGIN(name) .balign 16; .globl name; .type name, @function; name: .cfi_startproc
#define END(name) .cfi_endproc; .size name, . - name

.text
BEGIN(_start)
  .cfi_undefined rip
  call main
  syscall
  jmp _start
END(_start)

BEGIN(main)
  call work
  rep stosb
  ret
END(main)

BEGIN(work)
  .fill 15, 1, 0x90
  ret
END(work)
