// The three engines, behind one multiplication: a fragment of A, which is one step of 1 or 8
// tokens, by a strip of B, which is that step of one row for each lane.
//
// Staged A is [block][step][token][column of the step], in TYPE. So a fragment is one block read,
// and with one token to a block it is simply row-major.

#define BLOCK_TOKENS BLOCK_TOKENS_OF(ENGINE, LOOP)
#define FRAGMENT_TOKENS (BLOCK_TOKENS == 1 ? 1 : 8)
#define FRAGMENTS (BLOCK_TOKENS / FRAGMENT_TOKENS)
#define PANEL_STRIPS (PANEL_ROWS / LANES)

#if FRAGMENT_TOKENS == 1
typedef float Sums;
#define SUM_OF(sums, token) (sums)
#else
typedef float8 Sums;
#define SUM_OF(sums, token) (sums)[token]
#endif

#if ENGINE == ENGINE_FMA

// All lanes want the same activation. It is loaded once, and `mad` reads it as a scalar operand.
typedef float Element;
typedef global const float16* Fragment;
typedef float16 Strip;

INLINE Fragment load_fragment(global const Element* from) { return (Fragment)from; }

INLINE Sums multiply(Fragment a, Strip b, Sums sums) {
  UNROLLED for (int token = 0; token < FRAGMENT_TOKENS; ++token) {
    const float16 x = a[token];
    float sum = SUM_OF(sums, token);
#pragma unroll
    for (int k = 0; k < STEP_COLS; ++k) sum = fma(x[k], b[k], sum);
    SUM_OF(sums, token) = sum;
  }
  return sums;
}

#else

typedef ushort Element;
typedef int8 Strip;

#if FRAGMENT_TOKENS == 1
typedef Token Fragment;
INLINE Fragment load_fragment(global const Element* from) { return read_token(from); }
#else
typedef Tokens Fragment;
INLINE Fragment load_fragment(global const Element* from) { return read_tokens(from); }
#endif

INLINE Sums multiply(Fragment a, Strip b, Sums sums) { return dpas(a, b, sums); }

#endif
