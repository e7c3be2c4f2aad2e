#!/usr/bin/env bash
# Fails if an inner loop calls a function: where the compiler gives up inlining, a kernel stays
# right but takes three times as long.
#   check_inlining.sh OBJDUMP PROGRAM
set -euo pipefail

"$1" --disassemble --demangle --no-show-raw-insn "$2" | awk '
  /^[0-9a-f]+ </ {
    name = $0
    inner = name ~ /^[0-9a-f]+ <void nybble::cpu::[a-z0-9]+::(.*Kernel.*::run<|decode_(floats|quads)<)/
    loops += inner
  }
  inner && /\t(call|bl)[ \t]/ && !/__stack_chk_fail/ { print name, $0; inner = 0; calls++ }
  END { print loops, "loops,", calls + 0, "with calls"; exit loops == 0 || calls > 0 }'
