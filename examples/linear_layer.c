/* Quantizes a linear layer and runs it on the CPU, with a bias. */

#include <nybble/nybble.h>
#include <stdio.h>
#include <stdlib.h>

enum { N = 3, K = 32 }; /* NOLINT(readability-identifier-naming): C spells constants so. */

static void check(nybble_status status) {
  if (status == NYBBLE_OK) return;
  fprintf(stderr, "%s\n", nybble_last_error());
  exit(1);
}

int main(void) {
  const float bias[N] = {100, 200, 300};
  float w[N][K];
  float x[K];
  float y[N];
  for (int k = 0; k < K; ++k) {
    x[k] = 1;
    for (int n = 0; n < N; ++n) w[n][k] = (float)n;
  }

  const nybble_matrix weights = {w, NYBBLE_F32, N, K, K};
  nybble_quantized* quantized = NULL;
  nybble_packed* packed = NULL;
  check(nybble_quantize(&weights, "q4_0", NULL, &quantized));
  check(nybble_pack(quantized, "cpu", NULL, &packed));
  nybble_quantized_free(quantized);

  nybble_problem problem = nybble_default_problem();
  problem.a = (nybble_matrix){x, NYBBLE_F32, 1, K, K};
  problem.b = packed;
  problem.d = (nybble_mutable_matrix){y, NYBBLE_F32, 1, N, N};
  problem.bias = (nybble_vector){bias, NYBBLE_F32, N};
  check(nybble_matmul(&problem, 1, NULL));
  nybble_packed_free(packed);

  printf("%g %g %g\n", y[0], y[1], y[2]); /* 100 232 364 */
  return 0;
}
