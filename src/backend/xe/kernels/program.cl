// The source of every program. The build puts the files in place of their names, as a driver has
// nowhere to look for them.

#include "interface.h"

#include "basics.cl"

#include "records.cl"

#include "operands.cl"

#if LOOP == LOOP_NONE
#include "experts.cl"
#include "quantize.cl"
#include "staging.cl"
#else
#include "sub_group.cl"

#include "engines.cl"

#include "epilogue.cl"
#if LOOP == LOOP_PLAIN
#include "plain.cl"
#else
#include "decoders.cl"
#include "tuned.cl"
#endif
#endif
